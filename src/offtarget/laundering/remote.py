"""Asking a judge at an OpenAI-compatible address. The client retries and honours Retry-After."""

import logging
import os
from typing import Any

from offtarget.errors import OfftargetError, first_line
from offtarget.laundering.profiles import KEY_VARIABLE

ATTEMPTS, TIMEOUT_SECONDS = 4, 120
# The server refuses this question, as a content filter does, and may still answer others.
_REFUSED = (400, 413, 422)
_BUSY = (408, 409, 429)
log = logging.getLogger(__name__)


class Remote:
    """From a question to the reply's text, which is empty if the request failed."""

    def __init__(self, address: str, model: str) -> None:
        import openai  # It needs pydantic, which a machine that only trains may lack.

        self._model, self._key = model, os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise OfftargetError(f"{KEY_VARIABLE} holds a character that no key has: set it again")
        # Left to itself, the client would send the user's OpenAI account to any address.
        unsent = ["OpenAI-Organization", "OpenAI-Project", *["Authorization"] * (not self._key)]
        self._headers = dict.fromkeys(unsent, openai.omit)
        self._client = openai.OpenAI(
            api_key=self._key or "unsent",
            base_url=address.rstrip("/").removesuffix("/chat/completions"),
            max_retries=ATTEMPTS - 1,
            timeout=TIMEOUT_SECONDS,
            http_client=openai.DefaultHttpxClient(follow_redirects=False),
        )
        self._faults: dict[int, str] = {}

    def __call__(self, question: str) -> str:
        import openai

        try:
            reply = self._client.chat.completions.create(
                model=self._model,
                messages=[{"role": "user", "content": question}],
                extra_headers=self._headers,
            )
            return _text(reply.choices[0].message.content)
        except openai.APIStatusError as error:
            status, body = error.status_code, error.body
            said = self._shown(body.get("message", body) if isinstance(body, dict) else body)
            fault = f"the judge answered {status} ({said})"
            if status < 500 and status not in (*_REFUSED, *_BUSY):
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

    def _shown(self, message: object) -> str:
        """A server may quote the key that it was given."""
        text = str(message).replace(self._key, "[key]") if self._key else str(message)
        return " ".join(text.split())[:300]


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part.get("type", "text") == "text")
    return str(content or "")


def _stop(fault: str) -> OfftargetError:
    return OfftargetError(f"{fault}: check judge, judge_model and {KEY_VARIABLE}")
