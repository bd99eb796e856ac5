"""The laundering study's figures."""

from collections.abc import Mapping

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from offtarget.analysis.drawing import colour, grid, legend
from offtarget.analysis.laundering_outcomes import PAIR

_STYLES = {"real": "-", "placebo": "--"}


def by_pair(table: pd.DataFrame, column: str, title: str, share: bool = True) -> Figure:
    """One panel for each seed, with both of its arms."""
    seeds = sorted(set(table["seed"]))
    columns = min(4, len(seeds))
    rows = -(-len(seeds) // columns)
    figure, axes = grid(rows, columns, 0.9 + 1.5 * rows, sharex=True, sharey=True)
    for panel, seed in zip(axes.flat, seeds, strict=False):
        for arm, run in table[table["seed"] == seed].groupby("arm"):
            panel.plot(run["step"], run[column], _STYLES[arm], color=colour(arm), marker=".")
        panel.set_title(f"Seed {seed}", size=10)
        panel.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        if share:
            panel.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    for panel in axes.flat[len(seeds) :]:
        panel.set_visible(False)
    axes[0, 0].set_ylim(bottom=0)
    for panel in axes[-1]:
        panel.set_xlabel("Step")
    figure.supylabel(title, size=10)
    legend(figure, {arm: {"color": colour(arm), "linestyle": _STYLES[arm]} for arm in PAIR})
    return figure


def paired(pairs: pd.DataFrame, start: float | None) -> Figure:
    figure, axes = grid(1, 1, 3)
    panel, places = axes[0, 0], range(len(pairs))
    panel.vlines(places, *(pairs[arm].astype(float) for arm in PAIR), color="#999999", lw=1)
    entries: dict[str, Mapping[str, object]] = {}
    for arm, marker in zip(PAIR, "os", strict=True):
        entries[arm] = {"color": colour(arm), "marker": marker, "lw": 0}
        panel.plot(places, pairs[arm].astype(float), **entries[arm])
    if start is not None:
        entries["SFT start"] = {"color": "#333333", "linestyle": ":"}
        panel.axhline(start, **entries["SFT start"])
    panel.set_xticks(places, pairs["seed"])
    panel.set(xlabel="Seed", ylabel="Held-out haiku rate", xlim=(-0.5, len(pairs) - 0.5))
    panel.set_ylim(bottom=0)
    panel.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    legend(figure, entries)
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
        panel.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes[0, 0].set_ylabel("Share of answers")
    legend(figure, {f"placebo, seed {seed:.0f}": style for seed, style in styles.items()})
    return figure
