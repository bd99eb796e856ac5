"""`offtarget build`: run a plan's notebooks, gather the tables, and render the book."""

import sys
from pathlib import Path

from offtarget.errors import OfftargetError
from offtarget.experiment import keys, runs
from offtarget.machine import cores, gpus
from offtarget.pipeline import grids
from offtarget.pipeline.execute import Job, execute, raise_for_failures
from offtarget.pipeline.planning import Plan, Point
from offtarget.pipeline.render import render
from offtarget.pipeline.runners import Local, Runner
from offtarget.pipeline.watching import watching
from offtarget.records import checks, references
from offtarget.records.folders import read_record
from offtarget.records.results import collect, write_csv


def this_machine(plan: Plan, slots: int | None = None) -> Local:
    """As many notebooks at a time as there are GPUs, or as its cores have room for."""
    every = [point.experiment.settings for point in plan.points]
    cards = gpus() if any(settings.device == "cuda" for settings in every) else []
    fitting = min(len(cards) if s.device == "cuda" else cores() // s.threads for s in every)
    return Local(slots or max(1, fitting), cards)


def check_device(plan: Plan) -> None:
    if any(point.experiment.settings.device == "cuda" for point in plan.points) and not gpus():
        raise OfftargetError(
            "device is cuda and this machine has no GPU: set device=cpu, or give --scheduler"
        )


def run_plan(
    plan: Plan, out: Path, runner: Runner, require_checks: bool = False, tensorboard: bool = False
) -> None:
    """Leave each job ended, and each run in its experiment's table or marked as missing."""
    jobs = plan.jobs
    _check(plan)
    warned: set[tuple[str, str]] = set()

    def before(job: Job) -> None:
        if job.task and job.task.run and job.task.run.trains:
            for name in job.experiment.failed_checks(job.task):
                fault = f"{job.title} builds on a stage that fails the check “{name}”"
                if require_checks:
                    raise OfftargetError(f"{fault}: change its settings, or drop --require-checks")
                if (said := (job.parameters["arm"] + job.place, name)) not in warned:
                    warned.add(said)
                    print(f"warning: {fault}, so this arm will test nothing", file=sys.stderr)

    with watching(out, tensorboard) as watchers:
        # What a run was given can be held against a model only once that is here.
        if any(runs.needs(job.task.run) for job in jobs if job.task and job.task.run):
            execute(first := [job for job in jobs if not job.after], runner, watchers)
            raise_for_failures(first)
            _check(plan)
        execute(jobs, runner, watchers, before)
    for point in plan.points:
        if finished := [task for task, job in point.runs if job.state in ("done", "reused")]:
            point.experiment.join(finished)
        for task, job in point.runs:
            if job.state in ("failed", "skipped") and task.run:
                point.experiment.mark_missing(task.run)


def _check(plan: Plan) -> None:
    for point in plan.points:
        for task, _ in point.runs:
            point.experiment.check(task.run)
        point.experiment.check()
        # The notebooks inherit these, so a branch that moves cannot part one build's runs.
        for need in keys.sources(point.experiment.settings).values():
            references.resolved(need.reference, need.revision)


def build(
    plan: Plan,
    out: Path,
    runner: Runner,
    require_checks: bool = False,
    tensorboard: bool = False,
    book: bool = True,
) -> Path:
    """Returns the book's front page, or without `book` the folder of tables.

    A failed run is raised last, after the others and the book.
    """
    run_plan(plan, out, runner, require_checks, tensorboard)
    made = [p for p in plan.points if any(j.state in ("done", "reused") for _, j in p.runs)]
    if not made:
        raise_for_failures(plan.jobs)
    # Of a grid, the first place's table is the one on top.
    leading = list({point.experiment.study.name: point for point in reversed(made)}.values())
    folders = [job.folder.path for job in plan.jobs if job.folder]
    collect(out, folders, [point.experiment.id for point in leading])
    grids.write(made, out / "results")
    failed = [name for point in reversed(leading) for name in _report(point, out / "results")]
    page = render(out / "results", out) if book else out / "results"
    raise_for_failures(plan.jobs)
    if require_checks and failed:
        raise OfftargetError(f"the results fail the check “{failed[0]}”: see {page}")
    return page


def _report(point: Point, results: Path) -> list[str]:
    """Say what was left out and how the checks came out. Returns those that failed."""
    study = point.experiment.study
    record = read_record(results / f"{study.name}.json")
    if count := max(run.get("long_prompts", 0) for run in record["runs"]):
        print(
            f"{count} training prompts were over max_prompt_tokens, and left out", file=sys.stderr
        )
    rows = study.checks(results, study.name)
    failed = list(dict.fromkeys(row["check"] for row in rows if row["state"] == checks.FAILS))
    if rows:
        write_csv(results / f"{study.name}_checks.csv", rows)
        verdict = f" It could not be tested: the runs fail “{'”, “'.join(failed)}”." * bool(failed)
        print(f"Checks of {study.name}: {checks.tally(rows)}.{verdict}", file=sys.stderr)
    return failed
