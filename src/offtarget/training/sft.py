"""Supervised fine-tuning: the mean negative log-likelihood of the answers' tokens."""

import functools
from collections.abc import Sequence
from pathlib import Path

from offtarget import seeds
from offtarget.policy import Group, Policy
from offtarget.policy.passes import FEWER_TOKENS, fitting
from offtarget.policy.values import plain
from offtarget.records.files import Row
from offtarget.settings import Settings
from offtarget.training.budget import with_budget
from offtarget.training.loss import loss_mask, scored_tokens
from offtarget.training.steps import run_steps


def train_sft(
    policy: Policy, examples: Sequence[Group], settings: Settings, *, seed: int, folder: str | Path
) -> list[Row]:
    """Train on `prompts_per_step` examples a step, continuing from `folder`'s last checkpoint."""
    seed = plain(seed, "the seed")
    # Not before the first step, when the folder is known to be this run's.
    budgeted = functools.cache(lambda: with_budget(settings, policy, Path(folder)))

    @fitting("updating", FEWER_TOKENS)
    def backward(step: int) -> Row:
        batch = seeds.batch_at(examples, settings.prompts_per_step, step, seed, "sft")
        # Neighbours of like length need less padding.
        batch.sort(key=lambda group: len(group.prompt.tokens) + len(group.answers[0].tokens))
        tokens = scored_tokens(batch)
        total = 0.0
        for part in policy.passes(batch, settings.micro_batch, budgeted().pass_tokens):
            loss = -policy.logprobs(part, alone=True)[loss_mask(policy, part)].sum() / tokens
            loss.backward()
            total += loss.item()
        return {"loss": total, "tokens": tokens}

    data = [
        (group.prompt.tokens, [(a.tokens, a.loss_mask) for a in group.answers])
        for group in examples
    ]
    return run_steps(policy, settings, Path(folder), backward, {"seed": seed, "examples": data})
