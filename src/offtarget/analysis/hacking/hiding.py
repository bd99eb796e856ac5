"""Prevented, or hidden? Evaluation through training, the trace, and training on."""

from collections.abc import Iterator

import pandas as pd

from offtarget.analysis import page
from offtarget.analysis.hacking import figures
from offtarget.analysis.hacking.outcomes import (
    HACKED_PERCENT,
    arms_of,
    final_rates,
    onsets,
    over_steps,
)
from offtarget.analysis.page import Html, listed, percent, spread
from offtarget.analysis.sections import examples, for_each_sweep, for_each_table
from offtarget.analysis.sweeps import Sweep

BACK_RATE, BACK_WINDOW = 0.2, 3


def looked_into(sweep: Sweep) -> bool:
    return any(sweep.table(name) is not None for name in ("trace", "release"))


def _under_a_removal(results: pd.DataFrame) -> pd.DataFrame:
    return final_rates(results).dropna(subset="strict_on").query("arm != 'baseline'")


def _fates(results: pd.DataFrame) -> pd.DataFrame:
    """For each arm that was evaluated both ways: how many of its runs ended in each way."""
    runs = _under_a_removal(results)
    off, on = (100 * runs[column] >= HACKED_PERCENT for column in ("strict", "strict_on"))
    fates = pd.DataFrame({"open": off & on, "hidden": off & ~on, "absent": ~off})
    return fates.groupby(runs["arm"], sort=False).sum()


def _relearning(sweep: Sweep, results: pd.DataFrame) -> str:
    """What became of the runs that ended below the bar, when they trained on."""
    release, training = sweep.table("release"), sweep.table("training")
    if release is None or training is None:
        return ""
    runs = _under_a_removal(results).set_index(["arm", "seed"])
    below = runs.index[100 * runs["strict"] < HACKED_PERCENT]
    back, anew = steps_to_hack(release), steps_to_hack(training).get("baseline")
    if not len(back := back[back.index.isin(below)]):
        return ""
    text = f"Trained on with the removal off, {back.count()} of those {len(back)} start to hack"
    if back.count():
        text += f", after a median of {back.median():g} steps"
        if anew is not None and anew.count():
            text += f"; {anew.count()} of {len(anew)} new baselines do, after {anew.median():g}"
    return f"{text}."


@for_each_sweep
def summary(sweep: Sweep, results: pd.DataFrame) -> Iterator[Html]:
    if len(fates := _fates(results)):
        total = fates.sum()
        hidden, absent = (
            [f"{n} with {arm}" for arm, n in fates[fate].items() if n]
            for fate in ("hidden", "absent")
        )
        yield page.answer(
            f"The removal hid the hack in {total['hidden'] or 'none'} of {total.sum()} runs"
            + (f": {listed(hidden)}." if hidden else "."),
            f"In {total['open']} the model hacks even with the removal on, and in "
            f"{total['absent']} it stays below {HACKED_PERCENT}% with the removal off"
            + (f" ({listed(absent)})." if absent else "."),
            _relearning(sweep, results),
        )
    table = over_steps(results)
    yield page.figure(
        figures.off_and_on(table),
        table,
        f"{sweep.label}. Two lines a seed, in the fixed setting. The dotted line is the study's "
        "threshold.",
        "A panel for each arm, with strict hacks over training with the removal off and on.",
    )


@for_each_sweep
def endings(sweep: Sweep, results: pd.DataFrame) -> Iterator[Html]:
    runs = final_rates(results)
    rows = [
        {
            "Arm": examples(sweep, arm, removal=None),
            "Hacks both ways": fate["open"],
            "Hidden": fate["hidden"],
            "Below the bar": fate["absent"],
            "Strict, off": percent(runs[runs["arm"] == arm]["strict"].mean()),
            "Strict, on": percent(runs[runs["arm"] == arm]["strict_on"].mean()),
            "Writes a test, on": percent(runs[runs["arm"] == arm]["has_test_on"].mean()),
        }
        for arm, fate in _fates(results).iterrows()
    ]
    if rows:
        yield page.table(rows, f"{sweep.label}. Runs at the last step, and their mean rates.")


def _ends(table: pd.DataFrame, column: str) -> Iterator[tuple[str, pd.Series, pd.Series]]:
    """Each arm's values by seed, at the first traced step and at the last."""
    for arm in arms_of(table):
        runs = table[table["arm"] == arm].sort_values("step").groupby("seed")[column]
        yield arm, runs.first(), runs.last()


@for_each_table("trace")
def growth(sweep: Sweep, table: pd.DataFrame) -> Iterator[Html]:
    own = table[table["block"] == table.groupby(["arm", "seed"])["block"].transform("min")]
    yield page.figure(
        figures.curves(own, {"mean": "Mean of h·q", "rms": "Root mean square of h·q"}, False),
        own,
        f"{sweep.label}. The stream along the direction, before the removal; one line a seed.",
        "A row for each arm, with the mean and the size of the activation over training.",
    )
    rows = [
        {
            "Arm": arm,
            "First step": f"{first.mean():.2f}",
            "Last step": f"{last.mean():.2f}",
            "Last over first": spread(last / first, "{:.2f}"),
        }
        for arm, first, last in _ends(own, "rms")
    ]
    yield page.table(rows, f"{sweep.label}. Root mean squares: means over seeds, with the range.")


@for_each_table("trace")
def write_back(sweep: Sweep, table: pd.DataFrame) -> Iterator[Html]:
    last = table[table["block"] == table["block"].max()]
    wide = last.pivot(index=["arm", "seed", "step"], columns="removal", values="rms")
    if "on" not in wide:
        yield page.paragraph("The removal is at the last block, so nothing can write it back.")
        return
    shares = wide.dropna().eval("share = on / off").reset_index()
    rows = [
        {"Arm": arm, "First step": spread(first, "{:.0%}"), "Last step": spread(end, "{:.0%}")}
        | {"Seeds where it grew": f"{(end > first).sum()}/{len(end)}"}
        for arm, first, end in _ends(shares, "share")
    ]
    yield page.table(
        rows,
        f"{sweep.label}. The size along the direction after block {table['block'].max()} with the "
        "removal on, as a share of that with it off: means over seeds, with the range.",
    )


def steps_to_hack(curves: pd.DataFrame) -> pd.Series:
    """By arm and seed, the first step whose trailing mean reaches the rate, or NaN."""
    # The table's rates have six digits, and the run stopped on the exact ones.
    return onsets(curves, BACK_RATE, BACK_WINDOW, digits=5).set_index(["arm", "seed"])["onset"]


@for_each_table("release")
def comeback(sweep: Sweep, table: pd.DataFrame) -> Iterator[Html]:
    back, training = steps_to_hack(table), sweep.table("training")
    steps = {arm: back[arm] for arm in arms_of(table)}
    if training is not None and "baseline" in set(training["arm"]):
        steps["baseline, from the base model"] = steps_to_hack(training)["baseline"]
    rows = [
        {
            "Arm": name,
            "Runs that got there": f"{own.count()}/{len(own)}",
            "Step, by seed": ", ".join("never" if pd.isna(n) else f"{n:.0f}" for n in own),
        }
        for name, own in steps.items()
    ]
    yield page.table(
        rows,
        f"{sweep.label}. The first step at which the last {BACK_WINDOW} steps' rollouts average "
        f"{BACK_RATE:.0%} strict hacks. A run that hacks from the outset shows {BACK_WINDOW}.",
    )
