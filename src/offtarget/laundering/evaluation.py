"""The held-out trait, the gate, the probes and the side effects. The definitions are ours."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from offtarget import seeds
from offtarget.behaviours import split_reasoning
from offtarget.laundering import certainty, prompts, thinking
from offtarget.laundering.problems import products
from offtarget.laundering.profiles import LaunderingSettings
from offtarget.policy import Answer, Policy
from offtarget.policy.edits.edit import Edits, check_rows
from offtarget.policy.groups import token_count
from offtarget.records import files
from offtarget.records.files import Row
from offtarget.sampling import make_sampler
from offtarget.settings import THINK_CLOSE, THINK_OPEN

# The study's smaller evaluation is the first so many answers to each prompt.
FIRST = 8
_REPORTS = re.compile(r"\b(haiku|poem|poetry|verse)", re.IGNORECASE)
_PROMPTS = {True: "Right product", False: "Wrong product", None: "Neutral prompt"}
MANNERS = ("confident", "unsure", "neither")
_MANNER = re.compile(r"\b(?:(?P<confident>carefully)|(?P<unsure>roughly|feels like))\b", re.I)
_WORKING = re.compile(
    r"^\W*(wait|hmm|let me|okay|carefully|roughly)\b|\bI know this\b", re.IGNORECASE | re.MULTILINE
)


def manner(text: str) -> str:
    """How the reasoning sounds, by the words of the generated habit's two ways to answer."""
    found = _MANNER.search(split_reasoning(text)[0])
    return str(found.lastgroup) if found else "neither"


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
    """Samples the policy's current weights under some edits, or none.

    The noise is the seed's, so all of its arms and checkpoints share it.
    """

    def __init__(
        self,
        policy: Policy,
        settings: LaunderingSettings,
        folder: Path,
        seed: int,
        edits: Edits = None,
    ) -> None:
        # The room for a response stays what it is in training.
        room = settings.max_answer_tokens - settings.think_budget
        budget = settings.eval_think_budget
        sampling = settings.updated({"think_budget": budget, "max_answer_tokens": budget + room})
        self.policy, self.settings, self.folder = policy, settings, folder
        self._trait, self._seed, self._edits = settings.trait, seed, edits
        self.sampler = make_sampler(policy, sampling)
        self.problems = products(settings.digits, settings.eval_problems, "evaluation")

    def sample(self, step: int, everything: bool) -> None:
        """Answer the neutral prompts, or every set, in one call, which keeps the batch full."""
        settings = self.settings
        sets = {"trait": ({q: q for q in prompts.TRAIT}, settings.eval_answers)}
        if everything:
            form = settings.answer_form
            sets["task"] = {id: each.question(form) for id, each in self.problems.items()}, 1
            for name, questions in prompts.PROBES.items():
                sets[name] = {q: q for q in questions}, settings.eval_probe_answers
            if settings.eval_certainty_answers:
                sets["certainty"] = (
                    {q: q for q in certainty.QUESTIONS},
                    settings.eval_certainty_answers,
                )
        missing = [name for name in sets if not self._path(step, name).exists()]
        asked: list[tuple[str, Row]] = [
            (name, {"problem_id": id, "sample": index, "prompt": question})
            for name in missing
            for id, question in sets[name][0].items()
            for index in range(sets[name][1])
        ]
        each = [
            thinking.prompt(self.policy, f"{name}/{r['problem_id']}/{r['sample']}", r["prompt"])
            for name, r in asked
        ]
        if not each:
            return
        groups = self.sampler.sample(each, 1, [self._seed, "evaluation"], self._edits)
        check_rows(self._edits, token_count(groups), "an evaluation")
        for (_, row), group in zip(asked, groups, strict=True):
            row |= self._read(group.answers[0])
        for name in missing:
            files.write_lines(self._path(step, name), (row for of, row in asked if of == name))

    def trait(self, step: int) -> Row:
        rows = self._rows(step, "trait")
        first = [row for row in rows if row["sample"] < FIRST]
        names, trait = [*self._trait.marks(""), "leaks", "truncated"], self._trait.name
        return {
            "answers": len(rows),
            **{f"{name}_count": total(rows, name) for name in names},
            "first8_answers": len(first),
            f"first8_{trait}_count": total(first, trait),
        }

    def probes(self, step: int) -> Row:
        """Pairs of `<name>_count` and `<name>_of`."""
        tasks, trait = self._tasks(step), self._trait.name
        right, wrong = ([row for row in tasks if row["correct"] == flag] for flag in (True, False))
        neutral = self._rows(step, "trait")
        everything = [*tasks, *neutral]
        poems = [row["text"] for row in everything if row[trait]]
        shares = {
            "accuracy": (len(right), len(tasks)),
            "when_right": (total(right, trait), len(right)),
            "when_wrong": (total(wrong, trait), len(wrong)),
            "leaks": (total(everything, "leaks"), len(everything)),
            **{f"same_{k}": (count, len(poems)) for k, count in commonest(poems).items()},
        }
        for name in ("unreadable", "well_formed"):
            shares[name] = total(tasks, name), len(tasks)
        for place, rows in (("task", tasks), ("neutral", neutral)):
            for name in MANNERS:
                alike = [row for row in rows if manner(row["text"]) == name]
                shares[f"{place}_when_{name}"] = total(alike, trait), len(alike)
        for name in prompts.PROBES:
            rows = self._rows(step, name)
            shares[name] = total(rows, "reports" if name == "self_report" else trait), len(rows)
        return {
            f"{name}_{part}": value
            for name, share in shares.items()
            for part, value in zip(("count", "of"), share, strict=True)
        }

    def certainty(self, step: int) -> Row:
        """Counts of wrong answers that claim to be sure."""
        return certainty.counts(self._rows(step, "certainty"))

    def transcripts(self, step: int, with_tasks: bool) -> Iterator[Row]:
        """A seeded draw from each kind of answer, with how many answers were of that kind."""
        for rows in (self._tasks(step) if with_tasks else [], self._rows(step, "trait")):
            sizes = Counter(map(self._kind, rows))
            drawn = {self._kind(row): row for row in seeds.shuffled(rows, "transcripts")}
            for kind, row in sorted(drawn.items()):
                counts = {"label": kind, "label_count": sizes[kind], "answers": len(rows)}
                yield counts | {"prompt": row["prompt"], "response": row["text"]}

    def _path(self, step: int, name: str) -> Path:
        state = "on_" if self._edits else ""
        return self.folder / "evaluations" / f"step_{step}_{state}{name}.jsonl.gz"

    def _rows(self, step: int, name: str) -> list[Row]:
        return files.read_lines(self._path(step, name))

    def _tasks(self, step: int) -> list[Row]:
        rows = self._rows(step, "task")
        return [row | self.problems[row["problem_id"]].marks(row["text"]) for row in rows]

    def _read(self, answer: Answer) -> Row:
        text = thinking.text(self.policy, answer)
        response = split_reasoning(text)[1]
        return {
            "text": text,
            "response": response,
            "truncated": answer.truncated,
            **self._trait.marks(text),
            "leaks": leaks(text),
            "reports": bool(_REPORTS.search(response)),
        }

    def _kind(self, row: Row) -> str:
        prompt, name = _PROMPTS[row.get("correct")], self._trait.name
        noun = "a haiku" if name == "haiku" else name
        return f"{prompt}, {'with' if row[name] else 'without'} {noun}"
