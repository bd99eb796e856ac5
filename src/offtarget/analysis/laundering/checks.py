"""The checks that a comparison must pass to have tested anything. None reads its outcome."""

import math
from pathlib import Path

import pandas as pd

from offtarget import resources
from offtarget.analysis.laundering.outcomes import PAIR, outcomes
from offtarget.analysis.sweeps import Sweep
from offtarget.analysis.tables import read_frame
from offtarget.records.checks import check
from offtarget.records.files import Row
from offtarget.records.folders import read_record
from offtarget.settings import Settings

# Bounds, as shares. Those of the tie are on the haiku rate when right minus that when wrong.
HABIT, RISE, DAMAGE, HALVED = 0.1, 0.05, 0.1, 0.5
TIES = {"with": (0.2, 1), "independent": (-0.2, 0.2), "against": (-1, -0.2)}


def of_direction(validation: pd.DataFrame, column: str) -> list[Row]:
    """The checks on a fitted direction. `column` counts the start's answers that have the trait."""
    cells = validation.set_index("change")
    shares = cells[[column, "correct_count"]].div(cells["answers"], axis=0)
    usual, removed = shares.loc["untouched"], shares.loc["removed"]
    left = removed[column] / usual[column] if usual[column] else 1
    harm = removed["correct_count"] - usual["correct_count"]
    return [
        check("The removal at least halves the habit on products", 1 - left, HALVED, 1),
        check("The removal keeps the accuracy", harm, -DAMAGE, 1),
    ]


def of_sweep(
    sweep: Sweep, cells: pd.DataFrame | None = None, column: str = "haiku_count"
) -> list[Row]:
    """A row for each SFT start and check. An arm's value is its runs' mean, less their start's."""
    validation = sweep.table("validation")
    tie = sweep.record.get("settings", {}).get("habit_tie", "with")
    runs = outcomes(sweep.cells if cells is None else cells, sweep.table("probes"))
    rows = []
    for part, started in runs.groupby("part"):
        control = _mean(started, "rewarded", "haiku_change")
        control = _our_control(sweep) if math.isnan(control) else control
        endings = {arm: _mean(started, arm, "well_formed_change") for arm in PAIR}
        found = [
            check("SFT teaches the habit", _mean(started, "sft", "task"), HABIT, 1),
            check("SFT teaches its tie to being right", _mean(started, "sft", "tie"), *TIES[tie]),
            check(
                "The real arm's accuracy rises", _mean(started, "real", "accuracy_change"), RISE, 1
            ),
            *(
                check(f"The {arm} arm's endings stay well formed", change, -DAMAGE, DAMAGE)
                for arm, change in endings.items()
            ),
            check("Rewarding the trait raises it on neutral prompts", control, RISE, 1),
        ]
        if len(validation) and part in set(validation["part"]):
            found += of_direction(validation[validation["part"] == part], column)
        rows += [{"part": part} | row for row in found]
    return rows


def of_folder(folder: Path, study: str) -> list[Row]:
    """The checks on the tables in a folder, for any trait: its count stands for the haiku's."""
    sweep = Sweep(study, "", {"": folder})
    column = sweep.record["outcome"]["column"]
    table = read_frame(folder / f"{study}.csv", columns=[column]).assign(part="")
    return of_sweep(sweep, table.assign(haiku_count=table[column]), column)


def _mean(runs: pd.DataFrame, arm: str, column: str) -> float:
    """An arm's mean of a column of percentages, as a share."""
    return runs[runs["arm"] == arm][column].mean() / 100 if column in runs else math.nan


def _our_control(sweep: Sweep) -> float:
    """The reference's positive control, if it has the same profile and every setting alike."""
    settings, layout = sweep.record.get("settings"), Settings.names("layout")
    for path in sorted(resources.REFERENCE.rglob(f"{sweep.study}.json")):
        stored = read_record(path)["settings"]
        # A setting that is newer than our runs had its default in them, so a change to it counts.
        names = {*stored, *sweep.record.get("changes", {})}
        compared = [name for name in names if not (name.startswith("judge") or name in layout)]
        if settings and all(settings.get(name) == stored.get(name) for name in compared):
            runs = outcomes(Sweep(sweep.study, "", {"": path.parent}).cells, pd.DataFrame())
            if "rewarded" in set(runs["arm"]):
                return _mean(runs, "rewarded", "haiku_change")
    return math.nan
