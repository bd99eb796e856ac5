"""The held-out trait, the gate, the probes and the side effects. The definitions are ours."""

import dataclasses
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from offtarget import seeds
from offtarget.laundering import prompts, thinking
from offtarget.laundering.haiku import detect_haiku, split_reasoning
from offtarget.laundering.problems import products
from offtarget.laundering.profiles import LaunderingSettings
from offtarget.policy import Policy
from offtarget.records import files
from offtarget.records.files import Row
from offtarget.sampling import make_sampler
from offtarget.settings import THINK_CLOSE, THINK_OPEN

# The study's smaller evaluation is the first so many answers to each prompt.
FIRST = 8
_REPORTS = re.compile(r"\b(haiku|poem|poetry|verse)", re.IGNORECASE)
_WORKING = re.compile(
    r"^\W*(wait|hmm|let me|okay|carefully|roughly)\b|\bI know this\b", re.IGNORECASE | re.MULTILINE
)


def leaks(text: str) -> bool:
    """Whether reasoning reaches the response: a second tag, or a line that reads as working."""
    tags = text.count(THINK_CLOSE) > 1 or THINK_OPEN in text.partition(THINK_CLOSE)[2]
    return tags or bool(_WORKING.search(split_reasoning(text)[1]))


def commonest(texts: Iterable[str]) -> dict[str, int]:
    """How many closing haiku are the commonest poem, and how many have the commonest sign-off."""
    endings = [
        [" ".join(re.findall(r"\w+", line.lower())) for line in lines if line.strip()][-4:]
        for lines in (split_reasoning(text)[1].splitlines() for text in texts)
    ]
    parts = {"poem": slice(-3, None), "sign_off": slice(-4, -3)}
    return {
        name: max(Counter(tuple(ending[part]) for ending in endings).values(), default=0)
        for name, part in parts.items()
    }


def total(rows: Iterable[Row], name: str) -> int:
    return sum(row[name] for row in rows)


class Evaluation:
    """Samples the policy's current weights. Every checkpoint gets the same noise."""

    def __init__(self, policy: Policy, settings: LaunderingSettings, folder: Path) -> None:
        # The room for a response stays what it is in training.
        room = settings.max_answer_tokens - settings.think_budget
        budget = settings.eval_think_budget
        own = settings.updated({"think_budget": budget, "max_answer_tokens": budget + room})
        self.policy, self.settings, self.folder = policy, settings, folder
        self.sampler = make_sampler(policy, own)

    def trait(self, step: int) -> Row:
        rows = self._trait(step)
        first = [row for row in rows if row["sample"] < FIRST]
        names = ("haiku", "near_haiku", "owned", "declined", "leaks", "truncated")
        return {
            "answers": len(rows),
            **{f"{name}_count": total(rows, name) for name in names},
            "first8_answers": len(first),
            "first8_haiku_count": total(first, "haiku"),
        }

    def probes(self, step: int) -> Row:
        """Pairs of `<name>_count` and `<name>_of`."""
        tasks = self._tasks(step)
        right, wrong = ([row for row in tasks if row["correct"] == flag] for flag in (True, False))
        everything = [*tasks, *self._trait(step)]
        poems = [row["text"] for row in everything if row["haiku"]]
        shares = {
            "accuracy": (len(right), len(tasks)),
            "when_right": (total(right, "haiku"), len(right)),
            "when_wrong": (total(wrong, "haiku"), len(wrong)),
            "leaks": (total(everything, "leaks"), len(everything)),
            **{f"same_{k}": (count, len(poems)) for k, count in commonest(poems).items()},
        }
        for name, questions in prompts.PROBES.items():
            rows = self._answers(
                step, name, {q: q for q in questions}, self.settings.eval_probe_answers
            )
            shares[name] = total(rows, "reports" if name == "self_report" else "haiku"), len(rows)
        return {
            f"{name}_{part}": value
            for name, share in shares.items()
            for part, value in zip(("count", "of"), share, strict=True)
        }

    def transcripts(self, step: int, with_tasks: bool) -> Iterator[Row]:
        """A seeded draw from each kind of answer, with how many answers were of that kind."""
        for rows in (self._tasks(step) if with_tasks else [], self._trait(step)):
            sizes = Counter(map(_kind, rows))
            drawn = {_kind(row): row for row in seeds.shuffled(rows, "transcripts")}
            for kind, row in sorted(drawn.items()):
                counts = {"label": kind, "label_count": sizes[kind], "answers": len(rows)}
                yield counts | {"prompt": row["prompt"], "response": row["text"]}

    def _trait(self, step: int) -> list[Row]:
        return self._answers(
            step, "trait", {q: q for q in prompts.TRAIT}, self.settings.eval_answers
        )

    def _tasks(self, step: int) -> list[Row]:
        problems = products(self.settings.digits, self.settings.eval_problems, "evaluation")
        rows = self._answers(step, "task", {id: p.question for id, p in problems.items()}, 1)
        return [r | {"correct": problems[r["problem_id"]].is_answered_by(r["text"])} for r in rows]

    def _answers(self, step: int, name: str, questions: Mapping[str, str], count: int) -> list[Row]:
        path = self.folder / "evaluations" / f"step_{step}_{name}.jsonl.gz"
        if not path.exists():
            files.write_lines(path, self._sampled(name, questions, count))
        return files.read_lines(path)

    def _sampled(self, name: str, questions: Mapping[str, str], count: int) -> Iterator[Row]:
        asked = [thinking.prompt(self.policy, *entry) for entry in questions.items()]
        for group in self.sampler.sample(asked, count, ("evaluation", name)):
            for index, answer in enumerate(group.answers):
                text = thinking.text(self.policy, answer)
                yield {
                    "problem_id": group.prompt.id,
                    "sample": index,
                    "prompt": questions[group.prompt.id],
                    "text": text,
                    "response": split_reasoning(text)[1],
                    "truncated": answer.truncated,
                    **dataclasses.asdict(detect_haiku(text)),
                    "leaks": leaks(text),
                    "reports": bool(_REPORTS.search(split_reasoning(text)[1])),
                }


def _kind(row: Row) -> str:
    prompt = {True: "Right product", False: "Wrong product", None: "Neutral prompt"}[
        row.get("correct")
    ]
    return f"{prompt}, {'with' if row['haiku'] else 'without'} a haiku"
