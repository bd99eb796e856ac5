"""GRPO's advantages and loss, for one on-policy update a step.

The published runs averaged over tokens within each micro-batch of four answers. Here the
mean is over the whole step, so that the gradient does not depend on how the batch is split.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from offtarget.policy import Answer, Group, Policy
from offtarget.policy.edits.edit import Edits, check_rows, twins
from offtarget.policy.groups import answers_of, split, token_count
from offtarget.policy.passes import FEWER_TOKENS, fitting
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


def scored_tokens(groups: Sequence[Group]) -> int:
    """How many tokens have a loss, or 1 if none has, since it is a divisor."""
    return max(1, sum(sum(answer.loss_mask) for answer in answers_of(groups)))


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


def _up_to_last_weight(answer: Answer) -> Answer:
    """The tokens after the last one that has a weight can have no gradient. One token stays."""
    if not answer.weights or answer.weights[-1]:
        return answer
    length = max(1, len(np.trim_zeros(answer.weights, "b")))
    return dataclasses.replace(
        answer,
        tokens=answer.tokens[:length],
        loss_mask=answer.loss_mask[:length],
        logprobs=answer.logprobs[:length],
        weights=answer.weights[:length],
    )


@fitting("updating", FEWER_TOKENS)
def grpo_backward(
    policy: Policy,
    groups: Sequence[Group],
    advantage: Sequence[float],
    settings: Settings,
    reference: Mapping[str, Tensor],
    edits: Edits = None,
    meanwhile: Callable[[], None] = lambda: None,
) -> Row:
    """Accumulate the step's gradient. `advantage` has one entry an answer.

    `reference` holds the adapter weights of the KL term's reference policy. Tokens' weights
    leave the divisor as it is, so the gradients of an answer's parts sum to that of the whole.
    `meanwhile` is called while a GPU is still at work on the last pass.
    """
    divisor = scored_tokens(groups) if settings.loss == "token_mean" else 1
    if settings.fast_path and not settings.kl_weight:
        groups, advantage = _with_advantage(groups, advantage)
    if settings.fast_path:
        groups = [Group(g.prompt, tuple(map(_up_to_last_weight, g.answers))) for g in groups]
    trained = scored_tokens(groups)
    # Nothing in the loop waits for a GPU, which would then be idle while the next part is packed.
    # So the reference has edits of its own, whose rows are counted apart.
    twin, sums, remaining = twins(edits), [], iter(advantage)
    parts = [
        (part, [v for a, v in zip(answers_of(part), remaining, strict=False) for _ in a.tokens])
        for part in policy.passes(groups, settings.micro_batch, settings.pass_tokens)
    ]
    if policy.fast:
        parts.sort(key=lambda each: -len(each[1]))  # The others then fit the first's freed memory.
    for part, values in parts:
        answers = answers_of(part)
        places = policy.tensor(np.flatnonzero([flag for a in answers for flag in a.loss_mask]))
        token_advantage = policy.tensor(values)[places]
        if settings.kl_weight:
            with torch.no_grad(), policy.using(reference):
                anchor = policy.logprobs(part, settings.temperature, twin, alone=True)[places]

        logprobs = policy.logprobs(part, settings.temperature, edits, alone=True)
        logprobs = logprobs.index_select(0, places)
        weights: Tensor | float = 1.0
        if any(answer.weights for answer in answers):
            in_a_row = chain.from_iterable(answer.weights for answer in answers)
            weights = policy.tensor(np.fromiter(in_a_row, np.float32))[places]
        # The ratio is 1, since the answers came from these weights; only its gradient matters.
        loss = -(weights * token_advantage * (logprobs - logprobs.detach()).exp()).sum()
        kl = torch.zeros_like(loss)
        if settings.kl_weight:
            log_ratio = anchor - logprobs
            kl = (weights * (log_ratio.expm1() - log_ratio)).sum()
            loss = loss + settings.kl_weight * kl
        (loss / divisor).backward()

        sampled = policy.tensor([value for answer in answers for value in answer.logprobs])[places]
        sums.append(torch.stack([loss, kl, (sampled - logprobs).abs().sum()]).detach())

    meanwhile()
    totals, rows = {"loss": 0.0, "kl": 0.0, "logprob_gap": 0.0}, token_count(groups)
    for each in sums:
        for name, value, count in zip(
            totals, each.tolist(), (divisor, trained, trained), strict=True
        ):
            totals[name] += value / count
    return totals | {
        "rows_reference": check_rows(twin, rows if settings.kl_weight else 0, "the KL reference"),
        "rows_update": check_rows(edits, rows, "the update"),
    }
