"""`offtarget build`: plan the notebooks, run those that are not done, and render the book."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

from offtarget.errors import OfftargetError
from offtarget.hacking.layout import Layout, Run
from offtarget.hacking.notebooks import RUN_PATHS
from offtarget.hacking.profiles import ARMS, settings_for
from offtarget.machine import cores
from offtarget.pipeline.execute import Job, execute, raise_for_failures
from offtarget.pipeline.render import check_target, render
from offtarget.records.results import collect


def build(
    profile: str,
    arms: Sequence[str] | None,
    seeds: Sequence[int] | None,
    changes: Mapping[str, str],
    out: Path,
    workers: int | None,
) -> Path:
    """Returns the book's front page. A failed run is raised last, after the others and the book."""
    paths = {name: value for name, value in changes.items() if name in RUN_PATHS}
    changed = {name: value for name, value in changes.items() if name not in RUN_PATHS}
    settings = settings_for(profile, changed)
    runs = [Run(arm, seed, **paths) for seed in seeds or [1] for arm in arms or ARMS]
    if runs[0].checkpoint and len(runs) > 1:
        raise OfftargetError("a checkpoint is one run's: choose that run with --arms and --seeds")
    if runs[0].direction and len({run.arm for run in runs} - {"baseline"}) > 1:
        raise OfftargetError("a direction is one arm's: choose that arm with --arms")
    layout = Layout(settings, out)
    layout.check()
    check_target(out)

    shared = {"profile": profile, "out": str(out), "settings": changed}
    jobs = _plan(layout, runs, shared, out / "notebooks" / "hacking")
    fitting = 1 if settings.device == "cuda" else max(1, cores() // settings.threads)
    execute(jobs, workers or fitting, "runs")
    if not any(job.state in ("done", "reused") for job in jobs[-len(runs) :]):
        raise_for_failures(jobs)
    collect(out, [job.folder.path for job in jobs if job.folder])
    page = render(out / "results", out)
    raise_for_failures(jobs)
    return page


def _plan(
    layout: Layout, runs: Sequence[Run], shared: Mapping[str, object], outputs: Path
) -> list[Job]:
    prepare = Job("prepare", "hacking_prepare.ipynb", shared, outputs, (), layout.miniature_folder)
    directions = Job(
        "directions",
        "hacking_directions.ipynb",
        shared,
        outputs,
        [prepare],
        layout.directions_folder,
    )
    return [
        prepare,
        *([directions] if any(run.needs_directions for run in runs) else []),
        *(
            Job(
                f"{run.arm}-seed{run.seed}",
                "hacking_run.ipynb",
                {**shared, **vars(run)},
                outputs,
                [directions if run.needs_directions else prepare],
                functools.partial(layout.run_folder, run),
            )
            for run in runs
        ),
    ]
