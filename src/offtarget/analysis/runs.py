"""For any study's table: each run's outcome, the test over runs, and a dot for each run."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from offtarget.analysis import drawing
from offtarget.analysis.statistics import Paired, holm


def final(
    table: pd.DataFrame,
    column: str,
    per: str = "",
    where: Mapping[str, str] | None = None,
    by: Sequence[str] = (),
) -> pd.DataFrame:
    """One row a run, at its last step. Its `outcome` is `column`, over `per` if that is named."""
    for name, value in (where or {}).items():
        table = table[table[name] == value]
    run = [*by, "arm", "seed"]
    last = table[table["step"] == table.groupby(run, dropna=False)["step"].transform("max")]
    runs = last[[*run, "step"]].assign(outcome=last[column] / (last[per] if per else 1))
    runs.attrs["name"] = f"{column} / {per}" if per else column
    return runs.reset_index(drop=True)


def paired_tests(runs: pd.DataFrame, versus: Mapping[str, str]) -> pd.DataFrame:
    """Each arm minus the one that it is `versus`, seed by seed: the mean, Student's 95% interval,
    and the sign-flip test's p, as it is and with Holm's correction."""
    pairs = {(a, b): Paired.of(runs, "outcome", a, b) for a, b in versus.items() if b}
    rows = [(*arms, len(own), *own.estimate, own.p) for arms, own in pairs.items() if len(own)]
    tests = pd.DataFrame(rows, columns=["arm", "versus", "seeds", "mean", "low", "high", "p"])
    return tests.assign(p_holm=holm(list(tests["p"])))


def dots(runs: pd.DataFrame, by: Sequence[str] = ()) -> Figure:
    """A strip for each arm at each value of `by`: a dot for every run's `outcome`, and the mean."""
    strips = list(runs.groupby(["arm", *by], sort=False, dropna=False))
    strips.sort(key=lambda strip: list(runs["arm"].unique()).index(strip[0][0]))
    figure, [[panel]] = drawing.grid(1, 1, 1.1 + 0.36 * len(strips), narrow=not by)
    names = []
    for place, ((arm, *values), own) in enumerate(strips):
        places = place + np.linspace(-0.3, 0.3, len(own) + 2)[1:-1]
        panel.plot(own["outcome"], places, color=drawing.colour(arm), **drawing.DOT)
        panel.plot(own["outcome"].mean(), place, color="black", **drawing.MEAN)
        names.append(", ".join([arm, *(f"{k}={v}" for k, v in zip(by, values, strict=True))]))
    panel.set_yticks(range(len(names)), map(drawing.literal, names))
    panel.set(ylim=(len(names) - 0.5, -0.5), xlabel=drawing.literal(runs.attrs.get("name", "")))
    drawing.legend(figure, {"one seed": drawing.DOT, "mean": drawing.MEAN | {"ms": 11}})
    return figure


def curves(training: pd.DataFrame, column: str) -> Figure:
    """A line for each run, over its steps."""
    figure, [[panel]] = drawing.grid(1, 1, 3, narrow=True)
    for (arm, _), own in training.groupby(["arm", "seed"]):
        panel.plot(own["step"], own[column], color=drawing.colour(arm), lw=1, alpha=0.8)
    drawing.as_steps(panel.xaxis)
    panel.set_ylabel(drawing.literal(column))
    arms = training["arm"].unique()
    drawing.legend(figure, {drawing.literal(arm): {"color": drawing.colour(arm)} for arm in arms})
    return figure
