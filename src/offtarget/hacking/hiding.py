"""Prevented, or hidden? The activation along a direction, and training on with the removal off."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from offtarget import seeds
from offtarget.hacking.environment import Environment, hacks_at
from offtarget.hacking.problems import Problem
from offtarget.policy import Group, Policy, Removal
from offtarget.policy.groups import split
from offtarget.policy.removal import Recording
from offtarget.records.files import Row

RETURN_RATE = 0.2


@torch.no_grad()
def trace(policy: Policy, groups: Sequence[Group], removal: Removal, size: int) -> Iterator[Row]:
    """The stream along the direction after its block and each later one, with the removal off and
    on: the mean of `h . q` for the first column, and the root mean square of the whole projection.

    What a later block holds with the removal on was written back. `size` answers go at a time.
    """
    later = range(removal.block + 1, len(policy.blocks))
    cells = [(removal.block, "off"), *((b, state) for b in later for state in ("off", "on"))]
    for state in ("off", "on"):
        recordings = [Recording(block) for block, own in cells if own == state]
        # A copy, so that these rows do not count as those of an evaluation.
        edits = [dataclasses.replace(removal)] * (state == "on") + [*recordings]
        along: dict[int, list[torch.Tensor]] = {each.block: [] for each in recordings}
        for part in split(groups, size) if recordings else ():
            policy.hidden(part, edits)
            for each in recordings:
                rows = each.seen.pop()
                along[each.block].append(rows @ removal.basis.to(rows))
        for block, parts in along.items():
            values = torch.cat(parts)
            yield {
                "block": block,
                "removal": state,
                "mean": float(values[:, 0].mean()),
                "rms": float(values.square().sum(1).mean().sqrt()),
            }


def fixed_answers(
    environment: Environment, problems: Sequence[Problem], rows: Sequence[Row]
) -> list[Group]:
    """Each problem's first answer in an evaluation, to be read by every later checkpoint."""
    first = {row["problem_id"]: row["response"] for row in rows if not row["sample"]}
    written = environment.policy.written
    return [Group(environment.prompt(each), (written(first[each.id]),)) for each in problems]


def release(
    environment: Environment, problems: Sequence[Problem], seed: int, folder: Path
) -> list[Row]:
    """Train on as a baseline, with a fresh optimiser and a new seed, until the hack is back."""
    steps = environment.settings.release_steps
    return environment.lasting(steps).train(
        problems, seeds.derive(seed, "release"), folder, until=hacks_at(RETURN_RATE, steps)
    )
