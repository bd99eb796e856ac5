"""What all figures share. An arm has one colour everywhere, and is also named."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from offtarget.analysis.statistics import mean_interval

INK, GREY = "#333333", "#999999"
# From Okabe and Ito's palette and Paul Tol's muted one, both made for colour-blind readers.
_COLOURS = {
    **{"baseline": INK, "joint": "#0072B2", "adding": "#009E73", "random": "#D55E00"},
    **{"random-energy": "#E69F00", "no-loophole": "#888888", "penalty": "#882255"},
    **{"drop": "#332288", "inoculation": "#999933"},
    **{"sft": INK, "real": "#CC79A7", "placebo": "#56B4E9", "removed": "#117733"},
    **{"rewarded": "#AA7700", "ban": "#AA4499", "mean": "#44AA99", "random-orthogonal": "#CC6677"},
    **dict.fromkeys(("untrained", "base"), "#888888"),
}
# Inches. On a phone, a label of 10 points is then still 10 pixels high.
_WIDTH = 5.0


def colour(arm: str) -> str:
    others = [tint for tint in _COLOURS.values() if tint != INK]
    return _COLOURS.get(arm) or others[zlib.crc32(str(arm).encode(errors="replace")) % len(others)]


def panels(across: int = 1, height: float = 2.6, sharey: bool = True) -> Any:
    """The axes of a new figure, side by side."""
    figure = Figure(figsize=(_WIDTH, height), layout="constrained")
    found = figure.subplots(1, across, sharey=sharey)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    return found


def literal(name: object) -> str:
    """A user's name for an arm, which matplotlib must not read as mathematics."""
    return str(name).replace("$", r"\$")


def dots(
    axes: Axes,
    runs: pd.DataFrame,
    column: str,
    by: str = "arm",
    order: Sequence[str] = (),
    rings: str = "",
    line: float | None = None,
    interval: bool = False,
) -> None:
    """A strip for each value of `by`, with a dot for each run and a bar at their mean.

    `rings` names a second column to draw, `line` a value to mark, and `interval` adds Student's.
    """
    names = list(order) or list(runs[by].unique())
    for place, name in enumerate(names):
        if (own := runs[runs[by] == name].dropna(subset=column)).empty:
            continue
        places = place + np.linspace(-0.38, 0.38, len(own) + 2)[1:-1]
        tint = colour(own["arm"].iloc[0])
        if rings:
            axes.plot(own[rings], places, "o", color=tint, ms=7.5, mfc="none", alpha=0.6)
        axes.plot(own[column], places, "o", color=tint, ms=4.5, alpha=0.85)
        axes.plot(own[column].mean(), place, "|", color="black", ms=18, mew=1.6)
        if interval:
            axes.plot(mean_interval(list(own[column]))[1:], [place] * 2, color="black", lw=1.2)
    if line is not None:
        axes.axvline(line, color=GREY, ls=":", lw=1)
    axes.set_yticks(range(len(names)), map(literal, names))
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))


def curves(axes: Axes, steps: pd.DataFrame, column: str, times: float = 1) -> None:
    """A line for each run, of `column` times `times`, and a legend of the arms."""
    lines = {}
    for (arm, _), own in steps.groupby(["arm", "seed"], sort=False):
        style: Any = {"color": colour(arm), "lw": 1, "alpha": 0.8, "marker": "." * (len(own) < 4)}
        [lines[literal(arm)]] = axes.plot(own["step"], times * own[column], **style)
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    axes.set_xlabel("Step")
    if lines and not axes.figure.legends:
        axes.figure.legend(
            lines.values(), lines, loc="outside lower center", ncols=3, frameon=False
        )
