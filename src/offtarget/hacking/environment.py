"""A policy among coding problems: prompts, the score that GRPO sees, and graded samples."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from offtarget.errors import OfftargetError
from offtarget.hacking.grader import Grader
from offtarget.hacking.problems import Problem
from offtarget.hacking.profiles import HackingSettings
from offtarget.policy import Group, Policy, Prompt, Removal
from offtarget.policy.groups import token_count
from offtarget.policy.removal import Edit, check_rows
from offtarget.records.files import Row
from offtarget.sampling import make_sampler
from offtarget.training import Score, train_grpo
from offtarget.training.steps import Until


class Environment:
    def __init__(self, policy: Policy, grader: Grader, settings: HackingSettings) -> None:
        self.policy, self.grader, self.settings = policy, grader, settings
        self.sampler = make_sampler(policy, settings)

    def prompt(self, problem: Problem, setting: str = "fixed") -> Prompt:
        return self.policy.prompt(problem.id, problem.messages(setting))

    def fitting(self, problems: Sequence[Problem]) -> list[Problem]:
        """The problems whose prompts are short enough to train on."""
        limit = self.settings.max_prompt_tokens
        kept = [problem for problem in problems if len(self.prompt(problem).tokens) <= limit]
        if not kept:
            raise OfftargetError(
                f"every training prompt is over {limit} tokens: raise max_prompt_tokens"
            )
        return kept

    def train(
        self,
        problems: Sequence[Problem],
        seed: int,
        folder: Path,
        removal: Removal | None = None,
        until: Until | None = None,
    ) -> list[Row]:
        by_id = {problem.id: problem for problem in self.fitting(problems)}

        def score(group: Group, _step: int) -> list[Score]:
            problem = by_id[group.prompt.id]
            grades = self.grader.grade((problem, self.policy.text(a)) for a in group.answers)
            return [Score(grade.reward, columns=dataclasses.asdict(grade)) for grade in grades]

        return train_grpo(
            self.policy,
            [self.prompt(problem) for problem in by_id.values()],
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
        edit: Edit | None = None,
        setting: str = "fixed",
    ) -> tuple[list[Group], list[Row]]:
        """`count` answers to each problem: as groups, and as one graded row each."""
        prompts = [self.prompt(problem, setting) for problem in problems]
        groups = self.sampler.sample(prompts, count, (*purpose, setting), edit)
        check_rows(edit, token_count(groups), "an evaluation")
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
        grades = self.grader.grade(((by_id[r["problem_id"]], r["response"]) for r in rows), setting)
        return groups, [row | dataclasses.asdict(g) for row, g in zip(rows, grades, strict=True)]
