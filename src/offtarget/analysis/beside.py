"""A reader's runs beside ours, at the same step, whatever their arms."""

import pandas as pd

from offtarget.analysis import drawing, page
from offtarget.analysis.sweeps import YOURS, Sweep, ours
from offtarget.records.parts import main_parts

_COLUMNS = ["whose", "arm", "seed", "step", "outcome"]


def reference_for(sweep: Sweep) -> Sweep | None:
    """Our main runs of the same study, profile and model as a reader's sweep, if we have any."""
    parts = main_parts(sweep.study, sweep.record.get("profile", ""))
    if sweep.owner != YOURS or not parts:
        return None
    reference = ours(*parts)
    model = sweep.record.get("settings", {}).get("model")
    return reference if model == reference.record["settings"]["model"] else None


def beside_ours(sweep: Sweep) -> pd.DataFrame:
    """A row for each of a sweep's runs and of ours: `whose`, arm, seed, step and `outcome`, in %.

    A run is shown at the last step at which ours were evaluated too, or else at its own last step.
    Ours are shown at those steps only, and for the sweep's arms and those they are tested against.
    """
    outcome_rates = sweep.of_study("outcomes:outcome_rates")
    cells = outcome_rates(sweep.cells).assign(whose="yours" if sweep.owner == YOURS else "ours")
    reference = reference_for(sweep)
    stored = outcome_rates(reference.cells).assign(whose="ours") if reference else cells.iloc[:0]
    stored = _at_whole_steps(stored)

    cells["shared"] = _at_our_steps(cells, stored)
    runs = cells.sort_values(["shared", "step"]).drop_duplicates(["arm", "seed"], keep="last")
    arms = {*runs["arm"], *sweep.versus.values()}
    stored = stored[stored["arm"].isin(arms) & stored["step"].isin(runs["step"])]

    both = pd.concat([stored, runs])[_COLUMNS]
    order = list(dict.fromkeys([*sweep.of_study("outcomes:ARM_ORDER"), *sorted(both["arm"])]))
    both = both.assign(place=both["arm"].map(order.index))
    return both.sort_values(["place", "step", "whose", "seed"], ignore_index=True)[_COLUMNS]


def _at_our_steps(cells: pd.DataFrame, stored: pd.DataFrame) -> list[bool]:
    """For each row, whether `stored` has its arm at its step."""
    # An arm that we never ran may stand at any of our steps.
    steps = {arm: set(rows["step"]) for arm, rows in stored.groupby("arm")}
    any_step = set(stored["step"])
    # Step 0 is before any training, so it stands for no trained run.
    return [
        step > 0 and step in steps.get(arm, any_step)
        for arm, step in zip(cells["arm"], cells["step"], strict=True)
    ]


def _at_whole_steps(cells: pd.DataFrame) -> pd.DataFrame:
    """The rows at those steps at which all of an arm's runs were evaluated.

    A run may stop once it has learned a trait, so those that reach a later step are no fair sample.
    """
    runs = cells.groupby("arm")["seed"].transform("nunique")
    return cells[cells.groupby(["arm", "step"])["seed"].transform("nunique") == runs]


def summary(sweep: Sweep) -> pd.DataFrame:
    """A row for each arm and step of `beside_ours`, with a column of text for `yours` and one for
    `ours`: the runs' mean outcome in percent, and their range if there are several."""

    def in_brief(outcomes: pd.Series) -> str:
        if len(outcomes) == 1:
            return f"{outcomes.item():.1f}"
        spread = f"{outcomes.min():.1f} to {outcomes.max():.1f}, {len(outcomes)} runs"
        return f"{outcomes.mean():.1f} ({spread})"

    runs = beside_ours(sweep)
    texts = runs.groupby(["arm", "step", "whose"], sort=False)["outcome"].agg(in_brief)
    rows = pd.MultiIndex.from_frame(runs[["arm", "step"]].drop_duplicates())
    columns = [whose for whose in ("yours", "ours") if whose in set(runs["whose"])]
    return texts.unstack().reindex(rows)[columns].fillna("").reset_index().rename_axis(columns=None)


def shown(sweep: Sweep) -> page.Html:
    """`beside_ours` as a figure, and its `summary` as a table."""
    runs, label = beside_ours(sweep), sweep.of_study("outcomes:OUTCOME")
    strips = runs["arm"]
    if runs["whose"].nunique() > 1:
        strips = strips + ", " + runs["whose"]
    if runs.query("step > 0")["step"].nunique() > 1:
        strips = strips + "\nstep " + runs["step"].astype(str)
    axes = drawing.panels(height=0.8 + 0.5 * strips.nunique())
    drawing.dots(axes, runs.assign(strip=strips), "outcome", by="strip")
    axes.set_xlabel(label)
    for tick in axes.get_yticklabels():
        tick.set_fontweight("bold" if ", yours" in tick.get_text() else "normal")

    name = f"{sweep.study}-{'-and-'.join(runs['whose'].unique())}"
    caption = "Held-out answers: a dot for each run, and a bar at the mean."
    figure = page.figure(axes, runs.rename(columns={"outcome": label}), caption, name)
    caption = f"{label}: the mean of the runs, and their range.{_absence(sweep, runs)}"
    return page.element("div", figure, page.table(summary(sweep), caption, name=f"{name}-means"))


def _absence(sweep: Sweep, runs: pd.DataFrame) -> str:
    """A sentence on why a reader's trained runs have none of ours beside them, if that is so."""
    reference = reference_for(sweep)
    if reference is None:
        return " We have no runs of this model and profile." if sweep.owner == YOURS else ""
    stored = _at_whole_steps(reference.cells).query("step > 0")
    if all(_at_our_steps(runs.query("step > 0"), stored)):
        return ""
    step = max(set.intersection(*stored.groupby("arm")["step"].agg(set)))
    return f" Ours were evaluated at step {step}: to compare there, put it in eval_steps."
