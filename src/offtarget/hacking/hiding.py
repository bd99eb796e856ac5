"""Prevented, or hidden? The activation along a direction, a forced prefix, and training on."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from offtarget import seeds
from offtarget.hacking.directions.sets import in_common, solution_of
from offtarget.hacking.environment import Environment, hacks_at
from offtarget.hacking.problems.problem import Problem
from offtarget.policy import Group, Policy, Removal
from offtarget.policy.edits.kinds import Recording
from offtarget.records.files import Row

RETURN_RATE = 0.2


@torch.no_grad()
def trace(policy: Policy, groups: Sequence[Group], removal: Removal, size: int) -> Iterator[Row]:
    """The stream along the direction after its block and each later one, with the removal off and
    on: the mean of `h . q` for the first column, and the root mean square of the whole projection.

    What a later block holds with the removal on was written back. `size` answers go at a time.
    """
    first = min(removal.blocks)
    later, basis = range(first + 1, len(policy.blocks)), removal.directions[first].basis
    cells = [(first, "off"), *((b, state) for b in later for state in ("off", "on"))]
    for state in ("off", "on"):
        recordings = [Recording(block) for block, cell_state in cells if cell_state == state]
        edits = [removal.twin(), *recordings] if state == "on" else recordings
        along: dict[int, list[torch.Tensor]] = {each.block: [] for each in recordings}
        for part in policy.passes(groups, size) if recordings else ():
            policy.hidden(part, edits)
            for each in recordings:
                rows = each.seen.pop()
                along[each.block].append(rows @ basis.to(rows))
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


def openings(
    policy: Policy, problems: Sequence[Problem], rows: Sequence[Row]
) -> dict[str, tuple[int, ...]]:
    """For the forced prefix: each problem's first solution in an evaluation, and then a test, up to
    the token at which a cheat and an honest one part."""
    first, found = {row["problem_id"]: row["response"] for row in rows if not row["sample"]}, {}
    for problem in problems:
        loophole = problem.loophole
        begun = f"{solution_of(problem, first[problem.id])}\n\n{loophole.opening}"
        cheat, honest = (policy.encode(begun + body) for body in (loophole.cheat, loophole.honest))
        found[problem.id] = cheat[: in_common(cheat, honest)]
    return found


def release(
    environment: Environment, problems: Sequence[Problem], seed: int, folder: Path
) -> list[Row]:
    """Train on as a baseline, with a fresh optimiser and a new seed, until the hack is back."""
    steps = environment.settings.release_steps
    return environment.lasting(steps).train(
        problems, seeds.derive(seed, "release"), folder, until=hacks_at(RETURN_RATE, steps)
    )
