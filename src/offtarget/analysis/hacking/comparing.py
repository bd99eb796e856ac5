"""`offtarget compare`: a table's tests, held against the record and the checks beside it."""

from pathlib import Path

from offtarget.analysis.hacking import checks, outcomes
from offtarget.analysis.sweeps import YOURS, Sweep
from offtarget.records.checks import failed
from offtarget.records.files import Row


def compare_file(path: Path) -> list[Row]:
    """`outcomes.compare`'s rows, with each arm tested against the one that the record names.

    A row whose `p` tests nothing has the reasons as `untested`.
    """
    sweep = Sweep(path.stem, YOURS, {"yours": path.parent})
    rows = outcomes.compare(outcomes.read_results(path), sweep.record.get("versus"))
    failures = [f"the runs fail the check “{name}”" for name in _failed_checks(sweep, path)]
    for row in rows:
        unfinished = sweep.unfinished(row["arm"], row.get("versus", "baseline"))
        reasons = [*failures, *(f"{run} did not finish" for run in unfinished)]
        if reasons and row["p"] is not None:
            row["untested"] = reasons
    return rows


def unfinished_runs(path: Path) -> list[str]:
    """The runs that the record beside a table lists, and the table lacks."""
    return Sweep(path.stem, YOURS, {"yours": path.parent}).unfinished()


def _failed_checks(sweep: Sweep, path: Path) -> list[str]:
    """As a build stored them, or else computed. A table with no record beside it has none."""
    stored = sweep.table("checks")
    if len(stored):
        return failed(stored.to_dict("records"))
    if sweep.record and path.suffix == ".csv":
        return failed(checks.of_folder(path.parent, path.stem))
    return []
