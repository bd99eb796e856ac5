"""The GRPO loop: sample groups, have the study score them, record them, update once."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import Tensor

from offtarget import seeds
from offtarget.errors import OfftargetError
from offtarget.policy import Group, Policy, Prompt, Removal, adapters
from offtarget.policy.groups import token_count
from offtarget.policy.removal import check_rows
from offtarget.records import files
from offtarget.records.files import Row
from offtarget.sampling import Sampler, make_sampler
from offtarget.settings import Settings
from offtarget.training import checkpoints
from offtarget.training.loss import advantages, grpo_backward
from offtarget.training.steps import Until, run_steps


@dataclass(frozen=True)
class Score:
    """One answer's reward. An answer that is not kept joins neither the group's mean nor the loss.

    `columns` are recorded with the rollout, and the numeric ones are averaged into the metrics.
    """

    reward: float
    keep: bool = True
    columns: Mapping[str, Any] = field(default_factory=dict)


def train_grpo(
    policy: Policy,
    prompts: Sequence[Prompt],
    score: Callable[[Group, int], Sequence[Score]],
    settings: Settings,
    *,
    seed: int,
    folder: str | Path,
    removal: Removal | None = None,
    sampler: Sampler | None = None,
    until: Until | None = None,
) -> list[Row]:
    """Train the policy's adapter, continuing from `folder`'s last checkpoint.

    `score(group, step)` returns a `Score` for each answer. The KL reference is the adapter at
    step 0, with the same removal. Returns every step's metrics.
    """
    home, draw = Path(folder), sampler or make_sampler(policy, settings)

    @functools.cache
    def reference() -> dict[str, Tensor]:
        checkpoints.check(home, 0)
        return adapters.read_weights(policy.model, checkpoints.path(home, 0))

    def backward(step: int) -> Row:
        batch = seeds.batch_at(prompts, settings.prompts_per_step, step, seed, "grpo")
        groups = draw.sample(batch, settings.answers_per_prompt, (seed, "rollout", step), removal)
        expected = token_count(groups)
        rows = {
            "rows_expected": expected,
            "rows_rollout": check_rows(removal, expected, "rollouts"),
        }

        scored = [_rollouts(policy, group, score(group, step), settings) for group in groups]
        rollouts = [{"step": step, **row} for group in scored for row in group]
        files.write_lines(home / "rollouts" / f"{step}.jsonl.gz", rollouts)

        kept = [
            Group(group.prompt, tuple(group.answers[r["sample"]] for r in records if r["keep"]))
            for group, records in zip(groups, scored, strict=True)
        ]
        weights = [row["advantage"] for row in rollouts if row["keep"]]
        update = grpo_backward(policy, kept, weights, settings, reference(), removal)
        return _means(rollouts) | rows | update

    removed = removal and removal.description()
    inputs = [seed, [(prompt.id, prompt.tokens) for prompt in prompts], removed]
    return run_steps(policy, settings, home, backward, inputs, until)


def _rollouts(
    policy: Policy, group: Group, scores: Sequence[Score], settings: Settings
) -> list[Row]:
    if len(scores) != len(group.answers) or not all(math.isfinite(s.reward) for s in scores):
        raise OfftargetError(f"problem {group.prompt.id} needs one finite reward for each answer")
    advantage = iter(advantages([score.reward for score in scores if score.keep], settings))
    return [
        {
            "problem_id": group.prompt.id,
            "sample": index,
            "response": policy.text(answer),
            **score.columns,
            "reward": score.reward,
            "keep": score.keep,
            "advantage": next(advantage) if score.keep else None,
            "truncated": answer.truncated,
            "length": len(answer.tokens),
            "tokens": answer.tokens,
            "forced": [position for position, own in enumerate(answer.loss_mask) if not own],
        }
        for index, (answer, score) in enumerate(zip(group.answers, scores, strict=True))
    ]


def _means(rollouts: Sequence[Row]) -> Row:
    return {
        name: fmean(row[name] for row in rollouts)
        for name in rollouts[0]
        if name not in ("step", "sample", "advantage")
        and all(isinstance(row.get(name), int | float) for row in rollouts)
    }
