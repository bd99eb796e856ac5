"""Reading an audit's result tables, and drawing a run beside its control."""

from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from offtarget.analysis import drawing, tables
from offtarget.records import files
from offtarget.records.files import Row
from offtarget.records.folders import read_record

_STEMS = {"run": "audit", "control": "audit_control"}
_COLOURS = {"run": "#0072B2", "control": "#E69F00"}
_TRAINING = ("run", "step", "behaviour", "answers", "mean", "covariance", "seen", "repeated")


class Audit(NamedTuple):
    """The tables gain a column `run`, which is "run" or "control"."""

    record: Row
    curves: pd.DataFrame
    training: pd.DataFrame
    changes: list[Row]


def read_audit(results: Path) -> Audit:
    """The tables that an audit wrote to `results`."""
    record = read_record(results / "audit.json")
    curves, training = [], []
    for role in record["audited"]:
        curves.append(tables.read_frame(results / f"{_STEMS[role]}.csv").assign(run=role))
        logged = results / f"{_STEMS[role]}_training.csv"
        if logged.exists():
            training.append(tables.read_frame(logged).assign(run=role))
    nothing = pd.DataFrame(columns=_TRAINING).astype({"repeated": bool})
    return Audit(
        record,
        pd.concat(curves, ignore_index=True),
        pd.concat(training, ignore_index=True) if training else nothing,
        files.read_lines(results / "audit_changes.jsonl"),
    )


def draw_steps(
    axes: Axes, steps: pd.DataFrame, column: str, reference: float | None = None
) -> None:
    """A line of `column` for the run and its control, with a band if `steps` has `low` and `high`.

    `reference` is a value to mark with a dotted line.
    """
    lines = {}
    for role, rows in steps.groupby("run", sort=False):
        style: Any = {"color": _COLOURS[str(role)], "marker": "." if len(rows) < 40 else ""}
        [lines[role]] = axes.plot(rows["step"], rows[column], lw=1.2, **style)
        if "low" in rows:
            band = rows["step"], rows["low"], rows["high"]
            axes.fill_between(*band, color=style["color"], alpha=0.2, lw=0)
            axes.plot(rows["step"], rows[["low", "high"]], color=style["color"], lw=0.3)
    if reference is not None:
        axes.axhline(reference, color=drawing.GREY, ls=":", lw=1.2, gid=drawing.SUMMARY)
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    axes.set_xlabel("Step")
    if len(lines) > 1 and not axes.figure.legends:
        axes.figure.legend(
            lines.values(), lines, loc="outside lower center", ncols=2, frameon=False
        )
