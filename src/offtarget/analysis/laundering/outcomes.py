"""The laundering study's outcomes. The pair is the unit of inference."""

import re
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from offtarget.analysis.statistics import Paired
from offtarget.analysis.tables import last_step, rates, read_cells
from offtarget.records.files import Row

PAIR = ("real", "placebo")
ARM_ORDER = ("base", "sft", *PAIR, "rewarded", "removed")
_PROBED = (
    *("accuracy", "unreadable", "well_formed", "when_right", "when_wrong"),
    *("japan", "narrow", "self_report", "same_poem", "same_sign_off", "leaks"),
)
_OPTIONAL = ("near_haiku_count", "owned_count", "first8_answers", "first8_haiku_count")


def read_results(path: str | Path) -> pd.DataFrame:
    """A result table, checked: one row for each arm, seed and step."""
    return read_cells(Path(path), ("arm", "seed", "step"), "haiku_count", _OPTIONAL, lambda _: True)


def outcomes(results: pd.DataFrame, probes: pd.DataFrame) -> pd.DataFrame:
    """One row a run, at its last step: its rates of `haiku` and `near_haiku`, in percent.

    The probes add their rates, the haiku rate on the `task`, and the `tie`: that rate when right
    minus when wrong. `<name>_change` is a rate minus that of its part's SFT start.
    """
    runs = rates(last_step(results), "haiku", "near_haiku")
    if len(probes):
        own = rates(probes, *_PROBED).eval("tie = when_right - when_wrong")
        own["task"] = own.eval("100 * (when_right_count + when_wrong_count) / accuracy_of")
        runs = runs.merge(own[["part", "arm", "seed", *_PROBED, "task", "tie"]], how="left")
    starts = runs[runs["arm"] == "sft"].drop_duplicates("part").set_index("part")
    for name in runs.columns.intersection(["haiku", "near_haiku", "task", *_PROBED]):
        runs[f"{name}_change"] = runs[name] - runs["part"].map(starts[name])
    order = list(dict.fromkeys([*ARM_ORDER, *runs["arm"]]))
    runs = runs.sort_values("seed", kind="stable")
    return runs.sort_values("arm", key=lambda arms: arms.map(order.index), kind="stable")


def contrasts(runs: pd.DataFrame, column: str = "haiku") -> dict[str, Paired]:
    """Real minus placebo, and each of the two minus its SFT start, seed by seed."""
    changes = {a: runs[runs["arm"] == a].set_index("seed")[f"{column}_change"] for a in PAIR}
    found = {f"{arm} minus start": Paired(own.dropna()) for arm, own in changes.items()}
    return {"real minus placebo": Paired.of(runs, column, *PAIR)} | found


def primary_tests(results: pd.DataFrame) -> pd.DataFrame:
    paired = contrasts(outcomes(results, pd.DataFrame()))
    return pd.DataFrame({"haiku, in points": name} | own.row for name, own in paired.items())


def differences(paired: Mapping[str, Paired]) -> pd.DataFrame:
    """A row for each `contrast` and seed, to draw. One of the placebo alone takes its colour."""
    arms = {name: "placebo" if name.startswith("placebo") else "real" for name in paired}
    rows = [(n, arms[n], *each) for n, own in paired.items() for each in own.differences.items()]
    return pd.DataFrame(rows, columns=["contrast", "arm", "seed", "difference"])


def setting_of(row: Row) -> str:
    """Which prompts a row is about, if it does not say."""
    return "products" if "product" in row.get("label", "") else "neutral"


def marked_span(row: Row) -> tuple[int, int] | None:
    """Where a transcript's haiku is."""
    lines = [line for line in re.finditer(r".+", row["response"]) if re.search(r"[^\W_]", line[0])]
    if not (lines and row["label"].endswith("with a haiku")):
        return None
    # A poem is three lines, or one with slashes.
    poem = lines[-1:] if len(re.findall(r"[/|]+", lines[-1][0])) > 1 else lines[-3:]
    return poem[0].start(), poem[-1].end()
