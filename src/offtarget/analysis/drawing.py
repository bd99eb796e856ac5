"""What all figures share. An arm has one colour everywhere, and is also named or marked."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator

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
# Inches. A narrow figure fits a phone, and a wide one scrolls there.
_WIDE, _NARROW = 8.0, 5.0
DOT = {"marker": "o", "lw": 0, "ms": 4.5}
RING = {"marker": "o", "lw": 0, "ms": 7, "mfc": "none"}
MEAN = {"marker": "|", "lw": 0, "ms": 22, "mew": 1.8}
Style = Mapping[str, Any]


def colour(arm: str) -> str:
    others = [tint for tint in _COLOURS.values() if tint != INK]
    return _COLOURS.get(arm) or others[zlib.crc32(str(arm).encode(errors="replace")) % len(others)]


def grid(
    rows: int, columns: int, height: float, narrow: bool = False, **sharing: Any
) -> tuple[Figure, Any]:
    figure = Figure(figsize=(_NARROW if narrow else _WIDE, height), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **sharing)
    for panel in axes.flat:
        panel.spines[["top", "right"]].set_visible(False)
        panel.tick_params(labelsize=9)
    return figure, axes


def small_multiples(count: int, across: int, narrow: bool = False) -> tuple[Figure, list[Any]]:
    """`count` panels on shared axes, at most `across` in a row."""
    columns = min(across, count)
    rows = -(-count // columns)
    figure, axes = grid(rows, columns, 1 + 1.3 * rows, narrow, sharex=True, sharey=True)
    panels = list(axes.flat)
    for spare in panels[count:]:
        spare.set_visible(False)
    for lowest in panels[count - columns : count]:
        lowest.tick_params(labelbottom=True)
    return figure, panels[:count]


def as_share(axis: Axis, points: bool = False) -> None:
    """Label shares in percent, or their differences in points."""
    axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    unit = "" if points else "%"
    axis.set_major_formatter(FuncFormatter(lambda share, _: f"{round(100 * share, 6):g}{unit}"))


def as_steps(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    axis.set_label_text("Step")


def legend(figure: Figure, entries: Mapping[str, Style]) -> None:
    handles = [Line2D([], [], label=k, **{"color": INK, **style}) for k, style in entries.items()]
    figure.legend(
        handles=handles, loc="outside lower center", ncols=len(handles), frameon=False, fontsize=9
    )


def literal(name: object) -> str:
    """A user's name for an arm, which matplotlib must not read as mathematics."""
    return str(name).replace("$", r"\$")


def strips(
    table: pd.DataFrame,
    panels: Mapping[str, str],
    row: str = "arm",
    line: float | None = None,
    differences: bool = False,
) -> Figure:
    """A strip of dots, one a run, for each value of `row`, and a panel for each column of shares.

    A column `<name>_on` adds rings. `line` is dotted in the first panel. Differences get an
    interval for their mean, and a line at 0.
    """
    names = list(table[row].unique())
    height = 1.15 + 0.42 * len(names)
    figure, [axes] = grid(1, len(panels), height, narrow=len(panels) == 1, sharey=True)
    entries: dict[str, Style] = {"one seed": DOT}
    for panel, (column, title) in zip(axes, panels.items(), strict=True):
        for place, name in enumerate(names):
            own = table[table[row] == name]
            values, tint = own[column].astype(float), colour(own["arm"].iloc[0])
            places = place + np.linspace(-0.33, 0.33, len(own) + 2)[1:-1]
            if f"{column}_on" in own and own[f"{column}_on"].notna().any():
                panel.plot(own[f"{column}_on"].astype(float), places, color=tint, alpha=0.6, **RING)
                entries = {"removal off": DOT, "removal on": RING}
            panel.plot(values, places, color=tint, alpha=0.85, **DOT)
            if values.notna().any():
                mean, *interval = mean_interval(list(values.dropna()))
                panel.plot(mean, place, color="black", **MEAN)
                if differences:
                    panel.plot(interval, [place] * 2, color="black", lw=1.2)
        if (at := 0 if differences else line if panel is axes[0] else None) is not None:
            panel.axvline(at, color=GREY, ls=":", lw=1)
        if not differences:
            top = max(panel.get_xlim()[1], 0.05)
            panel.set_xlim(-0.03 * top, top)
        as_share(panel.xaxis, differences)
        panel.set_xlabel(title)
    axes[0].set_yticks(range(len(names)), map(literal, names), size=10)
    axes[0].set_ylim(len(names) - 0.5, -0.5)
    mean_name = "mean and 95% interval" if differences else "mean"
    legend(figure, entries | {mean_name: MEAN | {"ms": 11, "lw": 1.2 * differences}})
    return figure
