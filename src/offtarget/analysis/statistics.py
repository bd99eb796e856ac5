"""Tests and intervals over runs.

statsmodels takes a second to load, so each function that needs it imports it.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy  # Its stats takes a second to load, and so loads on first use.

LEVEL = 0.05
EXACT_PAIRS, RESAMPLES = 40, 19_999


def fisher(hacked: int, runs: int, other_hacked: int, other_runs: int) -> float:
    """The two-sided p of Fisher's exact test on two arms' runs."""
    table = [[hacked, runs - hacked], [other_hacked, other_runs - other_hacked]]
    return float(scipy.stats.fisher_exact(table).pvalue)


def log_rank(times: Sequence[float], ended: Sequence[bool], groups: Sequence[str]) -> float:
    """The p of the log-rank test between groups. A time that has not `ended` is censored.

    It is 1 if nothing tells the groups apart, as when no run has ended.
    """
    from statsmodels.duration.survfunc import survdiff

    try:
        return float(survdiff(np.array(times), np.array(ended, dtype=int), np.array(groups))[1])
    except np.linalg.LinAlgError:  # The statistic's variance is 0.
        return 1.0


def holm(values: Sequence[float]) -> list[float]:
    """Each p, corrected for the others."""
    from statsmodels.stats.multitest import multipletests

    return multipletests(values, method="holm")[1].tolist() if len(values) else []


def fewest_seeds(tests: int) -> int:
    """The fewest seeds on which one of so many sign-flip tests can pass Holm's correction."""
    # On n seeds the least p is 2 / 2**n, and the correction multiplies it by the number of tests.
    return math.ceil(math.log2(2 * tests / LEVEL))


def newcombe(hacked: int, runs: int, other_hacked: int, other_runs: int) -> tuple[float, ...]:
    """The difference of two shares and its 95% interval, built from Wilson's for each."""
    from statsmodels.stats.proportion import confint_proportions_2indep

    low, high = confint_proportions_2indep(hacked, runs, other_hacked, other_runs, method="newcomb")
    return hacked / runs - other_hacked / other_runs, float(low), float(high)


def sign_flip(differences: Sequence[float]) -> float:
    """The two-sided p: the share of all choices of signs whose sum is at least as large.

    It is exact up to `EXACT_PAIRS` differences other than 0, and beyond that a seeded estimate.
    """
    values = np.sort([float(value) for value in differences if value])
    if len(values) > EXACT_PAIRS:
        test = scipy.stats.permutation_test(
            [values],
            lambda signed, axis: np.abs(signed.sum(axis)).round(12),
            permutation_type="samples",
            alternative="greater",
            n_resamples=RESAMPLES,
            batch=500,
            rng=0,
        )
        return float(test.pvalue)
    # SciPy's exact test visits every choice, which takes minutes at 22 pairs. Two halves need not.
    first, second = _signed_sums(values[::2]), _signed_sums(values[1::2])
    least = abs(values.sum()) - 1e-12 * np.abs(values).sum()  # A tie may be off by rounding.
    below = np.searchsorted(second, -least - first, side="right").sum()
    return min(1.0, 2 * int(below) / 2 ** len(values))


def _signed_sums(values: np.ndarray) -> np.ndarray:
    """The sum of the values under every choice of signs, in order."""
    sums = np.zeros(1)
    for value in values:
        sums = np.concatenate([sums - value, sums + value])
    return np.sort(sums)


def mean_interval(values: Sequence[float]) -> tuple[float, float, float]:
    """The mean and Student's 95% interval, which one value does not have."""
    numbers = np.array(values, dtype=float)
    if len(numbers) < 2:
        return next(iter(numbers), math.nan), math.nan, math.nan
    half = scipy.stats.t.isf(LEVEL / 2, len(numbers) - 1) * scipy.stats.sem(numbers)
    return numbers.mean(), numbers.mean() - half, numbers.mean() + half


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
        """The mean difference, and the ends of its 95% interval."""
        return mean_interval(list(self.differences))

    @property
    def row(self) -> dict[str, float]:
        """The estimate and the test, as a row of a table."""
        mean, low, high = self.estimate
        return {"seeds": len(self), "mean": mean, "low": low, "high": high, "p": self.p}

    @property
    def sign(self) -> int:
        """1 or -1 if the test is significant, and else 0."""
        return int(np.sign(self.estimate[0])) if len(self) and self.p <= LEVEL else 0
