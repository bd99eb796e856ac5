"""`offtarget reference`: run the book's own experiments, and write each part's tables."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from offtarget import resources
from offtarget.errors import unknown
from offtarget.experiment import Experiment, registry
from offtarget.pipeline.build import run_plan
from offtarget.pipeline.capacity import this_machine
from offtarget.pipeline.execute import raise_for_failures
from offtarget.pipeline.planning import Plan
from offtarget.records.parts import PARTS
from offtarget.records.results import export


def run_parts(names: Sequence[str], out: Path, target: Path, slots: int | None) -> Iterator[Path]:
    """Each part's folder of tables, as soon as it is written. No names means every part."""
    for name in names:
        if name not in PARTS:
            raise unknown("part", name, PARTS)
    for name in names or PARTS:
        part, plan = PARTS[name], Plan()
        experiment = Experiment(registry.find(part.study), part.profile, out, **part.settings)
        given = {"direction": str(resources.STARTS / part.direction)} if part.direction else {}
        chosen = [experiment.resolve(arm, seed, **given) for arm, seed in part.runs]
        plan.add(part.study, experiment, chosen, {})
        if part.stage:
            plan.job(part.study, experiment, experiment.task(part.stage), {})
        run_plan(plan, out, this_machine(plan, slots))
        raise_for_failures(plan.jobs)
        folders = [job.folder.path for job in plan.jobs if job.folder]
        export(folders, target / name, experiment.description())
        yield target / name
