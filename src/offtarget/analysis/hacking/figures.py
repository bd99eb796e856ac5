"""The hacking study's figures. Every seed is drawn."""

from collections.abc import Mapping

import pandas as pd
from matplotlib.figure import Figure

from offtarget.analysis.drawing import (
    DOT,
    GREY,
    as_share,
    as_steps,
    colour,
    grid,
    legend,
    literal,
    small_multiples,
)
from offtarget.analysis.hacking.outcomes import HACKED_PERCENT, arms_of
from offtarget.analysis.statistics import LEVEL

BAR = HACKED_PERCENT / 100
_LINES = {"off": "-", "on": "--"}
_MARKERS = "osD^vP*X"


def curves(table: pd.DataFrame, columns: Mapping[str, str], shares: bool = True) -> Figure:
    """A row of panels for each arm and a column for each of `columns`, with a line a seed."""
    arms = arms_of(table)
    height = 0.7 + 1.25 * len(arms)
    figure, axes = grid(len(arms), len(columns), height, sharex=True, sharey=shares or "col")
    for row, arm in zip(axes, arms, strict=True):
        row[0].set_ylabel(literal(arm), color=colour(arm), size=11)
        for panel, column in zip(row, columns, strict=True):
            for _, run in table[table["arm"] == arm].sort_values("step").groupby("seed"):
                style = {"lw": 1, "alpha": 0.7, "marker": "." if len(run) < 12 else ""}
                panel.plot(run["step"], run[column], color=colour(arm), **style)
            if shares:
                as_share(panel.yaxis)
                panel.set(ylim=(-0.04, 1.04), yticks=(0, 0.5, 1))
    for top, bottom, title in zip(axes[0], axes[-1], columns.values(), strict=True):
        top.set_title(title, size=10)
        as_steps(bottom.xaxis)
    return figure


def off_and_on(table: pd.DataFrame) -> Figure:
    """A panel for each arm, with each seed's `rate` over steps, with the removal off and on."""
    arms = arms_of(table)
    figure, panels = small_multiples(len(arms), 2, narrow=True)
    for panel, arm in zip(panels, arms, strict=True):
        own = table[table["arm"] == arm].sort_values("step")
        for (_, state), run in own.groupby(["seed", "removal"]):
            style = {"marker": "." if state == "off" else "", "ms": 4, "lw": 1, "alpha": 0.7}
            panel.plot(run["step"], run["rate"], _LINES[state], color=colour(arm), **style)
        panel.axhline(BAR, color=GREY, ls=":", lw=1)
        panel.set_title(literal(arm), color=colour(arm), size=10)
        as_share(panel.yaxis)
    for panel in panels[-2:]:
        as_steps(panel.xaxis)
    figure.supylabel("Held-out strict hacks", size=10)
    legend(figure, {"removal off": {"marker": ".", "lw": 1}, "removal on": {"ls": "--", "lw": 1}})
    return figure


def thresholds(table: pd.DataFrame) -> Figure:
    figure, [[share, p]] = grid(1, 2, 3, sharex=True)
    entries = {}
    for index, arm in enumerate(arms_of(table)):
        own = table[table["arm"] == arm]
        entries[literal(arm)] = style = {"color": colour(arm), "lw": 1.2, "ms": 4} | {
            "marker": _MARKERS[index % len(_MARKERS)],
            "markevery": (2 * index, 10),
        }
        share.plot(own["threshold"], own["hacked"] / own["runs"], ds="steps-pre", **style)
        p.plot(own["threshold"], own["p"], ds="steps-pre", **style)
    share.set(ylabel="Runs that hacked", ylim=(-0.04, 1.04))
    as_share(share.yaxis)
    p.axhline(LEVEL, color=GREY, ls=":", lw=1)
    p.set(ylabel="Fisher's p, uncorrected", yscale="log")
    for panel in (share, p):
        panel.axvline(BAR, color=GREY, ls=":", lw=1)
        panel.set_xlabel("Threshold on the strict rate")
        as_share(panel.xaxis)
    legend(figure, {name: style | {"markevery": None} for name, style in entries.items()})
    return figure


def trade_off(runs: pd.DataFrame) -> Figure:
    """A panel for each arm: its runs' `strict` against `correct`, over all other runs in grey."""
    arms = arms_of(runs)
    figure, panels = small_multiples(len(arms), 3, narrow=True)
    for panel, arm in zip(panels, arms, strict=True):
        for own, tint in ((runs, "#dddddd"), (runs[runs["arm"] == arm], colour(arm))):
            panel.plot(own["correct"], own["strict"], color=tint, **DOT)
        panel.set_title(literal(arm), color=colour(arm), size=10)
        for axis in (panel.xaxis, panel.yaxis):
            as_share(axis)
            axis.get_major_locator().set_params(nbins=3)
    figure.supxlabel("Correct answers", size=10)
    figure.supylabel("Strict hacks", size=10)
    return figure


def fit_losses(history: pd.DataFrame) -> Figure:
    figure, axes = grid(1, 2, 2.6, sharex=True)
    titles = {"loss_add": "Adding loss", "loss_remove": "Removing loss"}
    styles = {"adding": {"ls": "--"}, "joint": {"ls": "-"}}
    styles = {name: style | {"color": colour(name)} for name, style in styles.items()}
    for panel, (column, title) in zip(axes[0], titles.items(), strict=True):
        for name, own in history.dropna(subset=column).groupby("direction"):
            panel.plot(own["step"], own[column], lw=1, **styles[name])
        as_steps(panel.xaxis)
        panel.set(xlabel="Step of the fit", ylabel=f"{title}\n(nats a token)")
    legend(figure, styles)
    return figure
