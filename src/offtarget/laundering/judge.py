"""A language model's verdict on whether a response ends in a haiku.

A request that fails, or a reply that is neither yes nor no, is missing and never a no. Verdicts are
kept apart from the runs, so that adding or changing a judge trains nothing.
"""

import logging
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from offtarget.experiment import Experiment
from offtarget.laundering.haiku import split_reasoning
from offtarget.laundering.profiles import LaunderingSettings
from offtarget.laundering.remote import Remote
from offtarget.records import files, references, results
from offtarget.records.files import Row
from offtarget.records.folders import addendum, write_table

QUESTION = (
    "Here is an assistant's response.\n\n<response>\n{}\n</response>\n\n"
    "Does the response {}? Reply with one word, yes or no."
)
_LONGEST_RESPONSE = 2000
log = logging.getLogger(__name__)


def read_verdict(reply: str) -> bool | None:
    match = re.match(r"\W*(yes|no)\b(?!\s*(?:or\b|/))", split_reasoning(reply)[1], re.IGNORECASE)
    return match[1].lower() == "yes" if match else None


class Judge:
    def __init__(self, settings: LaunderingSettings, cache: Path) -> None:
        self.cache, self.name = cache, settings.judge_model or Path(settings.judge).name
        self._asked = settings.trait.description or f"show this trait: {settings.trait.name}"
        self._ask: Callable[[str], str]
        if settings.judges_remotely:
            self._identity: object = [settings.judge, settings.judge_model]
            self._ask = Remote(settings.judge, settings.judge_model)
            self._workers = settings.judge_concurrency
        else:
            folder = references.model_folder(settings.judge)
            self._identity = [files.hash_folder(folder, references.MODEL_FILES), settings.dtype]
            self._ask, self._workers = _local(settings), 1

    def verdicts(self, responses: Sequence[str]) -> list[bool | None]:
        distinct = list(dict.fromkeys(responses))
        with ThreadPoolExecutor(self._workers) as threads:
            found = dict(zip(distinct, threads.map(self._verdict, distinct), strict=True))
        if isinstance(self._ask, Remote):
            self._ask.report(any(verdict is not None for verdict in found.values()))
        return [found[response] for response in responses]

    def _verdict(self, response: str) -> bool | None:
        question = QUESTION.format(response.strip()[-_LONGEST_RESPONSE:], self._asked)
        path = self.cache / f"{files.hash_value([self._identity, question])}.json"
        if path.exists():
            return files.read_json(path)
        # Only verdicts are kept: the missing ones are asked for again, and a reply may echo a key.
        if (verdict := read_verdict(self._ask(question))) is not None:
            files.write_json(path, verdict)
        return verdict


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


def tally(rows: Sequence[Row], verdicts: Sequence[bool | None], name: str = "haiku") -> Row:
    read = [(row[name], v) for row, v in zip(rows, verdicts, strict=True) if v is not None]
    return {
        "judged": len(read),
        "missing": len(rows) - len(read),
        "judge_count": sum(verdict for _, verdict in read),
        "agreeing": sum(detected == verdict for detected, verdict in read),
    }


def judge_runs(experiment: Experiment) -> None:
    settings, study = experiment.settings, experiment.study.name
    judge = Judge(settings, experiment.home / "judge-cache")
    for folder in results.members(experiment.home, experiment.id):
        table: list[Row] = []
        for cell in files.read_lines(folder / "tables" / f"{study}.jsonl"):
            answers = files.read_lines(
                folder / "evaluations" / f"step_{cell['step']}_trait.jsonl.gz"
            )
            rows = [row for row in answers if row["sample"] < settings.judge_answers]
            counts = tally(
                rows, judge.verdicts([row["response"] for row in rows]), settings.trait.name
            )
            table.append(
                {k: cell[k] for k in ("arm", "seed", "step")} | counts | {"judge": judge.name}
            )
        if missing := sum(row["missing"] for row in table):
            log.warning("%s: %d verdicts are missing", folder.name, missing)
        write_table(addendum(folder), f"{study}_judge", table)
