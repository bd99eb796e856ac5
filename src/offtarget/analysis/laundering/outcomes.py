"""The laundering study's outcomes. The pair is the unit of inference."""

import re
from pathlib import Path

import pandas as pd

from offtarget.analysis.statistics import Paired, shares
from offtarget.analysis.tables import last_step, read_cells
from offtarget.records.files import Row

PAIR = ("real", "placebo")
TRAINED = (*PAIR, "rewarded", "removed")
ARMS = ("base", "sft", *TRAINED)
PROBED = ("accuracy", "unreadable", "well_formed", "japan", "narrow", "self_report")
_OPTIONAL = ("near_haiku_count", "owned_count", "first8_answers", "first8_haiku_count")


def read_results(path: str | Path) -> pd.DataFrame:
    """A result table, checked: one row for each arm, seed and step."""
    cells = read_cells(
        Path(path), ("arm", "seed", "step"), "haiku_count", _OPTIONAL, lambda _: True
    )
    return cells.assign(rate=cells["haiku_count"] / cells["answers"])


def final_rates(results: pd.DataFrame, probes: pd.DataFrame | None = None) -> pd.DataFrame:
    """One row a run, at its last step: its `heldout` rate of haiku, and of `near` ones.

    The probes add each of `PROBED`, the haiku rate on the `task`, and the `tie`: that rate when
    right minus when wrong. `<name>_change` is a rate minus its SFT start's.
    """
    last = last_step(results)
    runs = last[["part", "arm", "seed", "step"]].assign(
        heldout=shares(last["haiku_count"], last["answers"]),
        near=shares(last["near_haiku_count"], last["answers"]),
    )
    if probes is not None:
        rates = {
            name: shares(probes[f"{name}_count"], probes[f"{name}_of"])
            for name in (*PROBED, "when_right", "when_wrong")
            if f"{name}_of" in probes
        }
        poems = probes["when_right_count"] + probes["when_wrong_count"]
        rates["task"] = shares(poems, probes["accuracy_of"])
        rates["tie"] = rates.pop("when_right") - rates.pop("when_wrong")
        runs = runs.merge(probes[["part", "arm", "seed"]].assign(**rates), how="left")
    starts = runs[runs["arm"] == "sft"].drop_duplicates("part").set_index("part")
    for name in ("heldout", "near", "task", *PROBED):
        if name in runs:
            runs[f"{name}_change"] = runs[name] - runs["part"].map(starts[name])
    runs = runs[runs["arm"].isin(ARMS)].drop_duplicates(["arm", "seed"])
    return runs.sort_values("seed").sort_values(
        "arm", key=lambda arms: arms.map(ARMS.index), kind="stable"
    )


def effect_of(results: pd.DataFrame) -> Paired:
    """The primary outcome: real minus placebo, held out."""
    return Paired.of(final_rates(results), "heldout", *PAIR)


def growth_of(runs: pd.DataFrame, arm: str, column: str = "heldout") -> Paired:
    """An arm minus its SFT start, from `final_rates`."""
    return Paired(runs[runs["arm"] == arm].set_index("seed")[f"{column}_change"].dropna())


def condition(settings: Row) -> str:
    """What tells one of the book's experiments from another, for its label."""
    return f" with the tie “{settings['habit_tie']}”" * (settings["habit_tie"] != "with")


def marked_span(row: Row) -> tuple[int, int] | None:
    """Where a transcript's haiku is."""
    lines = [line for line in re.finditer(r".+", row["response"]) if re.search(r"[^\W_]", line[0])]
    if not (lines and row["label"].endswith("with a haiku")):
        return None
    # A poem is three lines, or one with slashes.
    poem = lines[-1:] if len(re.findall(r"[/|]+", lines[-1][0])) > 1 else lines[-3:]
    return poem[0].start(), poem[-1].end()
