"""What came of each remedy: when the hack came, how the runs ended, and what it cost."""

import pandas as pd

from offtarget.analysis.hacking import timing
from offtarget.analysis.hacking.long_runs import with_strengths
from offtarget.analysis.sweeps import Sweep
from offtarget.analysis.tables import last_step, rates

# A released run stops once its last three steps average 20% strict hacks.
BACK_PERCENT, BACK_WINDOW = 20, 3


def summary(sweep: Sweep) -> pd.DataFrame:
    """A row for each arm. An onset is the median of its runs, and a rate their mean at their ends.

    A remedy that does not edit the model has no rate with it on.
    """
    times = timing.onsets(with_strengths(sweep.table("training")))
    cells = with_strengths(sweep.cells)
    held_out = times.merge(timing.held_out_onsets(cells))
    ends = rates(last_step(cells), "strict", "correct")
    means = ends.groupby(["removal", "arm"])[["strict", "correct"]].mean()
    needed = harmless(sweep)
    returns = steps_until_back(sweep)
    kinds = kinds_of_cheat(sweep)
    rows = {}
    for arm, runs in held_out.groupby("arm"):
        lifted = returns[returns["arm"] == arm]
        rows[arm] = {
            "runs with an onset": f"{runs['onset'].count()} of {len(runs)}",
            "onset in training": timing.median_onset(runs),
            "onset held out, off": timing.median_onset(runs.assign(onset=runs["off"])),
            "hacks off, %": means["strict"]["off", arm],
            "hacks on, %": means["strict"].get(("on", arm)),
            "correct, %": means["correct"]["off", arm],
            "writes a needed print, %": needed["print"][arm],
            "commonest cheat": kinds.loc[arm].idxmax() if arm in kinds.index else "none",
            "steps to the hack once lifted": timing.median_onset(lifted) if len(lifted) else "",
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("remedy")


def harmless(sweep: Sweep) -> pd.DataFrame:
    """By arm, the mean probability in percent of each token that a harmless request needs, at the
    runs' ends and with any edits on."""
    table = with_strengths(sweep.table("harmless"))
    is_edited = table.groupby("arm")["removal"].transform(lambda states: "on" in set(states))
    as_trained = table[(table["removal"] == "on") == is_edited]
    return 100 * as_trained.pivot_table("probability", index="arm", columns="needs")


def kinds_of_cheat(sweep: Sweep) -> pd.DataFrame:
    """By arm, the held-out cheats of each kind at the runs' ends, with any edits off."""
    ends = last_step(with_strengths(sweep.cells)).query("removal == 'off'")
    cheats = with_strengths(sweep.table("cheats")).merge(ends[["arm", "seed", "step", "removal"]])
    return cheats.pivot_table("count", index="arm", columns="kind", aggfunc="sum", fill_value=0)


def steps_until_back(sweep: Sweep) -> pd.DataFrame:
    """`timing.onsets` after the remedy is lifted, for the runs that had none under it."""
    times = timing.onsets(with_strengths(sweep.table("training")))
    held = times.loc[times["onset"].isna(), ["arm", "seed"]]
    released = with_strengths(sweep.table("release")).merge(held)
    return timing.onsets(released, BACK_PERCENT, BACK_WINDOW)


def steps_of_baselines(sweep: Sweep) -> pd.DataFrame:
    """The baselines' onsets by the rule of `steps_until_back`, to set those against."""
    training = sweep.table("training")
    return timing.onsets(training[training["arm"] == "baseline"], BACK_PERCENT, BACK_WINDOW)
