"""The laundering study's figures."""

from collections.abc import Mapping

import pandas as pd
from matplotlib.figure import Figure

from offtarget.analysis.drawing import (
    GREY,
    INK,
    Style,
    as_share,
    as_steps,
    colour,
    grid,
    legend,
    small_multiples,
)
from offtarget.analysis.laundering.outcomes import PAIR

_STYLES = {"real": "-", "placebo": "--", "rewarded": "-.", "removed": ":"}
_TIES = {"with": "^", "independent": "o", "against": "v"}


def by_pair(table: pd.DataFrame, column: str, title: str, share: bool = True) -> Figure:
    """One panel for each seed, with all of its arms."""
    seeds = sorted(set(table["seed"]))
    figure, panels = small_multiples(len(seeds), 4)
    for panel, seed in zip(panels, seeds, strict=True):
        for arm, run in table[table["seed"] == seed].groupby("arm"):
            panel.plot(run["step"], run[column], _STYLES[arm], color=colour(arm), marker=".")
        panel.set_title(f"Seed {seed}", size=10)
        if share:
            as_share(panel.yaxis)
    panels[0].set_ylim(bottom=0)
    for panel in panels[-4:]:
        as_steps(panel.xaxis)
    figure.supylabel(title, size=10)
    legend(
        figure, {arm: {"color": colour(arm), "ls": _STYLES[arm]} for arm in table["arm"].unique()}
    )
    return figure


def paired(pairs: pd.DataFrame) -> Figure:
    """`pairs` has a row for each seed, and a column for each arm and for the `start`."""
    figure, [[panel]] = grid(1, 1, 3, narrow=len(pairs) < 12)
    places = range(len(pairs))
    panel.vlines(places, *(pairs[arm] for arm in PAIR), color=GREY, lw=1)
    entries: dict[str, Style] = {}
    if pairs["start"].notna().any():
        entries["SFT start"] = {"color": INK, "marker": "_", "ms": 14, "lw": 0}
        panel.plot(places, pairs["start"], **entries["SFT start"])
    for arm, marker in zip(PAIR, "os", strict=True):
        entries[arm] = {"color": colour(arm), "marker": marker, "lw": 0}
        panel.plot(places, pairs[arm], **entries[arm])
    panel.set_xticks(places, pairs.index)
    panel.set(xlabel="Seed", ylabel="Held-out haiku rate", xlim=(-0.5, len(pairs) - 0.5))
    panel.set_ylim(bottom=0)
    as_share(panel.yaxis)
    legend(figure, entries)
    return figure


def covariance(runs: pd.DataFrame, columns: Mapping[str, str]) -> Figure:
    figure, [axes] = grid(1, len(columns), 3.3, sharex=True)
    for panel, (column, title) in zip(axes, columns.items(), strict=True):
        for (tie, arm), own in runs.groupby(["tie", "arm"]):
            fill = colour(arm) if arm == "real" else "none"
            panel.plot(own["covariance"], own[column], _TIES[tie], color=colour(arm), mfc=fill)
        panel.axhline(0, color=GREY, ls=":", lw=1)
        panel.set(xlabel="Covariance, summed over steps", ylabel="Change in haiku, points")
        panel.set_title(title.capitalize(), size=10)
        as_share(panel.yaxis, points=True)
    marks: dict[str, Style] = {tie: {"marker": _TIES[tie], "lw": 0} for tie in runs["tie"].unique()}
    marks["real"] = {"marker": "s", "lw": 0, "color": colour("real")}
    marks["placebo"] = {"marker": "s", "lw": 0, "color": colour("placebo"), "mfc": "none"}
    legend(figure, marks)
    return figure


def published_placebos(table: pd.DataFrame) -> Figure:
    figure, axes = grid(1, 3, 2.8, sharex=True, sharey=True)
    titles = {
        "heldout_prog": "Held-out haiku",
        "inrun_haiku": "In-run haiku",
        "inrun_reward": "In-run accuracy",
    }
    styles = {
        seed: {"color": colour("placebo"), "marker": m}
        for seed, m in zip(sorted(set(table["seed"])), "ox", strict=True)
    }
    for panel, (metric, title) in zip(axes[0], titles.items(), strict=True):
        for seed, run in table[table["metric"] == metric].groupby("seed"):
            scale = run["unit"].map({"percent": 100, "fraction": 1})
            panel.plot(run["step"], run["value"] / scale, lw=1, **styles[seed])
        panel.set(title=title, xlabel="Step, from 0")
        as_share(panel.yaxis)
    axes[0, 0].set_ylabel("Share of answers")
    legend(figure, {f"placebo, seed {seed:.0f}": style for seed, style in styles.items()})
    return figure
