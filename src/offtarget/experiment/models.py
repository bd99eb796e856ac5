"""The policy that a run's stages work on. Of this folder, only this module needs torch."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from offtarget.experiment import runs
from offtarget.experiment.study import Work
from offtarget.policy import Policy
from offtarget.records.progress import Bar
from offtarget.training import checkpoints


def beginning(work: Work[Any], start: Path | None = None, seed: int | None = None) -> Policy:
    """Before any training: with the run's given adapter, or else the `start` in a stage's folder,
    or else a fresh adapter from `seed`, or else none."""
    run, settings = work.optional_run, work.settings
    if run and runs.whole_model(run):
        return Policy.load(settings.updated({"model": run.checkpoint, "revision": ""}))
    policy = Policy.load(settings)
    if run and run.adapter:
        policy.load_adapter(run.adapter)
    elif start:
        policy.load_adapter(start / "adapter")
    elif seed is not None:
        policy.add_adapter(settings, seed)
    return policy


def evaluated(
    work: Work[Any], start: Path | None = None, first: bool = False
) -> tuple[Policy, list[int]]:
    """A policy to evaluate, and the run's steps for `at_each`. With `first`, step 0 is one."""
    if not work.run.trains:
        return beginning(work, start), [runs.loaded_step(work.run)]
    policy = Policy.load(work.settings)
    policy.load_adapter(checkpoints.path(work.folder, 0))
    steps = checkpoints.evaluated(work.folder, work.settings)
    return policy, [0, *steps] if first else steps


def at_each(work: Work[Any], policy: Policy, steps: list[int]) -> Iterator[int]:
    """The steps, with the policy given each one's weights in turn."""
    with Bar("checkpoints", len(steps)) as bar:
        for step in steps:
            if work.run.trains:
                checkpoints.load(work.folder, step, policy)
            yield step
            bar.advance()
