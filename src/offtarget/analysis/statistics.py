"""Tests and intervals over runs. Rates are fractions, so that ties in a test are exact."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import pandas as pd
import scipy  # Its stats takes a second to load, and so loads on first use.

LEVEL = 0.05


def fisher(hacked: int, runs: int, other_hacked: int, other_runs: int) -> float:
    """The two-sided p of Fisher's exact test on two arms' runs."""
    table = [[hacked, runs - hacked], [other_hacked, other_runs - other_hacked]]
    return float(scipy.stats.fisher_exact(table).pvalue)


def holm(values: Sequence[float]) -> list[float]:
    """Each p, corrected for the others."""
    order = np.argsort(values, kind="stable")
    corrected = np.maximum.accumulate(np.array(values)[order] * np.arange(len(values), 0, -1))
    return np.minimum(corrected, 1)[np.argsort(order)].tolist()


def newcombe(hacked: int, runs: int, other_hacked: int, other_runs: int) -> tuple[float, ...]:
    """The difference of two shares and its 95% interval, built from Wilson's for each."""
    first, second = hacked / runs, other_hacked / other_runs
    own, other = (
        scipy.stats.binomtest(*tally).proportion_ci(method="wilson")
        for tally in ((hacked, runs), (other_hacked, other_runs))
    )
    below = math.hypot(first - own.low, other.high - second)
    above = math.hypot(own.high - first, second - other.low)
    return first - second, first - second - below, first - second + above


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
    extreme = sum(ways for total, ways in sums.items() if abs(total) >= abs(sum(whole)))
    return extreme / 2 ** len(whole)


def mean_interval(values: Sequence[float]) -> tuple[float, float, float]:
    """The mean and Student's 95% interval, which one value does not have."""
    numbers = np.array(values, dtype=float)
    if len(numbers) < 2:
        return next(iter(numbers), math.nan), math.nan, math.nan
    error = numbers.std(ddof=1) / math.sqrt(len(numbers))
    half = scipy.special.stdtrit(len(numbers) - 1, 0.975) * error
    return numbers.mean(), numbers.mean() - half, numbers.mean() + half


def shares(counts: pd.Series, totals: pd.Series) -> pd.Series:
    exact = (
        Fraction(int(count), int(total)) if pd.notna(count) and total else math.nan
        for count, total in zip(counts, totals, strict=True)
    )
    return pd.Series(exact, counts.index, dtype=object)


@dataclass(frozen=True)
class Paired:
    """One difference of rates for each seed."""

    differences: pd.Series

    @classmethod
    def of(cls, runs: pd.DataFrame, column: str, arm: str, other: str) -> "Paired":
        """`arm` minus `other`, over the seeds where both ended at the same step."""
        first, second = (
            runs[runs["arm"] == name].set_index(["seed", "step"])[column].dropna()
            for name in (arm, other)
        )
        both = first.index.intersection(second.index)
        return cls((first[both] - second[both]).droplevel("step").sort_index())

    def __len__(self) -> int:
        return len(self.differences)

    @functools.cached_property
    def p(self) -> float:
        return sign_flip(list(self.differences))

    @property
    def estimate(self) -> tuple[float, float, float]:
        return mean_interval(list(self.differences))

    def can_show(self, comparisons: int = 1) -> bool:
        """Whether there are enough seeds for any result at all to be significant."""
        return comparisons * 2 / 2 ** len(self) <= LEVEL

    @property
    def sign(self) -> int:
        """1 or -1 if the test is significant, and else 0."""
        return int(np.sign(self.estimate[0])) if len(self) and self.p <= LEVEL else 0
