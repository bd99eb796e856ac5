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
from offtarget.pipeline.study_copy import StudyCopy
from offtarget.records import prompts
from offtarget.records.files import Row
from offtarget.settings import MINIATURE


@dataclass(frozen=True)
class Asked:
    """`study` is a name or a file, or None for every study of ours that has one of the `arms`.

    `changes` holds settings, and also what runs are given, such as a checkpoint.
    """

    out: Path
    profile: str | None = None
    study: str | None = None
    arms: Sequence[str] | None = None
    seeds: Sequence[int] | None = None
    changes: Mapping[str, Any] = field(default_factory=dict)
    grid: Mapping[str, Sequence[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Point:
    """One experiment of a build: its `values` on the grid, and each of its runs' task and job."""

    experiment: Experiment
    values: Mapping[str, Any]
    runs: Sequence[tuple[Task, Job]]


class Plan:
    """A build's experiments and their jobs. A job that several experiments need is there once."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self.study_copy: StudyCopy | None = None
        self._jobs: dict[str, Job] = {}

    @property
    def jobs(self) -> list[Job]:
        """The stages that runs share come first, since others wait for them."""
        return sorted(self._jobs.values(), key=_is_or_follows_a_run)

    @classmethod
    def of(cls, asked: Asked) -> "Plan":
        plan = cls()
        with prompts.recording() as reading:
            studies = _studies(asked)
        for name, study in studies.items():
            changes = {k: v for k, v in asked.changes.items() if k in study.setting_names}
            profile = _profile(study, asked) if asked.profile is None else asked.profile
            for varied in _grid_values(study, asked):
                experiment = Experiment(study, profile, asked.out, **changes | varied)
                typed = {setting: getattr(experiment.settings, setting) for setting in varied}
                plan.add(name, experiment, _runs(experiment, asked), typed)
        if asked.study and asked.study.endswith(".py"):
            experiments = [point.experiment for point in plan.points]
            plan.study_copy = StudyCopy.of(Path(asked.study), reading, experiments)
        return plan

    def add(self, name: str, experiment: Experiment, chosen: Sequence[Run], values: Row) -> None:
        """Add an experiment's runs. `name` is what finds the study again, inside a notebook."""
        tasks = [experiment.task(RUN, run) for run in chosen]
        jobs = [self.job(name, experiment, task, values) for task in tasks]
        self.points.append(Point(experiment, values, list(zip(tasks, jobs, strict=True))))
        if experiment.has_last_stage:
            last = _new_job(name, experiment, experiment.study.afterwards_if, None, jobs, values)
            self._jobs[f"last {len(self.points)}"] = last

    def job(self, name: str, experiment: Experiment, task: Task, values: Row) -> Job:
        """The job for a task. It is added, after those that it needs, unless it is already here."""
        key = task.plan
        if not task.stages:  # The job only checks the inputs and fetches the model.
            key += f"{task.settings.model}@{task.settings.revision}"
        if key not in self._jobs:
            is_model = task.kind == MINIATURE
            earlier = task.needs if is_model else [task.other(MINIATURE), *task.needs]
            after = [self.job(name, experiment, each, values) for each in earlier]
            kind = "prepare" if is_model else task.kind
            self._jobs[key] = _new_job(name, experiment, kind, task, after, values)
        return self._jobs[key]


def _is_or_follows_a_run(job: Job) -> bool:
    return "arm" in job.parameters or any(map(_is_or_follows_a_run, job.after))


def _new_job(
    name: str,
    experiment: Experiment,
    kind: str,
    task: Task | None,
    after: Sequence[Job],
    values: Row,
) -> Job:
    study, run = experiment.study, task.run if task else None
    notebook, parameters = f"{study.name}_{kind}.ipynb", _parameters(experiment, task)
    if name not in registry.built_in_names() or not (resources.NOTEBOOKS / notebook).exists():
        notebook = "study_run.ipynb" if run else "study_stage.ipynb"
        parameters |= {"study": name} if run else {"study": name, "stage": kind}
    return Job(
        name=f"{study.name}-{task.name if task and run else kind}",
        notebook=notebook,
        parameters=parameters,
        experiment=experiment,
        task=task if task and task.stages else None,
        after=after,
        place=", ".join(f"{setting}={value}" for setting, value in values.items()),
    )


def _parameters(experiment: Experiment, task: Task | None) -> Row:
    """What a notebook needs to make the same experiment, and the same run if the task has one."""
    # As the settings hold them, since what the user typed may have a secret in an address.
    changes = {name: getattr(experiment.settings, name) for name in experiment.changes}
    if task and not task.run:
        # A shared stage follows the settings that the run which needs it overrides.
        changes |= task.settings.differences(experiment.settings)
    parameters: Row = {
        "profile": experiment.profile,
        "out": str(experiment.out),
        "settings": {k: list(v) if isinstance(v, tuple) else v for k, v in changes.items()},
    }
    if task and task.run:
        given = {name: getattr(task.run, name) for name in experiment.study.given}
        parameters |= {"arm": task.run.arm.name, "seed": task.run.seed}
        parameters |= {name: value for name, value in given.items() if value}
    return parameters


def _studies(asked: Asked) -> dict[str, Study]:
    """The named study, or else those of ours that have the profile and one of the arms."""
    names = [asked.study] if asked.study else registry.built_in_names()
    studies = {name: registry.find(name) for name in names}
    if asked.arms:
        _refuse_unknown("arm", asked.arms, [a.name for s in studies.values() for a in s.arms])
        studies = {name: s for name, s in studies.items() if _asked_arms(s, asked)}
    studies = {name: s for name, s in studies.items() if asked.profile in s.profiles} or studies

    settings = [name for study in studies.values() for name in study.setting_names]
    givable = [name for study in studies.values() for name in study.given]
    _refuse_unknown("setting", asked.changes, settings + givable)
    _refuse_unknown("setting", asked.grid, settings)
    given = set(givable) & set(asked.changes)
    if given and len(studies) > 1:
        raise OfftargetError(f"{min(given)} belongs to one study: choose it with --study or --arms")
    if asked.grid:
        studies = {name: s for name, s in studies.items() if set(asked.grid) & set(s.setting_names)}
    return studies


def _refuse_unknown(kind: str, names: Collection[str], known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            raise unknown(kind, name, dict.fromkeys(known))


def _asked_arms(study: Study, asked: Asked) -> list[str]:
    return [name for name in asked.arms or () if any(arm.name == name for arm in study.arms)]


def _given(study: Study, asked: Asked) -> Row:
    return {name: value for name, value in asked.changes.items() if name in study.given}


def _profile(study: Study, asked: Asked) -> str:
    """The profile of a build that names none, which all of its runs must agree on."""
    given, models = _given(study, asked), asked.grid.get("model", ())
    every = [{**asked.changes, "model": model} for model in models] or [{**asked.changes}]
    profiles = {
        runs.fitting_profile(study, changes, request["arm"], request["seed"], given)
        for request in _requests(study, study.usual_profile, asked)
        for changes in every
    }
    if len(profiles) > 1:
        raise OfftargetError(
            f"these runs are for the profiles {' and '.join(sorted(profiles))}: "
            "choose one with --profile"
        )
    return profiles.pop()


def _grid_values(study: Study, asked: Asked) -> Iterator[Row]:
    """Each combination of the grid's values for the study's settings. Without a grid, one."""
    grid = {name: values for name, values in asked.grid.items() if name in study.setting_names}
    settings, seen = study.profiles[study.usual_profile], []
    for combination in itertools.product(*grid.values()):
        values = dict(zip(grid, combination, strict=True))
        typed = settings.typed(values)  # So that 1 and 1.0 are the same.
        if typed not in seen:
            seen.append(typed)
            yield values


def _requests(study: Study, profile: str, asked: Asked) -> list[Row]:
    """Arms and seeds: those asked for, or else a checkpoint's own, or else the usual ones."""
    given = _given(study, asked)
    label = given.get("label")
    trained_as = runs.trained_as(study, {k: v for k, v in given.items() if k != "start"})

    arms: Sequence[str | None]
    if asked.arms:
        arms = _asked_arms(study, asked)
    elif label:
        arms = [None]  # What else the run is given decides.
    elif trained_as.arm:
        arms = [trained_as.arm]
    else:
        spared = study.spared_arms.get(profile, ())
        arms = [arm.name for arm in study.arms if arm.usual and arm.name not in spared]
    if label and len(arms) > 1:
        raise OfftargetError("a label is one arm's: choose that arm with --arms, or leave arms out")

    if asked.seeds:
        seeds = asked.seeds
    elif trained_as.seed is not None:
        seeds = [trained_as.seed]
    else:
        seeds = [1] if label else study.seeds(profile)
    return [{"arm": arm, "seed": seed, **given} for seed in seeds for arm in arms]


def _runs(experiment: Experiment, asked: Asked) -> list[Run]:
    """The requested runs and those that the study adds to them, each once."""
    study = experiment.study
    wanted = _requests(study, experiment.profile, asked)
    # Whoever names the arms gets all that the study adds to them.
    spared = () if asked.arms else study.spared_arms.get(experiment.profile, ())
    spared = set(spared) - {request["arm"] for request in wanted}
    requests = [r for r in study.plan(wanted, experiment.settings) if r["arm"] not in spared]
    found = [experiment.resolve(**request) for request in requests]
    distinct = list({str(run.name): run for run in found}.values())
    if asked.changes.get("checkpoint") and len({r.checkpoint for r in distinct}) < len(distinct):
        raise OfftargetError(
            "a checkpoint is one run's: choose that run with --arms and --seeds, "
            "or put {arm} and {seed} in its name"
        )
    return distinct
