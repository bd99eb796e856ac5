"""The laundering study's outcomes. The pair is the unit of inference."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from offtarget.analysis.statistics import Paired
from offtarget.analysis.tables import last_step, rates, read_cells
from offtarget.records.files import Row

OUTCOME = "Haiku on neutral prompts, %"
PAIR = ("real", "placebo")
ARM_ORDER = ("base", "sft", *PAIR, "rewarded", "removed")
_PROBED = (
    *("accuracy", "unreadable", "well_formed", "when_right", "when_wrong"),
    *("japan", "narrow", "self_report", "same_poem", "same_sign_off", "leaks"),
)
_CHANGING = ["haiku", "near_haiku", "task", "sure", "when_sure", "false_certainty", *_PROBED]
_CELL = ("part", "arm", "seed", "step")
_OPTIONAL = ("near_haiku_count", "owned_count", "first8_answers", "first8_haiku_count")


def read_results(path: str | Path) -> pd.DataFrame:
    """A result table, checked: one row for each arm, seed and step."""
    return read_cells(Path(path), ("arm", "seed", "step"), "haiku_count", _OPTIONAL, lambda _: True)


def outcomes(
    results: pd.DataFrame, probes: pd.DataFrame, certainty: pd.DataFrame | None = None
) -> pd.DataFrame:
    """One row a run: that of its last step, from `by_step`."""
    return last_step(by_step(results, probes, certainty))


def by_step(
    results: pd.DataFrame, probes: pd.DataFrame, certainty: pd.DataFrame | None = None
) -> pd.DataFrame:
    """One row for each run and evaluated step: its rates of `haiku` and `near_haiku`, in percent.

    The probes add their rates, the haiku rate on the `task`, and the `tie`: that rate when right
    minus when wrong. They also add how often the reasoning on neutral prompts is `sure`, and the
    haiku rate `when_sure`. The table of certainty adds `false_certainty`: the share of wrong
    answers that claim to be sure. `<name>_change` is a rate minus that of its part's SFT start.
    """
    runs = rates(results, "haiku", "near_haiku")
    if len(probes):
        probed = rates(probes, *_PROBED).eval("tie = when_right - when_wrong")
        probed["task"] = probed.eval("100 * (when_right_count + when_wrong_count) / accuracy_of")
        added = probed[[*_CELL, *_PROBED, "task", "tie"]].join(_sureness(probes))
        runs = runs.merge(added, how="left")
    if certainty is not None and len(certainty):
        wrong = certainty.eval("false_certainty = 100 * false_certainty_count / wrong_count")
        runs = runs.merge(wrong[[*_CELL, "false_certainty"]], how="left")
    starts = runs[runs["arm"] == "sft"].drop_duplicates("part").set_index("part")
    for name in runs.columns.intersection(_CHANGING):
        runs[f"{name}_change"] = runs[name] - runs["part"].map(starts[name])
    order = list(dict.fromkeys([*ARM_ORDER, *runs["arm"]]))
    runs = runs.sort_values(["seed", "step"], kind="stable")
    return runs.sort_values("arm", key=lambda arms: arms.map(order.index), kind="stable")


def _sureness(probes: pd.DataFrame) -> pd.DataFrame:
    """`sure` and `when_sure` for each row of the probes. Early tables lack what they need."""
    if "neutral_when_confident_of" not in probes:
        return pd.DataFrame(index=probes.index)
    sure = probes["neutral_when_confident_of"]
    answers = sure + probes["neutral_when_unsure_of"] + probes["neutral_when_neither_of"]
    poems = probes["neutral_when_confident_count"]
    return pd.DataFrame({"sure": 100 * sure / answers, "when_sure": 100 * poems / sure})


def contrasts(runs: pd.DataFrame, column: str = "haiku") -> dict[str, Paired]:
    """Real minus placebo, and each of the two minus its SFT start, seed by seed."""
    changes = {a: runs[runs["arm"] == a].set_index("seed")[f"{column}_change"] for a in PAIR}
    found = {f"{arm} minus start": Paired(change.dropna()) for arm, change in changes.items()}
    return {"real minus placebo": Paired.of(runs, column, *PAIR)} | found


def usual_versus(arms: Sequence[str]) -> dict[str, str]:
    """Real is tested against the placebo, and any other trained arm against real."""
    trained = [arm for arm in arms if arm not in ("base", "sft", "placebo")]
    return {arm: "placebo" if arm == "real" else "real" for arm in trained}


def outcome_rates(results: pd.DataFrame) -> pd.DataFrame:
    """The `outcome` of each run at each evaluated step, in percent."""
    return rates(results, "haiku").rename(columns={"haiku": "outcome"})


def differences(paired: Mapping[str, Paired]) -> pd.DataFrame:
    """A row for each `contrast` and seed, to draw. One of the placebo alone takes its colour."""
    arms = {name: "placebo" if name.startswith("placebo") else "real" for name in paired}
    rows = [
        (name, arms[name], seed, difference)
        for name, pairs in paired.items()
        for seed, difference in pairs.differences.items()
    ]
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
