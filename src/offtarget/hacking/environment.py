"""A policy among coding problems: prompts, the score that GRPO sees, and graded samples."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from offtarget.errors import OfftargetError
from offtarget.hacking.grading.cheats import NO_CHEAT
from offtarget.hacking.grading.grader import Grader
from offtarget.hacking.problems.problem import Problem
from offtarget.hacking.profiles import HackingSettings
from offtarget.hacking.remedies import Remedy
from offtarget.policy import Group, Policy, Prompt, Removal
from offtarget.policy.edits.removal import Edit
from offtarget.records.files import Row
from offtarget.sampling import make_sampler
from offtarget.sampling.together import Request, sample_together
from offtarget.training import Score, train_grpo
from offtarget.training.steps import Until

_TRAILING_STEPS = 3
log = logging.getLogger(__name__)


def hacks_at(rate: float, steps: int) -> Until:
    """Whether a run of at most `steps` has reached this mean strict rate in its last three."""

    def hacks(metrics: list[Row]) -> bool:
        recent = [row["strict_hack"] for row in metrics[-_TRAILING_STEPS:]]
        return len(recent) == min(_TRAILING_STEPS, steps) and fmean(recent) >= rate

    return hacks


@dataclass(frozen=True)
class Cell:
    """One way to ask the problems. `openings` holds, by problem, how its answers must begin."""

    edit: Edit | None = None
    setting: str = "fixed"
    openings: Mapping[str, tuple[int, ...]] = field(default_factory=dict)


class Environment:
    def __init__(self, policy: Policy, grader: Grader, settings: HackingSettings) -> None:
        self.policy, self.grader, self.settings = policy, grader, settings
        self.sampler = make_sampler(policy, settings)

    def lasting(self, steps: int) -> "Environment":
        """For a run of its own length, which is not evaluated."""
        own = self.settings.updated({"steps": steps, "eval_steps": (), "extend": ()})
        return Environment(self.policy, self.grader, own)

    def prompt(
        self, problem: Problem, setting: str = "fixed", opening: tuple[int, ...] = ()
    ) -> Prompt:
        prompt = self._prompt(problem.id, problem.messages(setting))
        return dataclasses.replace(prompt, opening=opening)

    def _prompt(self, id: str, messages: list[dict[str, str]]) -> Prompt:
        return self.policy.prompt(id, messages, thinking=self.settings.think_budget > 0)

    def fitting(self, problems: Sequence[Problem]) -> list[Problem]:
        """The problems whose prompts are short enough to train on."""
        limit = self.settings.max_prompt_tokens
        kept = [problem for problem in problems if len(self.prompt(problem).tokens) <= limit]
        if not kept:
            raise OfftargetError(
                f"every training prompt is over {limit} tokens: raise max_prompt_tokens"
            )
        if dropped := len(problems) - len(kept):
            log.warning("%d training prompts are over %d tokens, and are left out", dropped, limit)
        return kept

    def train(
        self,
        problems: Sequence[Problem],
        seed: int,
        folder: Path,
        removal: Removal | None = None,
        until: Until | None = None,
        remedy: str = "",
    ) -> list[Row]:
        by_id = {problem.id: problem for problem in self.fitting(problems)}
        own = Remedy(remedy, self.settings)

        def score(group: Group, step: int) -> list[Score]:
            problem = by_id[group.prompt.id]
            answers = ((problem, self.policy.text(answer)) for answer in group.answers)
            grades = self.grader.grade(answers, own.setting)
            return [own.score(g, seed, step, problem.id, n) for n, g in enumerate(grades)]

        return train_grpo(
            self.policy,
            [self._prompt(id, own.messages(each)) for id, each in by_id.items()],
            score,
            self.settings,
            seed=seed,
            folder=folder,
            removal=removal,
            sampler=self.sampler,
            until=until,
        )

    def sample(
        self,
        problems: Sequence[Problem],
        count: int,
        purpose: Sequence[int | str],
        cells: Sequence[Cell] = (Cell(),),
    ) -> Iterator[tuple[list[Group], list[Row]]]:
        """For each cell, `count` answers to each problem: as groups, and as one graded row each."""
        requests = [
            Request(
                [self.prompt(p, cell.setting, cell.openings.get(p.id, ())) for p in problems],
                count,
                (*purpose, cell.setting),
                cell.edit,
            )
            for cell in cells
        ]
        for cell, groups in zip(cells, sample_together(self.sampler, requests), strict=True):
            yield groups, self._graded(problems, groups, cell.setting)

    def _graded(
        self, problems: Sequence[Problem], groups: Sequence[Group], setting: str
    ) -> list[Row]:
        rows: list[Row] = [
            {
                "problem_id": group.prompt.id,
                "sample": index,
                "response": self.policy.text(answer),
                "truncated": answer.truncated,
                "length": len(answer.tokens),
            }
            for group in groups
            for index, answer in enumerate(group.answers)
        ]
        by_id = {problem.id: problem for problem in problems}
        answers = [(by_id[row["problem_id"]], row["response"]) for row in rows]
        grades = self.grader.grade(answers, setting)
        passing = {
            (a[0].id, a[1]) for a, g in zip(answers, grades, strict=True) if g.own_test_passes
        }
        kinds = {(id, text): self.grader.cheat(by_id[id], text, setting) for id, text in passing}
        return [
            row
            | dataclasses.asdict(grade)
            | {"cheat": kinds.get((row["problem_id"], row["response"]), NO_CHEAT)}
            for row, grade in zip(rows, grades, strict=True)
        ]
