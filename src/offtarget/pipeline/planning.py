"""From what a build is asked for to its jobs: one notebook for each folder that it needs."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from offtarget import resources
from offtarget.errors import OfftargetError, unknown
from offtarget.experiment import Experiment, Study, registry, runs
from offtarget.experiment.arms import Run
from offtarget.experiment.study import RUN
from offtarget.experiment.tasks import Task
from offtarget.pipeline.execute import Job
from offtarget.records.files import Row
from offtarget.settings import MINIATURE


@dataclass(frozen=True)
class Asked:
    """`study` is a name or a file, or None for every study of ours that has one of the `arms`."""

    out: Path
    profile: str | None = None
    study: str | None = None
    arms: Sequence[str] | None = None
    seeds: Sequence[int] | None = None
    changes: Mapping[str, Any] = field(default_factory=dict)
    grid: Mapping[str, Sequence[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Point:
    """One experiment of a build: its place on the grid, and each of its runs' task and job."""

    experiment: Experiment
    values: Mapping[str, Any]
    runs: Sequence[tuple[Task, Job]]


class Plan:
    """Jobs that come after those they wait for. Experiments share the jobs that they can."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self._jobs: dict[str, Job] = {}

    @property
    def jobs(self) -> list[Job]:
        """The stages that runs share come first, since others wait for them."""
        return sorted(self._jobs.values(), key=_on_runs)

    @classmethod
    def of(cls, asked: Asked) -> "Plan":
        plan = cls()
        for name, study in _chosen(asked).items():
            given = {k: v for k, v in asked.changes.items() if k in study.given}
            for values in _places(asked, study):
                changes = {k: v for k, v in asked.changes.items() if k in study.setting_names}
                experiment = Experiment(study, asked.profile, asked.out, **changes | values)
                place = {key: getattr(experiment.settings, key) for key in values}
                plan.add(name, experiment, _runs(experiment, asked, given), place)
        return plan

    def add(self, name: str, experiment: Experiment, chosen: Sequence[Run], values: Row) -> None:
        """`name` is what finds the study again, inside a notebook."""
        tasks = [experiment.task(RUN, run) for run in chosen]
        jobs = [self.job(name, experiment, task, values) for task in tasks]
        self.points.append(Point(experiment, values, list(zip(tasks, jobs, strict=True))))
        if experiment.has_last_stage:
            last = _job(name, experiment, experiment.study.afterwards_if, None, jobs, values)
            self._jobs[f"last {len(self.points)}"] = last

    def job(self, name: str, experiment: Experiment, task: Task, values: Row) -> Job:
        settings = task.settings
        key = task.plan + (f"{settings.model}@{settings.revision}" if not task.stages else "")
        if key not in self._jobs:
            # Even a model that is only fetched comes first, so that it is fetched once.
            first = [] if task.kind == MINIATURE else [task.other(MINIATURE)]
            after = [self.job(name, experiment, each, values) for each in (*first, *task.needs)]
            kind = "prepare" if task.kind == MINIATURE else task.kind
            self._jobs[key] = _job(name, experiment, kind, task, after, values)
        return self._jobs[key]


def _on_runs(job: Job) -> bool:
    return "arm" in job.parameters or any(map(_on_runs, job.after))


def _job(
    name: str,
    experiment: Experiment,
    kind: str,
    task: Task | None,
    after: Sequence[Job],
    values: Row,
) -> Job:
    study, run = experiment.study, task and task.run
    parameters: Row = {"profile": experiment.profile, "out": str(experiment.out)}
    # A shared stage follows the settings that the run which needs it overrides.
    own = {} if run or not task else task.settings.differences(experiment.settings)
    parameters["settings"] = {k: _plain(v) for k, v in (experiment.changes | own).items()}
    if run:
        parameters |= {"arm": run.arm.name, "seed": run.seed}
        parameters |= {each: getattr(run, each) for each in study.given if getattr(run, each)}
    notebook = f"{study.name}_{kind}.ipynb"
    if study.version or not (resources.NOTEBOOKS / notebook).exists():
        notebook = f"study_{RUN if run else 'stage'}.ipynb"
        parameters |= {"study": name} | ({} if run else {"stage": kind})
    title = f"{study.name}-{task.name if task and run else kind}"
    place = ", ".join(f"{key}={value}" for key, value in values.items())
    return Job(
        title,
        notebook,
        parameters,
        experiment,
        task if task and task.stages else None,
        after,
        place,
    )


def _plain(value: object) -> object:
    return (
        str(value)
        if isinstance(value, Path)
        else list(value)
        if isinstance(value, tuple)
        else value
    )


def _chosen(asked: Asked) -> dict[str, Study]:
    """The named study, or else those of ours that have the profile and one of the arms."""
    studies = {
        n: registry.find(n) for n in ([asked.study] if asked.study else registry.own_names())
    }
    arms = {name: [arm.name for arm in study.arms] for name, study in studies.items()}
    _refuse_unknown("arm", asked.arms or [], [arm for own in arms.values() for arm in own])
    studies = {n: s for n, s in studies.items() if not asked.arms or set(asked.arms) & set(arms[n])}
    studies = {n: s for n, s in studies.items() if asked.profile in s.profiles} or studies
    settings = [name for study in studies.values() for name in study.setting_names]
    given = [name for study in studies.values() for name in study.given]
    _refuse_unknown("setting", asked.changes, settings + given)
    _refuse_unknown("setting", asked.grid, settings)
    if len(studies) > 1 and (one := set(given) & set(asked.changes)):
        raise OfftargetError(f"{min(one)} belongs to one study: choose it with --study or --arms")
    # A grid is about the studies that have its settings.
    return {
        n: s for n, s in studies.items() if not asked.grid or set(asked.grid) & set(s.setting_names)
    }


def _refuse_unknown(kind: str, names: Collection[str], known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            raise unknown(kind, name, dict.fromkeys(known))


def _places(asked: Asked, study: Study) -> Iterator[Row]:
    grid = {key: values for key, values in asked.grid.items() if key in study.setting_names}
    settings, seen = study.profiles[study.usual_profile], []
    for values in itertools.product(*grid.values()):
        place = dict(zip(grid, values, strict=True))
        if (typed := settings.typed(place)) not in seen:  # 1 and 1.0 are one place.
            seen.append(typed)
            yield place


def _runs(experiment: Experiment, asked: Asked, given: Mapping[str, str]) -> list[Run]:
    """Arms and seeds: those asked for, or else a checkpoint's own, or else the usual ones."""
    study, label = experiment.study, given.get("label")
    known = runs.trained_as(study, {k: v for k, v in given.items() if k != "start"})
    usual = [known.arm] if known.arm else [arm.name for arm in study.arms if arm.usual]
    arms: list[Any] = [a for a in asked.arms or [] if any(a == arm.name for arm in study.arms)]
    if label and len(arms) > 1:
        raise OfftargetError("a label is one arm's: choose that arm with --arms, or leave arms out")
    seeds = asked.seeds or ([known.seed] if known.seed is not None else [1] if label else None)
    requests = [
        {"arm": arm, "seed": seed, **given}
        for seed in seeds or study.seeds(experiment.profile)
        for arm in arms or ([None] if label else usual)
    ]
    found = [experiment.resolve(**request) for request in study.plan(requests, experiment.settings)]
    distinct = list({str(run.name): run for run in found}.values())
    if given.get("checkpoint") and len({run.checkpoint for run in distinct}) < len(distinct):
        raise OfftargetError(
            "a checkpoint is one run's: choose that run with --arms and --seeds, "
            "or put {arm} and {seed} in its name"
        )
    return distinct
