"""The commands that run notebooks, and the one that shows how far they are."""

import contextlib
import json
import shutil
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument

from offtarget.cli.options import OUT, Jobs, Json, Out, assignments, folder, names, option, place
from offtarget.errors import OfftargetError
from offtarget.settings import whole_numbers

_FLAGS = {"seed": "--seeds", "arm": "--arms", "profile": "--profile", "out": "--out"}
Entries = list[str] | None


def build(
    profile: Annotated[
        str | None, option("smol (default), paper, mini, smoke or small", "P")
    ] = None,
    study: Annotated[str | None, option("a name, or your FILE.py (default: ours)", "NAME")] = None,
    arms: Annotated[
        str | None, option("such as baseline,joint (default: the usual)", "A,B")
    ] = None,
    seeds: Annotated[str | None, option("such as 1,2,7-9 (default: the study's)", "LIST")] = None,
    settings: Annotated[Entries, option("change one setting", "KEY=VALUE", "--set")] = None,
    grid: Annotated[Entries, option("try each value of one setting", "KEY=V1,V2")] = None,
    out: Out = OUT,
    jobs: Jobs = None,
    scheduler: Annotated[str, option("run on this Dask cluster", "ADDRESS")] = "",
    dry_run: Annotated[bool, option("only list the work and its cost", None, "--dry-run")] = False,
    require_checks: Annotated[
        bool, option("stop if a check fails", None, "--require-checks")
    ] = False,
    tensorboard: Annotated[
        bool, option("also log to OUT/tensorboard", None, "--tensorboard")
    ] = False,
    no_book: Annotated[bool, option("stop after the tables", None, "--no-book")] = False,
) -> None:
    """Train what is missing, evaluate it and render the book."""
    from offtarget.pipeline import build as building
    from offtarget.pipeline import capacity
    from offtarget.pipeline.cluster import Cluster
    from offtarget.pipeline.dry_run import describe
    from offtarget.pipeline.planning import Asked, Plan
    from offtarget.pipeline.render import check_target
    from offtarget.pipeline.runners import Runner

    chosen_arms = None if arms is None else names(arms) or [""]
    asked = Asked(
        out, profile, study, chosen_arms, _seeds(seeds), *_changes_and_grid(settings, grid)
    )
    plan, reason = (Plan.of(asked), "") if scheduler else capacity.plan_here(asked)
    if not no_book:
        check_target(out)
    with building.offering_mini(plan), contextlib.ExitStack() as stack:
        if dry_run:
            print("\n".join(describe(plan, capacity.this_machine(plan, jobs).slots)))
        if not scheduler:
            capacity.check_device(plan)
        if dry_run:
            return
        building.check_inputs(plan)
        runner: Runner
        if scheduler:
            runner = cluster = Cluster(scheduler, jobs or len(plan.jobs))
            stack.enter_context(cluster.client)
            print(f"Building on the cluster at {cluster.address}.", file=sys.stderr)
        else:
            runner = local = capacity.this_machine(plan, jobs)
            print(capacity.announcement(plan, local, reason), file=sys.stderr)
        lines = building.build(plan, out, runner, require_checks, tensorboard, book=not no_book)
    print("\n".join(lines))


def _seeds(text: str | None) -> list[int] | None:
    seeds = None if text is None else whole_numbers("--seeds", text)
    if seeds == []:
        raise OfftargetError("--seeds is empty: give seeds such as 1,2,7-9")
    return seeds


def _changes_and_grid(
    settings: Entries, grid: Entries
) -> tuple[dict[str, str], dict[str, list[str]]]:
    changes = assignments("--set", settings, ": to compare values, use --grid KEY=V1,V2")
    varied = {name: names(values) for name, values in assignments("--grid", grid).items()}
    for name in (*changes, *varied):
        flag = _FLAGS.get(name.removesuffix("s"))
        if flag:
            raise OfftargetError(f"{name} is not a setting: give it with {flag}")
        if name in varied and (name in changes or not varied[name]):
            raise OfftargetError(f"give {name} one value with --set, or its values with --grid")
    return changes, varied


def status(out: Out = OUT, as_json: Json = False) -> None:
    """List each stage and run in an output folder, and how far it is."""
    from offtarget.experiment.status import rows

    if not out.is_dir():
        raise OfftargetError(f"there is no output folder at {out}: give it with --out")
    found = rows(out)
    if as_json:
        print(json.dumps(found))
    elif found:
        import pandas as pd

        left = [None if r["seconds_left"] is None else round(r["seconds_left"]) for r in found]
        table = pd.DataFrame(found, dtype=object).assign(seconds_left=pd.Series(left, dtype=object))
        print(table.map(lambda value: "-" if value is None else value).to_string(index=False))
    else:
        print(f"{out} holds no runs")


def render(
    results: Annotated[Path | None, place("results to show beside the reference ones")] = None,
    out: Out = OUT,
) -> None:
    """Render the book from results, without training."""
    from offtarget.pipeline import render as rendering

    print(rendering.render(rendering.find_results(results, out), out))


def export(
    to: Annotated[Path, place("for the figures and tables")],
    out: Out = OUT,
) -> None:
    """Write the book's figures as PDF and SVG, and its tables as CSV and LaTeX."""
    from offtarget.pipeline import export as exporting
    from offtarget.pipeline.render import find_results

    if out != OUT and not out.is_dir():
        raise OfftargetError(f"there is no output folder at {out}: check --out")
    results = find_results(out if (out / "results").is_dir() else None, out)
    count = exporting.export(results, out, to)
    print(f"wrote {count} figures and tables", file=sys.stderr)
    print(to)


def reference(
    only: Annotated[str, option("some of the parts (default: all)", "A,B")] = "",
    arms: Annotated[str, option("only the runs of these arms", "A,B")] = "",
    seeds: Annotated[str | None, option("only the runs of these seeds", "LIST")] = None,
    add: Annotated[bool, option("add what data/reference or --to lacks", None, "--add")] = False,
    to: Annotated[Path | None, place("for the tables (default: OUT/reference)")] = None,
    out: Out = OUT,
    jobs: Jobs = None,
    dry_run: Annotated[bool, option("only list the runs", None, "--dry-run")] = False,
) -> None:
    """Run the book's own experiments and write their tables."""
    from offtarget.pipeline.reference import Chosen, run_parts

    chosen = Chosen(names(only), names(arms), _seeds(seeds) or (), add)
    for line in run_parts(chosen, out, to, jobs, dry_run):
        print(line)


def notebooks(target: Annotated[Path, Argument(metavar="FOLDER", parser=folder)]) -> None:
    """Copy the notebooks to a new folder, to run or to edit."""
    from offtarget.resources import NOTEBOOKS

    if target.exists() and any(target.iterdir()):
        raise OfftargetError(f"{target} is not empty: choose a new folder")
    print(shutil.copytree(NOTEBOOKS, target, dirs_exist_ok=True))


COMMANDS = {each.__name__: each for each in (build, status, render, export, reference, notebooks)}
