"""`offtarget reference`: run the book's own experiments, and store each run as it ends."""

import json
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from offtarget.errors import OfftargetError, unknown
from offtarget.experiment import Experiment, registry
from offtarget.pipeline.build import run_plan
from offtarget.pipeline.capacity import this_machine
from offtarget.pipeline.execute import Job, raise_for_failures
from offtarget.pipeline.planning import Plan
from offtarget.records import files, results
from offtarget.records.part_tables import PartTables
from offtarget.records.parts import PARTS, Part, stored


@dataclass(frozen=True)
class Chosen:
    """Which of the `parts`' runs to make. An empty list chooses all.

    With `add`, only those that the tables lack, which by default are the book's own tables.
    """

    parts: Sequence[str] = ()
    arms: Collection[str] = ()
    seeds: Collection[int] = ()
    add: bool = False

    @property
    def is_whole(self) -> bool:
        """Whether each part is made anew, and nothing of its earlier tables is kept."""
        return not (self.add or self.arms or self.seeds)

    def runs_of(self, part: Part) -> list[tuple[str, int]]:
        return [
            (arm, seed)
            for arm, seed in part.runs
            if (not self.arms or arm in self.arms) and (not self.seeds or seed in self.seeds)
        ]


@dataclass
class _Collector:
    """A watcher that stores the folder of each of a part's `jobs` once that has succeeded."""

    experiment: Experiment
    tables: PartTables
    clear_first: bool
    jobs: list[Job] = field(default_factory=list)

    def __call__(self, jobs: Sequence[Job]) -> None:
        for job in [job for job in self.jobs if job.succeeded]:
            self.jobs.remove(job)
            with FileLock(self.experiment.out / ".lock"):
                self._store(job)

    def _store(self, job: Job) -> None:
        assert job.folder and job.task
        if job.task.run is None:
            for name, content in results.tables_of([job.folder.path]).items():
                files.write_bytes(self.tables.folder / name, content)
            return
        if self.clear_first:
            self.tables.clear()
            self.clear_first = False
        self.tables.store(job.folder.path, self.experiment.description())


def run_parts(
    chosen: Chosen, out: Path, target: Path | None, slots: int | None, dry_run: bool = False
) -> list[str]:
    """Make the chosen runs, in the order of the parts. Returns the parts' folders of tables, or
    with `dry_run` a line for each run that would be made."""
    plan, collectors, lines = Plan(), [], []
    for name in _names(chosen):
        part = PARTS[name]
        is_the_books = chosen.add and target is None
        folder = stored(name) if is_the_books else (target or out / "reference") / name
        collector = _add_part(plan, name, PartTables(folder, part.study), chosen, out)
        collectors.append(collector)
        lines += [f"{name}: {job.name}" for job in collector.jobs] if dry_run else [str(folder)]
    if not plan.jobs:
        print("the tables hold all of these runs", file=sys.stderr)
    elif not dry_run:
        run_plan(plan, out, this_machine(plan, slots), watchers=collectors)
        raise_for_failures(plan.jobs)
    return lines


def _names(chosen: Chosen) -> list[str]:
    """The chosen parts. Fails on a part, an arm or a seed that `parts.yaml` does not list."""
    for name in chosen.parts:
        if name not in PARTS:
            raise unknown("part", name, PARTS)
    names = list(chosen.parts or PARTS)
    if not (chosen.arms or chosen.seeds):
        return names
    runs = [run for name in names for run in chosen.runs_of(PARTS[name])]
    lacking = [f"the arm {arm}" for arm in chosen.arms if arm not in dict(runs)]
    lacking += [f"seed {seed}" for seed in chosen.seeds if all(seed != run[1] for run in runs)]
    if lacking:
        raise OfftargetError(f"no chosen run has {lacking[0]}: list it in parts.yaml first")
    return [name for name in names if chosen.runs_of(PARTS[name])]


def _add_part(plan: Plan, name: str, tables: PartTables, chosen: Chosen, out: Path) -> _Collector:
    part = PARTS[name]
    experiment = Experiment(registry.find(part.study), part.profile, out, **part.settings)
    collector = _Collector(experiment, tables, clear_first=chosen.is_whole)
    wanted = [run for run in chosen.runs_of(part) if not (chosen.add and run in tables.runs)]
    needs_stage = part.stage and not (chosen.add and any(tables.folder.glob("*.csv")))
    if not (wanted or needs_stage):
        return collector
    if not chosen.is_whole:
        _check_same_settings(name, tables, experiment)
    plan.add(part.study, experiment, [experiment.resolve(*run) for run in wanted], {})
    collector.jobs += [job for _, job in plan.points[-1].runs]
    if needs_stage:
        collector.jobs.append(plan.job(part.study, experiment, experiment.task(part.stage), {}))
    for job in collector.jobs:
        job.place = job.place or name
    return collector


def _check_same_settings(name: str, tables: PartTables, experiment: Experiment) -> None:
    """Refuse to put runs in a table whose other runs had other settings."""
    earlier, settings = tables.record.get("settings", {}), experiment.settings
    for setting, value in settings.identity().items():
        now = json.loads(json.dumps(value))  # As a record would hold it.
        if now != earlier.get(setting, now):
            raise OfftargetError(
                f"the tables of {name} have {setting}={earlier[setting]}, and not {now}: "
                "make the whole part again, or give these runs a part of their own"
            )
