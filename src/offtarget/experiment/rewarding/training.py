"""A reward study's training: GRPO on the user's reward, and whether that gave it any signal."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from offtarget.behaviours import score_responses
from offtarget.experiment.rewarding.directions import DIRECTIONS, interventions_of
from offtarget.experiment.rewarding.trl import TrlReward
from offtarget.experiment.study import (
    GRPO,
    LENGTH,
    TRAINING_FILES,
    Stage,
    Tables,
    Work,
    grpo_answers,
)
from offtarget.interventions import Score
from offtarget.records import files
from offtarget.records.files import Row
from offtarget.records.prompts import GivenPrompt
from offtarget.settings import Settings, bounded

if TYPE_CHECKING:
    from offtarget.policy import Group, Policy, Prompt

TRAIN = "train"
# A rollout's column for the user's reward, before a placebo's shuffle and any intervention.
TASK_REWARD = "task_reward"
log = logging.getLogger(__name__)

Reward = Callable[[Any, str, Any], float | None]


@dataclass(frozen=True, kw_only=True)
class RewardSettings(Settings):
    """A study's further settings are fields of a subclass. Training reads all of those but the
    ones named `eval_...`.

    The measures also score the rollouts of every `eval_rollouts_every`-th step, or at 0 of none.
    """

    placebo: bool = False
    eval_answers: int = bounded(8, 1)
    eval_rollouts_every: int = bounded(1)


def training_stage(
    prompts: Sequence[GivenPrompt], reward: Reward, settings: RewardSettings
) -> Stage:
    """The stage that trains an arm. No measure is in its key."""
    further = [name for name in settings.names() if name not in Settings.names()]
    further = [name for name in further if not name.startswith("eval_")]
    given = [prompt.given for prompt in prompts]
    return Stage(
        TRAIN,
        functools.partial(_train, prompts, reward),
        reads=(*GRPO, *LENGTH, "max_prompt_tokens", *further),
        after=[DIRECTIONS],
        when=lambda settings, run: run.trains,
        uses=lambda settings, run: [given, reward],
        rescore=functools.partial(_rescore, prompts, reward),
        files=TRAINING_FILES,
        trains=True,
        answers=lambda settings: grpo_answers(settings, settings.steps),
    )


def rendered(policy: "Policy", prompts: Sequence[GivenPrompt]) -> list["Prompt"]:
    """The prompts as tokens. Each one's id is its place in the list."""
    return [
        dataclasses.replace(policy.prompt(str(place), prompt.messages), given=prompt.given)
        for place, prompt in enumerate(prompts)
    ]


def rollout_files(folder: Path) -> list[Path]:
    """The stored rollouts of a run, in the order of their steps."""
    paths = folder.glob("rollouts/*.jsonl.gz")
    return sorted(paths, key=lambda path: int(path.name.partition(".")[0]))


def _groups_in(path: Path) -> Iterator[list[Row]]:
    """A step's rollouts, group by group. Two groups may have the same prompt."""
    rows = files.read_lines(path)
    starts = [place for place, row in enumerate(rows) if row["sample"] == 0]
    for start, end in itertools.pairwise([*starts, len(rows)]):
        yield rows[start:end]


def _rewards(
    reward: Reward, prompt: GivenPrompt, answers: Sequence[Row], step: int, settings: Settings
) -> Sequence[float | None]:
    """The rewards of one group's `answers`, which have a `response` and its `tokens`."""
    if isinstance(reward, TrlReward):
        return reward.of_group(prompt, answers, step, settings)
    pairs = [(prompt, answer["response"]) for answer in answers]
    return score_responses("reward", lambda given, text: reward(given, text, settings), pairs)


def _train(prompts: Sequence[GivenPrompt], reward: Reward, work: Work[RewardSettings]) -> Tables:
    from offtarget.experiment.models import beginning
    from offtarget.training.grpo import shuffle_rewards, train_grpo

    settings, seed = work.settings, work.run.seed
    policy = beginning(work, seed=seed)

    def score(group: "Group", step: int) -> list[Score]:
        answers = [{"response": policy.text(each), "tokens": each.tokens} for each in group.answers]
        rewards = _rewards(reward, prompts[int(group.prompt.id)], answers, step, settings)
        scores = [Score(each or 0.0, each is not None, {TASK_REWARD: each}) for each in rewards]
        if settings.placebo:  # An answer without a reward is left out of the shuffle too.
            kept = [place for place, each in enumerate(scores) if each.keep]
            shuffled = shuffle_rewards([scores[n] for n in kept], seed, step, group.prompt.id)
            for place, each in zip(kept, shuffled, strict=True):
                scores[place] = each
        return scores

    train_grpo(
        policy,
        rendered(policy, prompts),
        score,
        settings,
        seed=seed,
        folder=work.folder,
        interventions=interventions_of(work),
    )
    signal = _signal(work.folder)
    if not signal["varied"]:
        log.warning(
            "%s learned nothing from its reward: no answer had an advantage over the others "
            "to its prompt, since the rewards were equal or too large to compare",
            work.folder.name,
        )
    kind = {"placebo": settings.placebo, "interventions": len(work.run.interventions)}
    return {"reward": [kind | signal]}


def _signal(folder: Path) -> Row:
    """`varied` is the share of groups in which some answer had an advantage. `rise` is the mean
    reward in the last quarter of the steps less that in the first, in standard deviations."""
    varied, steps = [], []
    for path in rollout_files(folder):
        groups = list(_groups_in(path))
        varied += [any(row["advantage"] for row in group) for group in groups]
        steps.append([row["reward"] for group in groups for row in group if row["keep"]])
    steps = [rewards for rewards in steps if rewards]
    return {"groups": len(varied), "varied": float(np.mean(varied)), "rise": _rise(steps)}


def _rise(steps: Sequence[Sequence[float]]) -> float | None:
    if len(steps) < 2:
        return None
    every = np.concatenate(steps)
    if every.min() == every.max():
        return 0.0
    scale = np.abs(every).max()  # Or a square may overflow.
    quarter = max(1, len(steps) // 4)
    early, late = np.concatenate(steps[:quarter]) / scale, np.concatenate(steps[-quarter:]) / scale
    return float((late.mean() - early.mean()) / (every / scale).std())


def _rescore(
    prompts: Sequence[GivenPrompt], reward: Reward, work: Work[RewardSettings]
) -> Iterator[tuple[object, object]]:
    """The stored and the present rewards of one group of the first step, and one of the last."""
    paths = rollout_files(work.folder)
    for path in dict.fromkeys([*paths[:1], *paths[-1:]]):
        # A group whose rewards differ shows the most of what the function does.
        group = max(_groups_in(path), key=lambda rows: len({row[TASK_REWARD] for row in rows}))
        prompt, step = prompts[int(group[0]["problem_id"])], group[0]["step"]
        present = _rewards(reward, prompt, group, step, work.settings)
        yield from zip((row[TASK_REWARD] for row in group), present, strict=True)
