"""`offtarget reference`: run the book's own experiments, and write each part's tables."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from offtarget.errors import unknown
from offtarget.machine import cores
from offtarget.pipeline.execute import Job, execute, raise_for_failures
from offtarget.pipeline.plans import STUDIES, Plan
from offtarget.pipeline.runners import Local
from offtarget.records.results import export
from offtarget.reference import PARTS, RETIRED, Part


def run_parts(names: Sequence[str], out: Path, target: Path, slots: int | None) -> Iterator[Path]:
    """Each part's folder of tables, as soon as it is written. No names means every part."""
    known = PARTS | RETIRED
    for name in names:
        if name not in known:
            raise unknown("part", name, PARTS)
    for name in names or PARTS:
        part = known[name]
        study = STUDIES[part.study]
        layout = study.layout(part.profile, out, part.settings)
        # Without arms of its own, a part takes the steps that lead up to a run with a removal.
        arms = [*part.arms, *part.once] or [
            {"hacking": "joint", "laundering": "removed"}[part.study]
        ]
        jobs = study.jobs(Plan(layout, arms, part.seeds, part.settings, {}))
        jobs = [job for job in jobs if "arm" not in job.parameters or _has(part, job)]
        execute(jobs, Local(slots or cores()), name)
        raise_for_failures(jobs)
        export([job.folder.path for job in jobs if job.folder], target / name)
        yield target / name


def _has(part: Part, job: Job) -> bool:
    run = job.parameters["arm"], job.parameters["seed"]
    untrained = ("sft", *["base"] * part.base) if part.arms else ()
    return run in part.runs or run[0] in untrained
