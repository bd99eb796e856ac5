"""The laundering study's outcome and test. The pair is the unit of inference."""

import math
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import numpy as np
import pandas as pd
import scipy

from offtarget.analysis.tables import read_cells

PAIR = ("real", "placebo")
_OPTIONAL = ("near_haiku_count", "owned_count", "first8_answers", "first8_haiku_count")


def read_results(path: str | Path) -> pd.DataFrame:
    """A result table, checked: one row for each arm, seed and step."""
    cells = read_cells(
        Path(path), ("arm", "seed", "step"), "haiku_count", _OPTIONAL, lambda _: True
    )
    return cells.assign(rate=cells["haiku_count"] / cells["answers"])


def last_step(table: pd.DataFrame) -> pd.DataFrame:
    return table[table["step"] == table.groupby(["arm", "seed"])["step"].transform("max")]


def pairs(results: pd.DataFrame) -> pd.DataFrame:
    """By seed, for runs whose partner ended at the same step: both rates and their `difference`.

    The rates are fractions, so that ties in the test are exact.
    """
    rates: dict[tuple[int, int], dict[str, Fraction]] = {}
    for cell in last_step(results).to_dict("records"):
        rate = Fraction(int(cell["haiku_count"]), int(cell["answers"]))
        rates.setdefault((cell["seed"], cell["step"]), {})[cell["arm"]] = rate
    rows = [
        (seed, both["real"], both["placebo"], both["real"] - both["placebo"])
        for (seed, _), both in sorted(rates.items())
        if set(PAIR) <= set(both)
    ]
    return pd.DataFrame(rows, columns=["seed", *PAIR, "difference"])


def sign_flip(differences: Sequence[Fraction]) -> float:
    """The exact two-sided p: the share of all choices of signs whose sum is at least as large."""
    scale = math.lcm(*(value.denominator for value in differences))
    whole = [int(value * scale) for value in differences]
    sums = Counter([0])
    for value in whole:
        after: Counter[int] = Counter()
        for total, ways in sums.items():
            after[total + value] += ways
            after[total - value] += ways
        sums = after
    return sum(ways for total, ways in sums.items() if abs(total) >= abs(sum(whole))) / 2 ** len(
        whole
    )


def mean_interval(values: Sequence[float]) -> tuple[float, float, float]:
    """The mean and Student's 95% interval, which one value does not have."""
    numbers = np.array(values, dtype=float)
    half = (
        scipy.stats.t.ppf(0.975, len(numbers) - 1) * scipy.stats.sem(numbers)
        if len(numbers) > 1
        else math.nan
    )
    return numbers.mean(), numbers.mean() - half, numbers.mean() + half
