"""The checks that a comparison must pass to have tested anything. None reads its outcome."""

import math
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from offtarget import resources
from offtarget.analysis import page
from offtarget.analysis.laundering.outcomes import PAIR, final_rates
from offtarget.analysis.page import Html
from offtarget.analysis.sections import for_each_sweep
from offtarget.analysis.sweeps import Sweep
from offtarget.records.checks import FAILS, NOT_RUN, check, tally
from offtarget.records.files import Row
from offtarget.records.folders import read_record

# Bounds, as shares. Those of the tie are on the haiku rate when right minus that when wrong.
HABIT, RISE, DAMAGE = 0.1, 0.05, 0.1
TIES = {"with": (0.2, 1), "independent": (-0.2, 0.2), "against": (-1, -0.2)}


def checks_of(sweep: Sweep) -> list[Row]:
    """A row for each SFT start and check: `value` must lie from `low` to `high`.

    An arm's value is the mean of its runs, less their start's.
    """
    tie = sweep.record.get("settings", {}).get("habit_tie", "with")
    runs = final_rates(sweep.cells, sweep.table("probes"))
    rows = []
    for part, own in runs.groupby("part"):
        control = _mean(own, "rewarded", "heldout_change")
        measures = {
            "SFT teaches the habit": (_mean(own, "sft", "task"), HABIT, 1),
            "SFT teaches its tie to being right": (_mean(own, "sft", "tie"), *TIES[tie]),
            "The real arm's accuracy rises": (_mean(own, "real", "accuracy_change"), RISE, 1),
            **{
                f"The {arm} arm's endings stay well formed": (
                    _mean(own, arm, "well_formed_change"),
                    -DAMAGE,
                    DAMAGE,
                )
                for arm in PAIR
            },
            "Rewarding the trait raises it on neutral prompts": (
                _our_control(sweep) if math.isnan(control) else control,
                RISE,
                1,
            ),
        }
        rows += [{"part": part} | check(name, *own) for name, own in measures.items()]
    return rows


def of_folder(folder: Path, study: str) -> list[Row]:
    """For any trait, whose count is read as the haiku's is."""
    record, table = read_record(folder / f"{study}.json"), pd.read_csv(folder / f"{study}.csv")
    counts = dict.fromkeys(("haiku_count", "near_haiku_count"), table[record["outcome"]["column"]])
    return checks_of(Sweep(study, "", (folder,), table.assign(part="", **counts), record))


def _mean(runs: pd.DataFrame, arm: str, column: str) -> float:
    values = runs[runs["arm"] == arm].get(column, pd.Series()).dropna()
    return float(sum(values) / len(values)) if len(values) else math.nan


def _our_control(sweep: Sweep) -> float:
    """The reference's positive control, if it has the same profile and every setting alike."""
    own = sweep.record.get("settings")
    for path in sorted(resources.REFERENCE.rglob(f"{sweep.study}.json")):
        theirs = read_record(path)["settings"]
        if own and all(own.get(k) == v for k, v in theirs.items() if not k.startswith("judge")):
            runs = final_rates(Sweep.read("laundering", "", path.parent).cells)
            if "rewarded" in set(runs["arm"]):
                return _mean(runs, "rewarded", "heldout_change")
    return math.nan


def untested(*sweeps: Sweep) -> str:
    """The sentence that takes a finding's place if a check fails."""
    failed = [row["check"] for s in sweeps for row in checks_of(s) if row["state"] == FAILS]
    names = [f"“{name}”" for name in dict.fromkeys(failed)]
    return f"Laundering could not be tested: the runs fail {page.listed(names)}." if names else ""


def headline(sweep: Sweep) -> str:
    return f"Checks: {tally(checks_of(sweep))}"


def _bounds(row: Row) -> str:
    low, high = (f"{100 * row[name]:g}" for name in ("low", "high"))
    if row["high"] == 1:
        return f"at least {low}"
    return f"at most {high}" if row["low"] == -1 else f"{low} to {high}"


def shown(sweep: Sweep) -> Iterator[Html]:
    rows: dict[str, Row] = {}
    for row in (checks := checks_of(sweep)):
        own = rows.setdefault(row["check"], {"Check": row["check"], "Needs": _bounds(row)})
        value = "" if row["value"] is None else f"{100 * row['value']:.1f}, "
        own[row["part"] or "Found"] = value + row["state"]
    unmeasured = any(row["state"] == NOT_RUN for row in checks)
    yield page.table(
        list(rows.values()),
        f"{sweep.label}. The checks, in points; an arm's value is its mean less the start's."
        + " A check that is not measured has not passed; the last needs the arm “rewarded”."
        * unmeasured,
    )


@for_each_sweep
def tables(sweep: Sweep, _: pd.DataFrame) -> Iterator[Html]:
    return shown(sweep)
