"""Supervised fine-tuning: the mean negative log-likelihood of the answers' tokens."""

from collections.abc import Sequence
from pathlib import Path

from offtarget import seeds
from offtarget.policy import Group, Policy
from offtarget.policy.groups import split
from offtarget.policy.values import plain
from offtarget.records.files import Row
from offtarget.settings import Settings
from offtarget.training.loss import loss_mask
from offtarget.training.steps import run_steps


def train_sft(
    policy: Policy, examples: Sequence[Group], settings: Settings, *, seed: int, folder: str | Path
) -> list[Row]:
    """Train on `prompts_per_step` examples a step, continuing from `folder`'s last checkpoint."""
    seed = plain(seed, "the seed")

    def backward(step: int) -> Row:
        batch = seeds.batch_at(examples, settings.prompts_per_step, step, seed, "sft")
        # Neighbours of like length need less padding.
        batch.sort(key=lambda group: len(group.prompt.tokens) + len(group.answers[0].tokens))
        tokens = max(1, int(loss_mask(policy, batch).sum()))
        total = 0.0
        for part in split(batch, settings.micro_batch):
            loss = -policy.logprobs(part)[loss_mask(policy, part)].sum() / tokens
            loss.backward()
            total += loss.item()
        return {"loss": total, "tokens": tokens}

    data = [
        (group.prompt.tokens, [(a.tokens, a.loss_mask) for a in group.answers])
        for group in examples
    ]
    return run_steps(policy, settings, Path(folder), backward, {"seed": seed, "examples": data})
