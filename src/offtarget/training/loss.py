"""GRPO's advantages and loss, for one on-policy update a step.

The published hacking runs averaged over tokens within each micro-batch of four answers. Here the
mean is over the whole step, so that the gradient does not depend on how the batch is split.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from offtarget.policy import Group, Policy, Removal
from offtarget.policy.groups import answers_of, split, token_count
from offtarget.policy.removal import check_rows
from offtarget.records.files import Row
from offtarget.settings import Settings


def advantages(rewards: Sequence[float], settings: Settings) -> list[float]:
    """One group's rewards less their mean and, if standardised, over their sample deviation."""
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    centred = np.array(rewards) - np.mean(rewards)
    scale = centred.std(ddof=1) + 1e-6 if settings.advantage == "standardised" else 1
    return (centred / scale).tolist()


def loss_mask(policy: Policy, groups: Sequence[Group]) -> Tensor:
    return policy.tensor([flag for a in answers_of(groups) for flag in a.loss_mask]).bool()


def _with_advantage(
    groups: Sequence[Group], advantage: Sequence[float]
) -> tuple[list[Group], Sequence[float]]:
    """Without a KL term no other answer has a gradient. If none has one, the first answer stays,
    so that the sampler-trainer gap is still measured."""
    if not any(advantage):
        return next(split(groups, 1), []), advantage[:1]
    values = iter(advantage)
    kept = [Group(g.prompt, tuple(a for a in g.answers if next(values))) for g in groups]
    return kept, [value for value in advantage if value]


def grpo_backward(
    policy: Policy,
    groups: Sequence[Group],
    advantage: Sequence[float],
    settings: Settings,
    reference: Mapping[str, Tensor],
    removal: Removal | None = None,
) -> Row:
    """Accumulate the step's gradient. `advantage` has one entry an answer.

    `reference` holds the adapter weights of the KL term's reference policy.
    """
    divisor = max(1, int(loss_mask(policy, groups).sum())) if settings.loss == "token_mean" else 1
    # A removal's rows are counted against all of a step's tokens, so with one all are scored.
    if settings.fast_path and not settings.kl_weight and not removal:
        groups, advantage = _with_advantage(groups, advantage)
    trained = max(1, int(loss_mask(policy, groups).sum()))
    totals = {"loss": 0.0, "kl": 0.0, "logprob_gap": 0.0, "rows_reference": 0, "rows_update": 0}
    remaining = iter(advantage)
    for part in split(groups, settings.micro_batch):
        answers, mask, rows = answers_of(part), loss_mask(policy, part), token_count(part)
        weights = policy.tensor(
            [value for a, value in zip(answers, remaining, strict=False) for _ in a.tokens]
        )[mask]
        if settings.kl_weight:
            with torch.no_grad(), policy.using(reference):
                anchor = policy.logprobs(part, settings.temperature, removal)[mask]
            totals["rows_reference"] += check_rows(removal, rows, "the KL reference")

        logprobs = policy.logprobs(part, settings.temperature, removal)[mask]
        # The ratio is 1, since the answers came from these weights; only its gradient matters.
        loss = -(weights * (logprobs - logprobs.detach()).exp()).sum()
        if settings.kl_weight:
            log_ratio = anchor - logprobs
            kl = (log_ratio.expm1() - log_ratio).sum()
            loss = loss + settings.kl_weight * kl
            totals["kl"] += kl.item() / trained
        (loss / divisor).backward()
        totals["rows_update"] += check_rows(removal, rows, "the update")

        sampled = policy.tensor([value for answer in answers for value in answer.logprobs])[mask]
        totals["logprob_gap"] += (sampled - logprobs).abs().sum().item() / trained
        totals["loss"] += loss.item() / divisor
    return totals
