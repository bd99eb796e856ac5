"""How many seeds or pairs a planned study needs, and what they cost on a GPU."""

import bisect
import functools
import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy

from offtarget import resources, seeds
from offtarget.analysis.statistics import LEVEL
from offtarget.errors import OfftargetError
from offtarget.records.files import Row

MOST = 500
SIMULATIONS, _FLIPS = 4000, 2048
# Each study's published number of steps, and its row of the benchmark.
_RUNS = {"hacking": (200, "step"), "laundering": (14, "laundering_step")}


def fisher_power(runs: int, rate: float, other_rate: float, alpha: float = LEVEL) -> float:
    """The exact chance that Fisher's test gives p <= alpha with `runs` an arm at these rates."""
    counts = np.arange(runs + 1)
    ways = scipy.stats.binom.logpmf(counts, runs, 0.5)
    first, second = (scipy.stats.binom.pmf(counts, runs, each) for each in (rate, other_rate))
    power = 0.0
    for total in range(2 * runs + 1):
        splits = counts[max(0, total - runs) : total + 1]
        null = scipy.special.softmax(ways[splits] + ways[total - splits])
        # With equal arms the null is symmetric, so p is twice the nearer tail.
        p = 2 * np.minimum(null.cumsum(), null[::-1].cumsum()[::-1])
        power += (first[splits] * second[total - splits])[p <= alpha * (1 + 1e-9)].sum()
    return float(power)


def pair_power(pairs: int, effect: float, deviation: float, alpha: float = LEVEL) -> float:
    """The simulated chance that the sign-flip test gives p <= alpha, for normal differences.

    The test is exact up to 12 pairs, and beyond them takes a random sample of the signs.
    """
    noise = seeds.generator("power").standard_normal((pairs, SIMULATIONS))
    differences = effect + deviation * noise
    if 2 ** (pairs - 1) <= _FLIPS:
        signs = np.array([(1, *rest) for rest in itertools.product((1, -1), repeat=pairs - 1)])
    else:
        signs = seeds.generator("signs").choice((1, -1), (_FLIPS, pairs))
        signs[0] = 1
    sums = signs.astype("float32") @ differences.astype("float32")
    np.abs(sums, out=sums)
    as_large = (sums >= sums[0]).sum(0, dtype="int16")
    return float((as_large / len(signs) <= alpha).mean())


@dataclass(frozen=True)
class Design:
    """A planned study. `power` takes the seeds of one arm, and `arms` counts all that are run."""

    study: str
    power: Callable[[int], float]
    arms: int

    @classmethod
    def of_rates(
        cls, rate: float, other_rate: float, comparisons: int = 1, alpha: float = LEVEL
    ) -> "Design":
        """Fisher's test on two arms whose runs hack at these rates."""
        level = alpha / comparisons
        power = functools.cache(lambda runs: fisher_power(runs, rate, other_rate, level))
        return cls("hacking", power, comparisons + 1)

    @classmethod
    def of_pairs(
        cls, effect: float, deviation: float, comparisons: int = 1, alpha: float = LEVEL
    ) -> "Design":
        """The sign-flip test on differences with this mean and standard deviation."""
        level = alpha / comparisons
        if level < 5 / _FLIPS:
            raise OfftargetError("the simulation cannot resolve a level that low: raise --alpha")
        power = functools.cache(lambda pairs: pair_power(pairs, effect, deviation, level))
        return cls("laundering", power, comparisons + 1)

    def needed(self, target: float) -> int | None:
        """The fewest seeds that reach the target, if `MOST` do."""
        sizes = range(1, MOST + 1)
        # A large study is the dearest to work out, so first find a bound by doubling.
        bound = 8
        while bound < MOST and self.power(bound) < target:
            bound = min(2 * bound, MOST)
        found = bisect.bisect_left(
            sizes, True, hi=bound, key=lambda size: self.power(size) >= target
        )
        if found == MOST:
            return None
        # The power of an exact test does not rise evenly, so a smaller size may reach it too.
        return next(n for n in sizes[found * 4 // 5 : found + 1] if self.power(n) >= target)

    def rows(
        self, sizes: Collection[int], steps: int | None = None, seconds: float | None = None
    ) -> list[Row]:
        """For each number of seeds, the power and the GPU hours of all arms' training steps."""
        hours = (steps or _RUNS[self.study][0]) * (seconds or self.step["seconds"]) / 3600
        return [
            {"seeds": n, "power": self.power(n), "gpu_hours": n * self.arms * hours}
            for n in sorted(sizes)
        ]

    @functools.cached_property
    def step(self) -> Row:
        """The benchmark's fastest row for a step of this study, with the study's `steps`."""
        steps, name = _RUNS[self.study]
        table = pd.read_csv(resources.BENCHMARKS)
        timed = table[(table["name"] == name) & ~table["device"].str.endswith("toy size")]
        return {"steps": steps, **timed.loc[timed["seconds"].idxmin()].to_dict()}
