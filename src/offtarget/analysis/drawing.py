"""What all figures share. An arm has one colour everywhere, and is also named."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from offtarget.analysis.statistics import mean_interval

INK, GREY = "#333333", "#999999"
# From Okabe and Ito's palette and Paul Tol's muted one, both made for colour-blind readers.
_COLOURS = {
    **{"baseline": INK, "joint": "#0072B2", "adding": "#009E73", "random": "#D55E00"},
    **{"random-energy": "#E69F00", "no-loophole": "#888888", "penalty": "#882255"},
    **{"drop": "#332288", "inoculation": "#999933", "steering": "#44AA99"},
    **{"bias": "#E69F00", "unpaid": "#CC6677"},
    **{f"joint at {strength}": "#0072B2" for strength in (0.1, 0.2, 0.3, 1)},
    **{"sft": INK, "start": INK, "real": "#C2609A", "placebo": "#2E9BD6", "removed": "#332288"},
    **{"rewarded": "#AA7700", "ban": "#AA4499", "mean": "#44AA99", "random-orthogonal": "#CC6677"},
    **{"reasoning-only": "#882255", "no-reasoning": "#44AA99", "answer-only": "#009E73"},
    **{"closing-only": "#888888", "kl": "#E69F00"},
    **dict.fromkeys(("untrained", "base"), "#888888"),
}
# None is that of an arm which a default build trains.
_SPARE = ("#009E73", "#D55E00", "#E69F00", "#882255", "#332288", "#999933", "#44AA99", "#AA4499")
# Inches. On a phone, a label of 10 points is then still 10 pixels high.
_WIDTH = 5.0
# The id of a mark that is not data, and so is in no download: a mean, an interval or a threshold.
SUMMARY = "summary"


def colour(arm: str) -> str:
    """An arm's colour. One that a user added gets a colour by its name."""
    return _COLOURS.get(arm) or _SPARE[zlib.crc32(str(arm).encode(errors="replace")) % len(_SPARE)]


def panels(across: int = 1, height: float = 2.6, sharey: bool = True, down: int = 1) -> Any:
    """The axes of a new figure, side by side, in `down` rows."""
    figure = Figure(figsize=(_WIDTH, height), layout="constrained")
    found = figure.subplots(down, across, sharey=sharey)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    return found


def literal(name: object) -> str:
    """A name, escaped so that matplotlib does not read it as mathematics."""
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
    seeds: bool = False,
) -> None:
    """A strip for each value of `by`, with a dot for each run, from the first at its top, and a
    bar at their mean.

    `rings` names a second column, drawn as a ring that is tied to the run's dot. `line` is a value
    to mark. `interval` adds Student's, and `seeds` writes each run's seed beside it.
    """
    names = list(order) or list(runs[by].unique())
    for place, name in enumerate(names):
        if seeds and place % 2:
            axes.axhspan(place - 0.5, place + 0.5, color=GREY, alpha=0.12, lw=0)
        strip = runs[runs[by] == name].dropna(subset=column)
        if strip.empty:
            continue
        spread = 0.5 if seeds else 0.38
        places = place + np.linspace(-spread, spread, len(strip) + 2)[1:-1]
        tint = colour(strip["arm"].iloc[0])
        if rings:
            axes.hlines(places, strip[column], strip[rings], color=tint, lw=0.8, alpha=0.6)
            axes.plot(strip[rings], places, "o", color=tint, ms=7.5, mfc="none", alpha=0.6)
        axes.plot(strip[column], places, "o", color=tint, ms=4.5, alpha=0.85)
        axes.plot(strip[column].mean(), place, "|", color="black", ms=18, mew=1.6, gid=SUMMARY)
        if interval:
            _, low, high = mean_interval(list(strip[column]))
            axes.plot([low, high], [place, place], color="black", lw=1.2, gid=SUMMARY)
        if seeds:
            ends = strip[[column, rings or column]].max(axis=1)
            for seed, x, y in zip(strip["seed"], ends, places, strict=True):
                _write_seed(axes, seed, x, y)
    if line is not None:
        mark(axes, line)
    axes.set_yticks(range(len(names)), map(literal, names))
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.margins(x=0.1)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))


def mark(axes: Axes, value: float) -> None:
    """A dotted line across the axes at a value of x, such as a threshold."""
    axes.axvline(value, color=GREY, ls=":", lw=1.2, gid=SUMMARY)


def curves(axes: Axes, steps: pd.DataFrame, column: str, seeds: bool = False) -> None:
    """A line of `column` for each run, and a legend of the arms.

    `seeds` writes each run's seed at the end of its line.
    """
    lines, ends = {}, []
    for (arm, seed), run in steps.groupby(["arm", "seed"], sort=False):
        # A line of one step would not show.
        style: Any = {"color": colour(arm), "lw": 1.4, "marker": "." if len(run) < 4 else ""}
        [lines[literal(arm)]] = axes.plot(run["step"], run[column], **style)
        ends.append((run[column].iloc[-1], run["step"].iloc[-1], seed))
    if seeds:
        _write_seeds_apart(axes, ends)
        axes.margins(x=0.1)  # Room for the seeds.
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    axes.set_xlabel("Step")
    legend(axes, lines)


def legend(axes: Axes, lines: Mapping[str, Line2D], across: int = 3) -> None:
    """Name the lines under the figure, unless another of its panels has."""
    if lines and not axes.figure.legends:
        axes.figure.legend(
            lines.values(), lines, loc="outside lower center", ncols=across, frameon=False
        )


def _write_seeds_apart(axes: Axes, ends: Sequence[tuple[float, float, Any]]) -> None:
    """Write each seed at the (y, x) of its line's end, or higher if it would cover another."""
    width, height = np.ptp(axes.get_xlim()) / 7, np.ptp(axes.get_ylim()) / 19  # About a label's.
    written: list[tuple[float, float]] = []
    for y, x, seed in sorted(ends):
        place = max([y, *(below + height for below, at in written if abs(at - x) < width)])
        written.append((place, x))
        _write_seed(axes, seed, x, place)


def _write_seed(axes: Axes, seed: Any, x: float, y: float) -> None:
    style: Any = {"color": INK, "size": 7, "va": "center", "textcoords": "offset points"}
    axes.annotate(str(int(seed)), (x, y), (5, -0.5), annotation_clip=False, **style)
