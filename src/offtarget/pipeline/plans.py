"""Which notebooks each study needs for the arms and seeds that a build asks for."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from offtarget import study
from offtarget.errors import OfftargetError
from offtarget.hacking import layout as hacking
from offtarget.laundering import layout as laundering
from offtarget.laundering.profiles import TRAINED
from offtarget.pipeline.execute import Job

_UNTRAINED = ("base", "sft")


@dataclass(frozen=True)
class Plan:
    """One study's part of a build. `changes` are its settings, and `paths` its runs' own inputs."""

    layout: Any
    arms: Sequence[str] | None
    seeds: Sequence[int] | None
    changes: Mapping[str, str]
    paths: Mapping[str, str]

    def chosen(self, run: type[study.Run], seeds: Sequence[int]) -> list[tuple[str, int]]:
        """Arms and seeds: those asked for, or else a checkpoint's own, or else the usual ones."""
        known = run.known({"checkpoint": self.paths.get("checkpoint", "")})
        arms = self.arms or ([known.arm] if known.arm else run.USUAL_ARMS)
        seeds = self.seeds or (seeds if known.seed is None else [known.seed])
        return [(arm, seed) for seed in seeds for arm in arms]

    def prepare(self) -> Job:
        job = self.step("prepare", [], self.layout.miniature_folder)
        job.check, job.needs = self.layout.check, self.layout.needs()
        job.verb = "train" if self.layout.miniature_folder() else "check"
        return job

    def step(self, name: str, after: Sequence[Job], locate: Callable[[], Any]) -> Job:
        return self._job(name, name, {}, after, locate)

    def run(self, run: study.Run, after: Job) -> Job:
        locate = functools.partial(self.layout.run_folder, run)
        own = dataclasses.asdict(run)
        job = self._job(f"{run.arm}-seed{run.seed}", "run", own, [after], locate)
        job.check, job.needs = functools.partial(self.layout.check_run, run), run.needs()
        job.verb = "load" if run.checkpoint else "evaluate" if run.arm in _UNTRAINED else "train"
        job.mark_missing = functools.partial(self.layout.mark_missing, run)
        job.note = f"from {run.adapter}" if run.adapter else ""
        return job

    def _job(
        self, name: str, notebook: str, own: Mapping[str, Any], after: Sequence[Job], locate: Any
    ) -> Job:
        layout = self.layout
        shared = {"profile": layout.profile, "out": str(layout.out), "settings": dict(self.changes)}
        outputs = layout.out / "notebooks" / layout.STUDY
        notebook = f"{layout.STUDY}_{notebook}.ipynb"
        return Job(f"{layout.STUDY}-{name}", notebook, {**shared, **own}, outputs, after, locate)


def hacking_jobs(plan: Plan) -> list[Job]:
    runs = [hacking.Run(arm, seed, **plan.paths) for arm, seed in plan.chosen(hacking.Run, [1])]
    _one_checkpoint(runs)
    given = {(run.direction, run.arm) for run in runs if run.direction and run.removes}
    if len(dict(given)) < len(given):
        raise OfftargetError("a direction is one arm's: choose that arm with --arms, or use {arm}")
    prepare = plan.prepare()
    directions = plan.step("directions", [prepare], plan.layout.directions_folder)
    jobs = [plan.run(r, directions if plan.layout.needs_directions(r) else prepare) for r in runs]
    return _with_steps(prepare, [directions], jobs)


def laundering_jobs(plan: Plan) -> list[Job]:
    layout, settings = plan.layout, plan.layout.settings
    chosen = plan.chosen(laundering.Run, [1] if layout.profile == "smoke" else [1, 2])
    runs = [laundering.Run(arm, seed, **plan.paths) for arm, seed in chosen if arm in TRAINED]
    if "checkpoint" in plan.paths:
        if "sft" in dict(chosen) or not runs:
            arm = "sft" if "sft" in dict(chosen) else "base"
            runs.append(laundering.Run(arm, settings.sft_seed, **plan.paths))
        _one_checkpoint(runs)
    else:
        # Every pair is read against the base model and against the adapter that it began with.
        start = plan.paths.get("start", "")
        if len({run.start for run in runs}) < 2:
            start = runs[0].start if runs else start
            runs += [laundering.Run("sft", settings.sft_seed, checkpoint=start)]
        runs += [laundering.Run("base", settings.sft_seed)]
    prepare = plan.prepare()
    habit = plan.step("habit", [prepare], layout.sft_folder)
    direction = plan.step("direction", [habit], layout.direction_folder)
    jobs = [
        plan.run(r, direction if r.removes else habit if r.needs_sft else prepare) for r in runs
    ]
    jobs = _with_steps(prepare, [habit, direction], jobs)
    judge = dataclasses.replace(plan.step("judge", jobs, lambda: None), verb="judge")
    return [*jobs, judge] if settings.judge else jobs


def _with_steps(prepare: Job, steps: Sequence[Job], runs: list[Job]) -> list[Job]:
    """The runs, after as many of the `steps`, each built on the last, as they need."""
    count = max(
        (n for n, step in enumerate(steps, 1) for run in runs if step in run.after), default=0
    )
    return [prepare, *steps[:count], *runs]


def _one_checkpoint(runs: Sequence[study.Run]) -> None:
    if runs[0].checkpoint and len({run.checkpoint for run in runs}) < len(runs):
        raise OfftargetError(
            "a checkpoint is one run's: choose that run with --arms and --seeds, "
            "or put {arm} and {seed} in its name"
        )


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
