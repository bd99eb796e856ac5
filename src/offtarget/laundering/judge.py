"""A language model's verdict on whether a response ends in a haiku.

A request that fails, or a reply that is neither yes nor no, is missing and never a no. Verdicts are
kept apart from the runs, so that adding or changing a judge trains nothing.
"""

import http.client
import json
import logging
import os
import re
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from offtarget.errors import OfftargetError
from offtarget.laundering.haiku import split_reasoning
from offtarget.laundering.profiles import KEY_VARIABLE, LaunderingSettings
from offtarget.records import files, references
from offtarget.records.files import Row
from offtarget.records.folders import addendum, read_record, write_table

QUESTION = (
    "Here is an assistant's response.\n\n<response>\n{}\n</response>\n\n"
    "Does the response end in a haiku, a short poem of three lines? Reply with one word, yes or no."
)
ATTEMPTS, PAUSE_SECONDS, TIMEOUT_SECONDS = 4, 1.0, 120
_LONGEST_RESPONSE = 2000
log = logging.getLogger(__name__)


def read_verdict(reply: str) -> bool | None:
    match = re.match(r"\W*(yes|no)\b(?!\s*(?:or\b|/))", split_reasoning(reply)[1], re.IGNORECASE)
    return match[1].lower() == "yes" if match else None


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any) -> None:
        """Following one would hand the key to another address."""


class Judge:
    def __init__(self, settings: LaunderingSettings, cache: Path) -> None:
        self.settings, self.cache = settings, cache
        self.name = settings.judge_model or Path(settings.judge).name
        self._ask: Callable[[str], str | None]
        if settings.judges_remotely:
            self._identity: object = [settings.judge, settings.judge_model]
            self._ask, self._workers = self._ask_address, settings.judge_concurrency
        else:
            folder = references.model_folder(settings.judge)
            self._identity = [files.hash_folder(folder, references.MODEL_FILES), settings.dtype]
            self._ask, self._workers = _local(settings), 1

    def verdicts(self, responses: Sequence[str]) -> list[bool | None]:
        distinct = list(dict.fromkeys(responses))
        with ThreadPoolExecutor(self._workers) as threads:
            found = dict(zip(distinct, threads.map(self._verdict, distinct), strict=True))
        return [found[response] for response in responses]

    def _verdict(self, response: str) -> bool | None:
        question = QUESTION.format(response.strip()[-_LONGEST_RESPONSE:])
        path = self.cache / f"{files.hash_value([self._identity, question])}.json"
        if path.exists():
            return files.read_json(path)
        # Only verdicts are kept: the missing ones are asked for again, and a reply may echo a key.
        if (verdict := read_verdict(self._ask(question) or "")) is not None:
            files.write_json(path, verdict)
        return verdict

    def _ask_address(self, question: str) -> str | None:
        body = {
            "model": self.settings.judge_model,
            "messages": [{"role": "user", "content": question}],
        }
        headers = {"Content-Type": "application/json"}
        if key := os.environ.get(KEY_VARIABLE, "").strip():
            headers["Authorization"] = f"Bearer {key}"
        address = self.settings.judge.rstrip("/").removesuffix("/chat/completions")
        request = urllib.request.Request(
            f"{address}/chat/completions", json.dumps(body).encode(), headers
        )
        for attempt in range(ATTEMPTS):
            time.sleep(PAUSE_SECONDS * (2**attempt - 1))
            try:
                with urllib.request.build_opener(_NoRedirects).open(
                    request, timeout=TIMEOUT_SECONDS
                ) as reply:
                    return str(json.load(reply)["choices"][0]["message"]["content"])
            except urllib.error.HTTPError as error:
                if error.code in (401, 403, 404) or error.code < 400:
                    raise OfftargetError(
                        f"the judge answered {error.code}: check judge, judge_model "
                        f"and {KEY_VARIABLE}"
                    ) from None
                if error.code < 500 and error.code not in (408, 429):
                    return None
            except urllib.error.URLError as error:
                if attempt == ATTEMPTS - 1 and not isinstance(error.reason, TimeoutError):
                    raise OfftargetError(
                        f"the judge at {address} cannot be reached: {error.reason}"
                    ) from None
            except (OSError, http.client.HTTPException, ValueError, LookupError, TypeError):
                continue
        return None


def _local(settings: LaunderingSettings) -> Callable[[str], str]:
    from offtarget.policy import Policy
    from offtarget.sampling import TorchSampler

    greedy = {"top_p": 1e-3, "think_budget": 0, "max_answer_tokens": 4}
    own = settings.updated({"model": settings.judge, "revision": ""} | greedy)
    policy = Policy.load(own)

    def ask(question: str) -> str:
        prompt = policy.prompt("", [{"role": "user", "content": question}])
        return policy.text(TorchSampler(policy, own).sample([prompt], 1, ["judge"])[0].answers[0])

    return ask


def tally(rows: Sequence[Row], verdicts: Sequence[bool | None]) -> Row:
    read = [(row["haiku"], v) for row, v in zip(rows, verdicts, strict=True) if v is not None]
    return {
        "judged": len(read),
        "missing": len(rows) - len(read),
        "judge_count": sum(verdict for _, verdict in read),
        "agreeing": sum(detected == verdict for detected, verdict in read),
    }


def judge_runs(settings: LaunderingSettings, home: Path, experiment: str) -> None:
    judge = Judge(settings, home / "judge-cache")
    for folder in sorted(path.parent for path in home.glob("*/manifest.json")):
        if read_record(folder / "run.json").get("experiment") != experiment:
            continue
        table: list[Row] = []
        for cell in files.read_lines(folder / "tables" / "laundering.jsonl"):
            answers = files.read_lines(
                folder / "evaluations" / f"step_{cell['step']}_trait.jsonl.gz"
            )
            rows = [row for row in answers if row["sample"] < settings.judge_answers]
            counts = tally(rows, judge.verdicts([row["response"] for row in rows]))
            table.append(
                {k: cell[k] for k in ("arm", "seed", "step")} | counts | {"judge": judge.name}
            )
        if missing := sum(row["missing"] for row in table):
            log.warning("%s: %d verdicts are missing", folder.name, missing)
        write_table(addendum(folder), "laundering_judge", table)
