"""`offtarget build`: plan the notebooks, run those that are not done, and render the book."""

import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from offtarget.errors import OfftargetError, unknown
from offtarget.machine import cores, gpus
from offtarget.pipeline.execute import Job, execute, raise_for_failures
from offtarget.pipeline.plans import STUDIES, Plan, Study
from offtarget.pipeline.render import check_target, render
from offtarget.pipeline.runners import Local, Runner
from offtarget.records.results import collect

# These name one model, which cannot serve both studies by accident.
_ONE_STUDY_ONLY = {"checkpoint", "start", "direction"}


def plan(
    profile: str,
    study: str | None,
    arms: Sequence[str] | None,
    seeds: Sequence[int] | None,
    changes: Mapping[str, str],
    out: Path,
) -> tuple[list[Job], Local]:
    """The jobs, each after those that it waits for, and how this machine would run them."""
    jobs: list[Job] = []
    fitting, cards = [], []
    for each in _chosen(profile, study, arms, changes):
        settings = {name: value for name, value in changes.items() if name in each.settings}
        paths = {name: value for name, value in changes.items() if name in each.paths}
        layout = each.layout(profile, out, settings)
        own_arms = [arm for arm in arms or [] if arm in each.run.ARMS]
        jobs += each.jobs(Plan(layout, own_arms, seeds, settings, paths))
        if layout.settings.device == "cuda":
            cards = gpus()
            fitting.append(len(cards))
        else:
            fitting.append(cores() // layout.settings.threads)
    check_target(out)
    return jobs, Local(max(1, min(fitting)), cards)


def build(jobs: Sequence[Job], out: Path, runner: Runner) -> Path:
    """Returns the book's front page. A failed run is raised last, after the others and the book."""
    for job in jobs:
        job.check()
    # What a run was given can be held against a model only once that is here.
    given = [job for job in jobs if job.after and job.needs]
    if given:
        first = [job for job in jobs if not job.after]
        execute(first, runner, "models")
        raise_for_failures(first)
        for job in given:
            job.check()
    # What others wait for goes first.
    execute(sorted(jobs, key=lambda job: "arm" in job.parameters), runner, "runs")
    if not any(job.state in ("done", "reused") for job in jobs if "arm" in job.parameters):
        raise_for_failures(jobs)
    for job in jobs:
        if job.state in ("failed", "skipped"):
            job.mark_missing()
    collect(out, [job.folder.path for job in jobs if job.folder])
    _report_checks(out / "results", {job.outputs.name for job in jobs})
    page = render(out / "results", out)
    raise_for_failures(jobs)
    return page


def _report_checks(results: Path, studies: Collection[str]) -> None:
    """The book shows the same checks beside each result."""
    if "laundering" in studies and (results / "laundering.csv").exists():
        from offtarget.analysis.laundering import checks
        from offtarget.analysis.sweeps import Sweep

        sweep = Sweep.read("laundering", "", results)
        print(f"{checks.headline(sweep)} in laundering.", checks.untested(sweep), file=sys.stderr)


def _chosen(
    profile: str, name: str | None, arms: Sequence[str] | None, changes: Collection[str]
) -> list[Study]:
    """The named study, or else those that have the profile and one of the arms."""
    studies = [STUDIES[name]] if name else list(STUDIES.values())
    _refuse_unknown("arm", arms or [], [arm for each in studies for arm in each.run.ARMS])
    studies = [each for each in studies if not arms or set(arms) & set(each.run.ARMS)]
    studies = [each for each in studies if profile in each.layout.profiles] or studies
    _refuse_unknown("setting", changes, [n for each in studies for n in each.settings + each.paths])
    if len(studies) > 1 and (given := _ONE_STUDY_ONLY & set(changes)):
        raise OfftargetError(f"{min(given)} belongs to one study: choose it with --study or --arms")
    return studies


def _refuse_unknown(kind: str, names: Collection[str], known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            raise unknown(kind, name, dict.fromkeys(known))
