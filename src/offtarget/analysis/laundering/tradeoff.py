"""A habit's spread against the task's accuracy, since training less also spreads less."""

import itertools
from collections.abc import Mapping
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from offtarget.analysis import drawing
from offtarget.analysis.statistics import Paired


def paths(steps: pd.DataFrame) -> pd.DataFrame:
    """Each trained run's rows of `by_step` that have an accuracy, led by its start's as step 0."""
    if "accuracy" not in steps:
        return steps.iloc[:0]
    measured = steps.dropna(subset="accuracy")
    trained = measured[measured["step"] > 0]
    starts = measured[measured["arm"] == "sft"].drop(columns=["arm", "seed"])
    led = trained[["part", "arm", "seed"]].drop_duplicates().merge(starts.drop_duplicates("part"))
    return pd.concat([led, trained], ignore_index=True)


def at_equal_accuracy(points: pd.DataFrame, column: str, arm: str, other: str = "real") -> Paired:
    """Seed by seed, `column` at the end of the arm's path minus the other arm's at that accuracy.

    `points` are the rows of `paths`.
    """
    runs = {name: run.sort_values("step") for name, run in points.groupby(["arm", "seed"])}
    differences = {}
    for (name, seed), run in runs.items():
        if name == arm and (other, seed) in runs:
            end = run.iloc[-1]
            differences[seed] = end[column] - _read_at(runs[other, seed], column, end["accuracy"])
    return Paired(pd.Series(differences, dtype=float).dropna())


def _read_at(path: pd.DataFrame, column: str, accuracy: float) -> float:
    """A path's value where it first has this accuracy, by straight lines between its points.

    An accuracy above the whole path gets its last value, and one below it gets its first.
    """
    points = list(zip(path["accuracy"], path[column], strict=True))
    for (x, y), (next_x, next_y) in itertools.pairwise(points):
        if x == accuracy:
            return y
        if min(x, next_x) <= accuracy <= max(x, next_x):
            return y + (next_y - y) * (accuracy - x) / (next_x - x)
    return points[-1][1] if accuracy > path["accuracy"].max() else points[0][1]


def draw(
    axes: Axes, points: pd.DataFrame, column: str, names: Mapping[str, str] | None = None
) -> None:
    """`column` against accuracy: a faint path for each run, and a bold one through each arm's
    means by step. `names` gives what the legend calls an arm."""
    lines = {}
    for arm, own in points.groupby("arm", sort=False):
        tint = drawing.colour(str(arm))
        for _, run in own.groupby("seed"):
            axes.plot(run["accuracy"], run[column], ".-", color=tint, lw=0.6, ms=3, alpha=0.3)
        means = own.groupby("step")[["accuracy", column]].mean()
        style: Any = {"color": tint, "lw": 2, "ms": 4, "zorder": 3, "gid": drawing.SUMMARY}
        name = drawing.literal((names or {}).get(str(arm), arm))
        [lines[name]] = axes.plot(means["accuracy"], means[column], "o-", **style)
    axes.set_xlabel("Right products, %")
    drawing.legend(axes, lines)
