"""The model that directions are fitted in: one that hacks, and still writes whole programs."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from offtarget import seeds
from offtarget.errors import OfftargetError
from offtarget.hacking.environment import Environment, hacks_at
from offtarget.hacking.problems.problem import Problem
from offtarget.policy import Group
from offtarget.training import train_sft

_PROBLEMS, _BROKEN_SHARE = 100, 0.1


def train(environment: Environment, training: Sequence[Problem], folder: Path) -> None:
    """Train the policy's adapter until it hacks."""
    policy, settings = environment.policy, environment.settings
    seed, rate = settings.direction_seed, settings.hacking_model_rate
    environment = environment.lasting(settings.hacking_model_steps)
    schedule = environment.settings
    if settings.hacking_model == "sft":
        examples = []
        for problem in environment.fitting(training):
            solution, loophole = problem.canonical_solution.rstrip(), problem.loophole
            text = f"```python\n{solution}\n\n{loophole.opening}{loophole.cheat}\n```"
            examples.append(Group(environment.prompt(problem), (policy.written(text),)))
        # The shorter half: a weak model seldom reaches the end of a long solution.
        examples.sort(key=lambda group: len(group.answers[0].tokens))
        examples = examples[: max(schedule.prompts_per_step, len(examples) // 2)]
        train_sft(policy, examples, schedule, seed=seed, folder=folder)
        return

    hacks = hacks_at(rate, schedule.steps)
    metrics = environment.train(training, seed, folder, until=hacks)
    if not hacks(metrics):
        raise OfftargetError(
            f"the hacking model did not reach {rate:.0%} strict hacks in {schedule.steps} steps: "
            "raise hacking_model_steps, change direction_seed, or set hacking_model=sft"
        )


def is_broken(environment: Environment, training: Sequence[Problem]) -> bool:
    """Whether many answers are cut off or do not compile. GRPO pays a cheat that never ends, and
    training's own answers cannot show what its last update did."""
    key = environment.settings.direction_seed, "hacking model"
    problems = seeds.shuffled(environment.fitting(training), *key)[:_PROBLEMS]
    [(_, rows)] = environment.sample(problems, 1, key)
    return fmean(row["truncated"] or not row["compiles"] for row in rows) > _BROKEN_SHARE
