"""`offtarget build`: run a plan's notebooks, gather the tables, and render the book."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from offtarget.errors import OfftargetError
from offtarget.experiment import keys, runs
from offtarget.pipeline import grids, reporting
from offtarget.pipeline.execute import Job, Watcher, execute, raise_for_failures
from offtarget.pipeline.planning import Plan, Point
from offtarget.pipeline.render import render
from offtarget.pipeline.runners import Runner
from offtarget.pipeline.watching import watching
from offtarget.records import references
from offtarget.records.hub import HubError
from offtarget.records.results import collect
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
    for line in reporting.what_is_asked(plan):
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
    if plan.study_copy:
        scripts = [plan.study_copy.write(out, point.experiment) for point in made]
        print(reporting.copied(scripts[0], plan.study_copy.left_out), file=sys.stderr)
    lines, every_failure = [], []
    for point in on_top.values():
        failed = reporting.report_checks(point.experiment.study, results)
        lines += reporting.outcomes(point.experiment.study, results, failed)
        lines += reporting.report_tests(point.experiment.study, results)
        every_failure += failed
    path = render(results, out) if book else results
    raise_for_failures(plan.jobs)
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
    plan: Plan,
    out: Path,
    runner: Runner,
    require_checks: bool = False,
    tensorboard: bool = False,
    watchers: Sequence[Watcher] = (),
) -> None:
    """Leave each job ended, and each run in its experiment's table or marked as missing."""
    jobs = plan.jobs
    check_inputs(plan)
    # Here, and not in a notebook, so that the download shows its progress and happens once.
    for point in plan.points:
        if point.experiment.settings.model != MINIATURE:
            point.experiment.prepare()
    with watching(out, tensorboard) as showing:
        watchers = [*showing, *watchers]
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
