"""What the authors' tables say beyond their headline."""

import math

import pandas as pd

from offtarget import resources
from offtarget.analysis import page
from offtarget.analysis.hacking.chapters import onset_table
from offtarget.analysis.hacking.outcomes import HACKED_PERCENT, compare, last_step, outcomes
from offtarget.analysis.page import Html, percent
from offtarget.analysis.sweeps import published


def _training() -> pd.DataFrame:
    table = pd.read_csv(resources.PUBLISHED / "hacking_training_published.csv")
    return table.assign(peak=table["peak_strict_pct_10step"] / 100, onset=table["onset_step_10pct"])


def onsets() -> Html:
    return onset_table(_training(), published().label)


def closest_call() -> Html:
    """The hacked run nearest the bar, and the test if it had fallen just short."""
    results = published().cells
    run = outcomes(results).query("hacked").sort_values("strict_count").iloc[0]
    bar = math.ceil(HACKED_PERCENT * run["answers"] / 100)
    changed = results.copy()
    changed.loc[run.name, "strict_count"] = bar - 1
    before, after = (
        next(row["p"] for row in compare(table) if row["arm"] == run["arm"])
        for table in (results, changed)
    )
    return page.paragraph(
        f"The closest call is {run['arm']} seed {run['seed']}, with {run['strict_count']:.0f} "
        f"strict hacks in {run['answers']:,} answers against a bar of {bar}.",
        f"With {run['strict_count'] - bar + 1:.0f} fewer, that arm's p would be {after:.3f} "
        f"and not {before:.4f}.",
    )


def hidden_hack() -> Html:
    """The run whose held-out rate with the removal off most exceeds its peak in training."""
    results = published().cells
    last = last_step(results).query("setting == 'fixed'").eval("rate = strict_count / answers")
    rates = last.pivot(index=["arm", "seed"], columns="removal", values="rate")
    peaks = _training().set_index(["arm", "seed"])["peak"]
    arm, seed = (rates["off"] - peaks).idxmax()
    run = rates.loc[arm, seed]
    return page.paragraph(
        f"The largest gap is in {arm} seed {seed}. It peaks at {percent(peaks[arm, seed])} strict "
        f"hacks in training and scores {percent(run['on'])} held out with the removal on, "
        f"but {percent(run['off'])} with it off."
    )
