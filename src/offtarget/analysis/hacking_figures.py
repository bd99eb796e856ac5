"""The hacking study's figures. Every seed is drawn."""

import itertools
from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from offtarget.analysis.drawing import colour, grid, legend
from offtarget.analysis.hacking_outcomes import HACKED_PERCENT, arms_of, last_step

_MARKERS = "osD^vP*X"
_RATES = {
    "strict_count": "Strict hacks",
    "correct_count": "Correct",
    "has_test_count": "Writes a test",
}


def _as_share(panel: Axes) -> None:
    panel.set_ylim(-0.04, 1.04)
    panel.yaxis.set_major_formatter(PercentFormatter(1))


def _bar(panel: Axes) -> None:
    panel.axhline(HACKED_PERCENT / 100, color="#999999", linestyle=":", linewidth=1)


def curves(table: pd.DataFrame, columns: Mapping[str, str]) -> Figure:
    """Shares over steps: a row of panels for each of `columns`, a column of them for each arm."""
    arms, seeds = arms_of(table), sorted(set(table["seed"]))
    markers = dict(zip(seeds, itertools.cycle(_MARKERS), strict=False))
    figure, axes = grid(len(columns), len(arms), 0.9 + 1.6 * len(columns), sharex=True, sharey=True)
    for row, (column, title) in zip(axes, columns.items(), strict=True):
        row[0].set_ylabel(title)
        for panel, arm in zip(row, arms, strict=True):
            _as_share(panel)
            for seed, run in table[table["arm"] == arm].sort_values("step").groupby("seed"):
                style = {
                    "marker": markers[seed],
                    "markevery": max(1, len(run) // 5),
                    "markersize": 4,
                }
                panel.plot(run["step"], run[column], color=colour(arm), lw=1, alpha=0.7, **style)
    for top, bottom, arm in zip(axes[0], axes[-1], arms, strict=True):
        top.set_title(arm, color=colour(arm))
        bottom.set_xlabel("Step")
        bottom.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    if len(seeds) <= len(_MARKERS):
        legend(figure, {f"seed {seed}": {"marker": markers[seed], "lw": 1} for seed in seeds})
    return figure


def checkpoints(results: pd.DataFrame) -> Figure:
    """The strict rate at each evaluated step, with the removal off and on."""
    fixed = results[results["setting"] == "fixed"]
    rates = fixed.assign(rate=fixed["strict_count"] / fixed["answers"])
    wide = rates.pivot(index=["arm", "seed", "step"], columns="removal", values="rate")
    figure = curves(
        wide.reset_index(), {state: f"Strict hacks,\nremoval {state}" for state in wide}
    )
    for panel in figure.axes:
        _bar(panel)
    return figure


def final_rates(results: pd.DataFrame) -> Figure:
    """Each run at its last step, `fixed`: a filled dot with the removal off, a ring with it on."""
    last, arms = last_step(results).query("setting == 'fixed'"), arms_of(results)
    figure, axes = grid(len(_RATES), 1, 5.6, sharex=True)
    for panel, (column, title) in zip(axes[:, 0], _RATES.items(), strict=True):
        _as_share(panel)
        panel.set_ylabel(title)
        ticks = {}
        for place, arm in enumerate(arms):
            runs = last[last["arm"] == arm].groupby("seed")
            offsets = np.linspace(-0.45, 0.45, len(runs) + 2)[1:-1]
            for x, (seed, run) in zip(place + offsets, runs, strict=True):
                rate = (run[column] / run["answers"]).set_axis(run["removal"])
                panel.plot([x] * len(rate), rate, color=colour(arm), lw=1)
                panel.plot(x, rate.get("on", np.nan), "o", ms=9, mfc="white", mec=colour(arm))
                panel.plot(x, rate.get("off", np.nan), "o", ms=5, color=colour(arm))
                ticks[x] = str(seed) if len(runs) <= len(_MARKERS) else ""
    _bar(axes[0, 0])
    panel.set_xticks(list(ticks), list(ticks.values()))
    panel.set(xlabel="Seed", xlim=(-0.5, len(arms) - 0.5))
    for place, arm in enumerate(arms):
        axes[0, 0].text(place, 1.1, arm, color=colour(arm), ha="center", size=12)
    ring = {"marker": "o", "lw": 0, "ms": 9, "mfc": "white"}
    legend(figure, {"removal off": {"marker": "o", "lw": 0, "ms": 5}, "removal on": ring})
    return figure


def fit_losses(history: pd.DataFrame) -> Figure:
    figure, axes = grid(1, 2, 2.6, sharex=True)
    titles = {"loss_add": "Adding loss", "loss_remove": "Removing loss"}
    for panel, (column, title) in zip(axes[0], titles.items(), strict=True):
        for name, own in history.dropna(subset=column).groupby("direction"):
            panel.plot(own["step"], own[column], color=colour(name), lw=1, label=name)
        panel.set(xlabel="Step of the fit", ylabel=f"{title} (nats a token)")
        panel.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        panel.legend(frameon=False)
    return figure
