"""Which notebooks each study needs for the arms and seeds that a build asks for."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from offtarget import study
from offtarget.errors import OfftargetError
from offtarget.hacking import layout as hacking
from offtarget.laundering import layout as laundering
from offtarget.laundering.profiles import PAIR
from offtarget.pipeline.execute import Job


@dataclass(frozen=True)
class Plan:
    """One study's part of a build. `changes` are its settings, and `paths` its runs' own inputs."""

    layout: Any
    arms: Sequence[str]
    seeds: Sequence[int] | None
    changes: Mapping[str, str]
    paths: Mapping[str, str]

    def step(self, name: str, after: Sequence[Job], locate: Callable[[], Any]) -> Job:
        return self._job(name, name, {}, after, locate)

    def run(self, run: study.Run, after: Job) -> Job:
        locate = functools.partial(self.layout.run_folder, run)
        return self._job(f"{run.arm}-seed{run.seed}", "run", vars(run), [after], locate)

    def _job(
        self, name: str, notebook: str, own: Mapping[str, Any], after: Sequence[Job], locate: Any
    ) -> Job:
        layout = self.layout
        shared = {"profile": layout.profile, "out": str(layout.out), "settings": dict(self.changes)}
        outputs = layout.out / "notebooks" / layout.STUDY
        notebook = f"{layout.STUDY}_{notebook}.ipynb"
        return Job(f"{layout.STUDY}-{name}", notebook, {**shared, **own}, outputs, after, locate)


def hacking_jobs(plan: Plan) -> list[Job]:
    runs = [hacking.Run(arm, seed, **plan.paths) for seed in plan.seeds or [1] for arm in plan.arms]
    _one_checkpoint(runs)
    if runs[0].direction and len(set(plan.arms) - {"baseline"}) > 1:
        raise OfftargetError("a direction is one arm's: choose that arm with --arms")
    prepare = plan.step("prepare", [], plan.layout.miniature_folder)
    directions = plan.step("directions", [prepare], plan.layout.directions_folder)
    steps = [prepare, directions] if any(run.needs_directions for run in runs) else [prepare]
    return steps + [plan.run(run, directions if run.needs_directions else prepare) for run in runs]


def laundering_jobs(plan: Plan) -> list[Job]:
    layout, settings = plan.layout, plan.layout.settings
    seeds = plan.seeds or ([1] if layout.profile == "smoke" else [1, 2])
    runs = [laundering.Run(a, seed, **plan.paths) for seed in seeds for a in plan.arms if a in PAIR]
    if "checkpoint" in plan.paths:
        runs += [
            laundering.Run(a, settings.sft_seed, **plan.paths) for a in plan.arms if a not in PAIR
        ]
        _one_checkpoint(runs)
    else:
        # Every pair is read against the base model and against the adapter that it began with.
        start = plan.paths.get("start", "")
        runs += [laundering.Run("sft", settings.sft_seed, checkpoint=start)]
        runs += [laundering.Run("base", settings.sft_seed)]
    prepare = plan.step("prepare", [], layout.miniature_folder)
    habit = plan.step("habit", [prepare], layout.sft_folder)
    jobs = [prepare, habit] if any(run.needs_sft for run in runs) else [prepare]
    jobs += [plan.run(run, habit if run.needs_sft else prepare) for run in runs]
    return [*jobs, plan.step("judge", jobs, lambda: None)] if settings.judge else jobs


def _one_checkpoint(runs: Sequence[study.Run]) -> None:
    if runs[0].checkpoint and len(runs) > 1:
        raise OfftargetError("a checkpoint is one run's: choose that run with --arms and --seeds")


@dataclass(frozen=True)
class Study:
    layout: Any
    run: type[study.Run]
    jobs: Callable[[Plan], list[Job]]

    @property
    def settings(self) -> list[str]:
        return self.layout.profiles["mini"].names()

    @property
    def paths(self) -> list[str]:
        return [name for name in self.run.names() if name not in ("arm", "seed")]


STUDIES = {
    "hacking": Study(hacking.Layout, hacking.Run, hacking_jobs),
    "laundering": Study(laundering.Layout, laundering.Run, laundering_jobs),
}
