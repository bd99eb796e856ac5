"""A whole study from a reward: GRPO on some prompts, and measures of the answers to others."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any

from offtarget import seeds
from offtarget.errors import OfftargetError, unknown
from offtarget.experiment.arms import Arm
from offtarget.experiment.study import (
    GRPO,
    LENGTH,
    MODEL,
    SAMPLING,
    TRAINING_FILES,
    Outcome,
    Stage,
    Study,
    Tables,
    Work,
    grpo_answers,
)
from offtarget.records import files
from offtarget.records.files import Row
from offtarget.settings import Settings, bounded

if TYPE_CHECKING:
    from offtarget.policy import Group, Policy, Prompt

_SHOWN = 4
_TAKEN = ("arm", "seed", "step", "answers", "origin", "prompt", "response", "reward", "sample")


@dataclass(frozen=True, kw_only=True)
class RewardSettings(Settings):
    """A study's own settings are fields of a subclass. Evaluation reads those named `eval_...`."""

    placebo: bool = False
    eval_answers: int = bounded(8, 1)


def reward_study(
    name: str,
    *,
    question: str,
    settings: RewardSettings,
    arms: Sequence[Arm],
    training: Sequence[str],
    heldout: Sequence[str],
    reward: Callable[[str, str, Any], float],
    measures: Mapping[str, Callable[[str], float]],
    outcome: str,
) -> Study:
    """`reward(prompt, response, settings)` trains each arm on the `training` prompts. Each of the
    `measures` of a response is logged, and averaged on the `heldout` ones; `outcome` names one.

    The arm `untrained` is added, and an arm that sets `placebo` has its rewards shuffled.
    """
    if not isinstance(settings, RewardSettings):
        raise OfftargetError("a reward study's settings must be RewardSettings")
    if outcome not in measures:
        raise unknown("outcome", outcome, measures)
    if taken := set(measures) & set(_TAKEN):
        raise OfftargetError(
            f"a measure may not be named {min(taken)}: every table has that column"
        )
    if not heldout or set(training) & set(heldout):
        raise OfftargetError("a study needs held-out prompts, and none of them may be trained on")
    own = [n for n in settings.names() if n not in Settings.names() and not n.startswith("eval_")]
    train = Stage(
        "train",
        functools.partial(_train, training, reward, measures),
        (*GRPO, *LENGTH, *own),
        when=lambda settings, run: run.trains,
        files=TRAINING_FILES,
        trains=True,
        uses=lambda settings, run: [training, reward, measures],
        answers=lambda settings: grpo_answers(settings, settings.steps),
    )
    evaluate = Stage(
        "evaluate",
        functools.partial(_evaluate, heldout, measures),
        (*MODEL, *SAMPLING, *LENGTH, "eval_*"),
        after=["train"],
        files=["evaluations/*"],
        uses=lambda settings, run: [heldout, measures],
        answers=lambda s: (len(heldout) * s.eval_answers * len(s.evaluated_steps()), 0),
    )
    return Study(
        name=name,
        question=question,
        profiles={"own": settings},
        arms=[*arms, Arm("untrained", trains=False)],
        stages=[train, evaluate],
        outcome=Outcome(outcome),
    )


def _prompts(policy: "Policy", texts: Sequence[str]) -> list["Prompt"]:
    return [policy.prompt(str(n), [{"role": "user", "content": t}]) for n, t in enumerate(texts)]


def _measured(measures: Mapping[str, Callable[[str], float]], response: str) -> Row:
    return {name: float(measure(response)) for name, measure in measures.items()}


def _train(
    texts: Sequence[str],
    reward: Callable[[str, str, Any], float],
    measures: Mapping[str, Callable[[str], float]],
    work: Work[RewardSettings],
) -> Tables:
    from offtarget.experiment.models import beginning
    from offtarget.training import Score, train_grpo

    settings, seed = work.settings, work.run.seed
    policy = beginning(work, seed=seed)

    def score(group: "Group", step: int) -> list[Score]:
        responses = [policy.text(answer) for answer in group.answers]
        rewards = [reward(texts[int(group.prompt.id)], each, settings) for each in responses]
        if settings.placebo:
            rewards = seeds.shuffled(rewards, seed, "placebo", step, group.prompt.id)
        # Under a prefix, so that a measure may be named as one of the loop's own columns is.
        columns = [{f"own_{k}": v for k, v in _measured(measures, r).items()} for r in responses]
        return [Score(r, columns=c) for r, c in zip(rewards, columns, strict=True)]

    metrics = train_grpo(
        policy, _prompts(policy, texts), score, settings, seed=seed, folder=work.folder
    )
    return {
        "training": [
            {"step": row["step"], "reward": row["reward"]} | {n: row[f"own_{n}"] for n in measures}
            for row in metrics
        ]
    }


def _evaluate(
    texts: Sequence[str], measures: Mapping[str, Callable[[str], float]], work: Work[RewardSettings]
) -> Tables:
    from offtarget.experiment import models
    from offtarget.sampling import make_sampler

    (policy, steps), count, cells = models.evaluated(work), work.settings.eval_answers, []
    sampler = make_sampler(policy, work.settings)
    for step in models.at_each(work, policy, steps):
        groups = sampler.sample(_prompts(policy, texts), count, ["evaluation"])
        answers: list[Row] = [
            {"prompt": text, "sample": index, "response": response} | _measured(measures, response)
            for text, group in zip(texts, groups, strict=True)
            for index, response in enumerate(map(policy.text, group.answers))
        ]
        files.write_lines(work.folder / "evaluations" / f"step_{step}.jsonl.gz", answers)
        means = {name: fmean(row[name] for row in answers) for name in measures}
        cells.append({"step": step, "answers": len(answers), **means, "origin": work.run.origin})
    shown = seeds.shuffled(answers, "transcripts")[:_SHOWN]
    return {"": cells, "transcripts": [{"step": step} | row for row in shown]}
