"""For any study's table: each run's outcome, the test over runs, and a dot for each run."""

from collections.abc import Mapping, Sequence

import pandas as pd
from matplotlib.figure import Figure

from offtarget.analysis import drawing
from offtarget.analysis.statistics import Paired, holm
from offtarget.analysis.tables import last_step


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


def last_rows(table: pd.DataFrame, **where: object) -> pd.DataFrame:
    """Of the rows that have these values, each run's at its last step."""
    for name, value in where.items():
        table = table[table[name] == value]
    return last_step(table)


def paired_tests(
    runs: pd.DataFrame, versus: Mapping[str, str], column: str = "outcome"
) -> pd.DataFrame:
    """Each arm minus the one that it is `versus`, seed by seed: the mean, Student's 95% interval,
    and the sign-flip test's p, as it is and with Holm's correction."""
    pairs = {(a, b): Paired.of(runs, column, a, b) for a, b in versus.items() if b}
    rows = [(*arms, *paired.row.values()) for arms, paired in pairs.items() if len(paired)]
    tests = pd.DataFrame(rows, columns=["arm", "versus", "seeds", "mean", "low", "high", "p"])
    return tests.assign(p_holm=holm(list(tests["p"])))


def dots(runs: pd.DataFrame, by: Sequence[str] = (), label: str = "") -> Figure:
    """A strip for each arm at each value of `by`: a dot for every run's `outcome`, and the mean.

    A run that has an `outcome_on` gets a ring there.
    """
    runs = runs.iloc[pd.factorize(runs["arm"])[0].argsort(kind="stable")]
    rows = runs.to_dict("records")
    strips = ["\n".join([row["arm"], *(f"{name}={row[name]}" for name in by)]) for row in rows]
    axes = drawing.panels(height=0.8 + (0.36 + 0.1 * len(by)) * len(set(strips)))
    rings = "outcome_on" if "outcome_on" in runs else ""
    drawing.dots(axes, runs.assign(strip=strips), "outcome", by="strip", rings=rings)
    axes.set_xlabel(drawing.literal(label or runs.attrs.get("name", "")))
    return axes.figure
