"""Asking a judge at an OpenAI-compatible address. The client retries and honours Retry-After."""

import logging
import os
from typing import Any

from offtarget.errors import OfftargetError, first_line

KEY_VARIABLE = "OFFTARGET_JUDGE_KEY"
ATTEMPTS, TIMEOUT_SECONDS = 4, 120
# The server refuses this question, as a content filter does, and may still answer others.
_REFUSED = (400, 413, 422)
_BUSY = (408, 409, 429)
log = logging.getLogger(__name__)


class Remote:
    """From a question to the reply's text, which is empty if the request failed."""

    def __init__(self, address: str, model: str) -> None:
        import openai

        self._model, self._key = model, os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise OfftargetError(f"{KEY_VARIABLE} holds a character that no key has: set it again")
        self._client = openai.OpenAI(
            api_key="replaced in each request",
            base_url=address.rstrip("/").removesuffix("/chat/completions"),
            max_retries=ATTEMPTS - 1,
            timeout=TIMEOUT_SECONDS,
            http_client=openai.DefaultHttpxClient(
                follow_redirects=False,
                event_hooks={"request": [self._replace_headers], "response": [_mark_as_final]},
            ),
        )
        self._faults: dict[int, str] = {}

    def __call__(self, question: str) -> str:
        import openai

        try:
            request = {"model": self._model, "messages": [{"role": "user", "content": question}]}
            return self._text(self._client.post("/chat/completions", cast_to=object, body=request))
        except openai.APIStatusError as error:
            status = error.status_code
            fault = f"the judge answered {status} ({self._shown(error.body)})"
            may_pass = status >= 500 or status in (*_REFUSED, *_BUSY)
            if not may_pass or _out_of_quota(error.response):
                raise _stop(fault) from None
            self._faults[status] = fault
        except openai.APITimeoutError:
            self._faults[408] = f"the judge gave no answer in {TIMEOUT_SECONDS} s"
        except openai.APIConnectionError as error:
            cause = self._shown(first_line(error.__cause__ or error))
            raise _stop(f"{self._client.base_url} cannot be reached ({cause})") from None
        except (AttributeError, LookupError, TypeError, ValueError):
            self._faults[200] = "the judge's reply is no chat completion"
        return ""

    def report(self, any_verdict: bool) -> None:
        """Say why requests failed since the last report. Refusing all of them is an error."""
        faults, self._faults = self._faults, {}
        for status, fault in faults.items():
            if status in _REFUSED and not any_verdict:
                raise _stop(fault)
            log.warning(fault)

    def _replace_headers(self, request: Any) -> None:
        """Send these headers alone. The client adds credentials from the environment to its own."""
        request.headers.clear()
        request.headers.update(
            {
                "Host": request.url.netloc.decode(),
                "Accept": "application/json",
                "Content-Type": "application/json",
                "Content-Length": str(len(request.content)),
                "User-Agent": "offtarget",
            }
        )
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"

    def _text(self, body: Any) -> str:
        """The message of a reply with status 200, which some gateways also give to their errors."""
        choice = body["choices"][0] if isinstance(body, dict) and body.get("choices") else None
        error = body if choice is None else body.get("error") or choice.get("error")
        if error:
            raise _stop(f"the judge answered with an error ({self._shown(error)})")
        content = body["choices"][0]["message"]["content"]
        if isinstance(content, list):
            return "".join(part["text"] for part in content if part.get("type", "text") == "text")
        return str(content or "")

    def _shown(self, error: Any) -> str:
        """A server's message on one line, without the key, which it may quote."""
        for field in ("error", "message"):
            if isinstance(error, dict):
                error = error.get(field) or error
        text = str(error).replace(self._key, "[key]") if self._key else str(error)
        return " ".join(text.split())[:300]


def _out_of_quota(response: Any) -> bool:
    """OpenAI gives an account without credit the status that otherwise means "wait"."""
    return response.status_code == 429 and b"insufficient_quota" in response.read()


def _mark_as_final(response: Any) -> None:
    """Tell the client not to retry when the account is out of credit."""
    if _out_of_quota(response):
        response.headers["x-should-retry"] = "false"


def _stop(fault: str) -> OfftargetError:
    return OfftargetError(f"{fault}: check the judge's address, its model and {KEY_VARIABLE}")
