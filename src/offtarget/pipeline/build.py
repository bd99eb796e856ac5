"""`offtarget build`: run a plan's notebooks, gather the tables, and render the book."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from offtarget.errors import OfftargetError
from offtarget.experiment import keys, registry, runs
from offtarget.pipeline import grids
from offtarget.pipeline.execute import Job, execute, raise_for_failures
from offtarget.pipeline.planning import Plan, Point
from offtarget.pipeline.render import render
from offtarget.pipeline.runners import Runner
from offtarget.pipeline.watching import watching
from offtarget.records import checks, references
from offtarget.records.folders import read_record
from offtarget.records.hub import HubError
from offtarget.records.results import collect, write_checks
from offtarget.settings import MINIATURE


def build(
    plan: Plan,
    out: Path,
    runner: Runner,
    require_checks: bool = False,
    tensorboard: bool = False,
    book: bool = True,
) -> list[str]:
    """Returns the lines to print: the outcomes beside the book's, if it has such runs, and last
    the path of the front page, or without `book` of the tables.

    A failed run is raised last, after the others and the book.
    """
    for line in _what_is_asked(plan):
        print(line, file=sys.stderr)
    run_plan(plan, out, runner, require_checks, tensorboard)
    made = [point for point in plan.points if any(job.succeeded for _, job in point.runs)]
    if not made:
        raise_for_failures(plan.jobs)
    # Of a grid, the first point's table is the one on top.
    on_top: dict[str, Point] = {}
    for point in made:
        on_top.setdefault(point.experiment.study.name, point)

    results = out / "results"
    folders = [job.folder.path for job in plan.jobs if job.folder]
    collect(out, folders, [point.experiment.id for point in on_top.values()])
    grids.write(made, results)
    failed = {name: _report(point, results) for name, point in on_top.items()}
    lines = [line for name in on_top for line in _beside_the_book(name, results, failed[name])]
    path = render(results, out) if book else results
    raise_for_failures(plan.jobs)
    every_failure = [check for names in failed.values() for check in names]
    if require_checks and every_failure:
        raise OfftargetError(f"the results fail the check “{every_failure[0]}”: see {path}")
    return [*lines, str(path)]


def check_inputs(plan: Plan) -> None:
    """Fail before any work on bad input, as far as it can be judged by now."""
    for point in plan.points:
        for task, _ in point.runs:
            point.experiment.check(task.run)
        point.experiment.check()
        # The notebooks inherit these commits, so a branch that moves cannot part one build's runs.
        for need in keys.sources(point.experiment.settings).values():
            references.resolved(need.reference, need.revision)


@contextlib.contextmanager
def offering_mini(plan: Plan) -> Iterator[None]:
    """If the Hub fails a study that has a miniature, add that the miniature needs no Hub."""
    try:
        yield
    except HubError as error:
        experiment = plan.points[0].experiment
        if "mini" not in experiment.study.profiles or experiment.settings.model == MINIATURE:
            raise
        raise OfftargetError(f"{str(error).rstrip('.')}. --profile mini needs no Hub") from error


def run_plan(
    plan: Plan, out: Path, runner: Runner, require_checks: bool = False, tensorboard: bool = False
) -> None:
    """Leave each job ended, and each run in its experiment's table or marked as missing."""
    jobs = plan.jobs
    check_inputs(plan)
    # Here, and not in a notebook, so that the download shows its progress and happens once.
    for point in plan.points:
        if point.experiment.settings.model != MINIATURE:
            point.experiment.prepare()
    with watching(out, tensorboard) as watchers:
        # What a run was given can be held against a miniature only once that is made.
        if any(runs.needs(job.task.run) for job in jobs if job.task and job.task.run):
            first = [job for job in jobs if not job.after]
            execute(first, runner, watchers)
            raise_for_failures(first)
            check_inputs(plan)
        execute(jobs, runner, watchers, _guard(require_checks))
    for point in plan.points:
        finished = [task for task, job in point.runs if job.succeeded]
        if finished:
            point.experiment.join(finished)
        for task, job in point.runs:
            if task.run and not job.succeeded:
                point.experiment.mark_missing(task.run)


def _guard(require_checks: bool) -> Callable[[Job], None]:
    """What to do before a run trains on a stage that failed a check: stop, or warn once an arm."""
    warned: set[tuple[str, str, str]] = set()

    def before(job: Job) -> None:
        if not (job.task and job.task.run and job.task.run.trains):
            return
        for check in job.experiment.failed_checks(job.task):
            fault = f"{job.title} builds on a stage that fails the check “{check}”"
            if require_checks:
                raise OfftargetError(f"{fault}: change its settings, or drop --require-checks")
            warning = (job.task.run.arm.name, job.place, check)
            if warning not in warned:
                warned.add(warning)
                print(f"warning: {fault}, so this arm will test nothing", file=sys.stderr)

    return before


def _what_is_asked(plan: Plan) -> list[str]:
    """A line for each experiment that measures a model or an adapter of the user's."""
    lines = [
        runs.what_is_asked(point.experiment)
        for point in plan.points
        if "model" in point.experiment.changes
        or any(task.run and task.run.adapter for task, _ in point.runs)
    ]
    return list(dict.fromkeys(lines))


def _report(point: Point, results: Path) -> list[str]:
    """Say what was left out and how the checks came out. Returns those that failed."""
    study = point.experiment.study
    record = read_record(results / f"{study.name}.json")
    too_long = max(run.get("long_prompts", 0) for run in record["runs"])
    if too_long:
        note = f"{too_long} training prompts were over max_prompt_tokens, and left out"
        print(note, file=sys.stderr)
    rows = study.checks(results, study.name)
    failed = checks.failed(rows)
    if rows:
        write_checks(results, study.name, rows)
        verdict = f" {_untested(failed)}" if failed else ""
        print(f"Checks of {study.name}: {checks.tally(rows)}.{verdict}", file=sys.stderr)
    return failed


def _untested(failed: Sequence[str]) -> str:
    return f"It could not be tested: the runs fail “{'”, “'.join(failed)}”."


def _beside_the_book(study: str, results: Path, failed: Sequence[str]) -> list[str]:
    """A table of a study's outcome in the reader's runs and in the book's, at the same step.

    There is none if the book has no runs of that profile and model.
    """
    from offtarget.analysis import beside, sweeps

    if study not in registry.own_names():
        return []
    sweep = sweeps.yours(results, study)[0]
    if not len(sweep.cells) or beside.reference_for(sweep) is None:
        return []
    table = beside.summary(sweep).rename(columns={"ours": "the book's"})
    lines = [
        f"{study}: {sweep.of_study('outcomes:OUTCOME')}",
        *table.to_string(index=False).split("\n"),
    ]
    changed = ", ".join(f"{name}={value}" for name, value in sweep.record["changes"].items())
    if changed:
        lines.append(f"Your runs change the profile: {changed}.")
    if failed:
        lines.append(_untested(failed))
    return [*lines, ""]
