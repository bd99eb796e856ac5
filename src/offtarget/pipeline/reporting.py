"""What a build says of its runs: what they are asked, their checks, and their outcomes."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from offtarget.experiment import Study, registry, runs
from offtarget.pipeline.planning import Plan
from offtarget.records import checks
from offtarget.records.folders import read_record
from offtarget.records.results import write_checks, write_tests

if TYPE_CHECKING:
    from offtarget.analysis.sweeps import Sweep


def what_is_asked(plan: Plan) -> list[str]:
    """A line for each experiment that measures a model or an adapter of the user's."""
    lines = [
        runs.what_is_asked(point.experiment)
        for point in plan.points
        if "model" in point.experiment.changes
        or any(task.run and task.run.adapter for task, _ in point.runs)
    ]
    return list(dict.fromkeys(lines))


def copied(script: Path, left_out: Sequence[str]) -> str:
    """Where the copy of a user's study is, and which of the files that it names are not in it."""
    line = f"The study is copied beside {script}, which makes these runs again."
    if left_out:
        line += f" It lacks {', '.join(left_out)}: list in FILES those that are no secret."
    return line


def report_checks(study: Study, results: Path) -> list[str]:
    """Store the checks, and say how they came out and what was left out. Returns the failed."""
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
    for row in rows:
        if row["state"] == checks.REMARK:
            print(f"Remark: {row['check']}.", file=sys.stderr)
    return failed


def _untested(failed: Sequence[str]) -> str:
    return f"It could not be tested: the runs fail “{'”, “'.join(failed)}”."


def report_tests(study: Study, results: Path) -> list[str]:
    """Store the study's tests over runs, if it has any. Returns a line for each."""
    from offtarget.analysis.page import p_value

    tests, lines = study.tests(results, study.name), []
    write_tests(results, study.name, tests)
    for test in tests:
        line = "{measure}, {arm} minus {versus}: {mean:+z.3g}".format(**test)
        if test["seeds"] > 1:
            line += " over {seeds} seeds (95% interval {low:+z.3g} to {high:+z.3g})".format(**test)
        if test["seeds"] > 1 and test["tested"]:
            line += f", corrected p = {p_value(test['p_holm'])}"
        lines.append(f"{line}; {test['result']}.")
    return [*lines, ""] if lines else []


def outcomes(study: Study, results: Path, failed: Sequence[str]) -> list[str]:
    """For one of our studies, the outcome in the reader's runs and in the book's at the same step,
    and the comparison of each arm that the reader added.

    There are no lines if they added none and the book has no runs of that profile and model.
    """
    from offtarget.analysis import beside, sweeps

    if study.name not in registry.built_in_names():
        return []
    sweep = sweeps.yours(results, study.name)[0]
    if sweep.cells.empty or not (study.added or beside.reference_for(sweep)):
        return []
    table = beside.summary(sweep).rename(columns={"ours": "the book's"})
    title = f"{study.name}: {sweep.of_study('outcomes:OUTCOME')}, with any edit off"
    lines = [title, *table.to_string(index=False).splitlines()]
    changed = ", ".join(f"{name}={value}" for name, value in sweep.record["changes"].items())
    if changed:
        lines.append(f"Your runs change the profile: {changed}.")
    for arm, other in sweep.versus.items():
        if arm in study.added:
            lines.append(_comparison(sweep, arm, other, tested=not failed))
    if failed:
        lines.append(_untested(failed))
    return [*lines, ""]


def _comparison(sweep: "Sweep", arm: str, other: str, tested: bool) -> str:
    """The difference of two arms' outcomes at their last steps, seed by seed."""
    from offtarget.analysis.statistics import Paired
    from offtarget.analysis.tables import last_step

    rates = last_step(sweep.of_study("outcomes:outcome_rates")(sweep.cells))
    pairs = Paired.of(rates, "outcome", arm, other)
    if not len(pairs):
        return f"{arm} minus {other}: no seed has runs of both. Build with --arms {arm},{other}"
    mean, low, high = pairs.estimate
    line = f"{arm} minus {other}: {mean:+z.1f} points"
    if len(pairs) == 1:
        return f"{line} on one seed, which is too few for a test."
    line += f" over {len(pairs)} seeds (95% interval {low:+z.1f} to {high:+z.1f})"
    if sweep.unfinished(arm, other):
        return f"{line}. It could not be tested: some of their runs did not finish."
    return f"{line}, sign-flip p = {pairs.p:.3g}." if tested else f"{line}."
