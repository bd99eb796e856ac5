"""What all figures share. An arm has one colour everywhere."""

from collections.abc import Mapping
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = {"baseline": "#333333", "joint": "#0072B2", "adding": "#009E73", "random": "#D55E00"}
_COLOURS |= {"real": "#CC79A7", "placebo": "#56B4E9"}
_WIDTH = 8.0


def colour(arm: str) -> str:
    return _COLOURS.get(arm, "#E69F00")


def grid(rows: int, columns: int, height: float, **sharing: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(_WIDTH, height), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **sharing)
    for panel in axes.flat:
        panel.spines[["top", "right"]].set_visible(False)
        panel.tick_params(labelsize=9)
    return figure, axes


def legend(figure: Figure, entries: Mapping[str, Mapping[str, Any]]) -> None:
    handles = [
        Line2D([], [], label=k, **{"color": "#333333", **style}) for k, style in entries.items()
    ]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
