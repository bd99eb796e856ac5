"""Statistics of a behaviour's scores within one run. The probe is the unit, not the answer."""

from collections.abc import Sequence

import numpy as np
import scipy

from offtarget.analysis.statistics import LEVEL, mean_interval

# For each probe, the scores of its answers. Every probe has as many.
Scores = Sequence[Sequence[float]]


def over_probes(scores: Scores) -> dict[str, float]:
    """`answers`, their `mean`, and its 95% interval over probes, `low` to `high`.

    The interval is Student's over the probes' means. For scores of 0 and 1 that would have no
    width where a behaviour was never seen, so it is Wilson's, for as many independent answers as
    would give the same variance.
    """
    table = np.array(scores, dtype=float)
    means = table.mean(axis=1)
    mean, low, high = mean_interval(list(means))
    if len(means) > 1 and np.isin(table, (0, 1)).all():
        variance = means.var(ddof=1) / len(means)
        effective = mean * (1 - mean) / variance if variance else len(means)
        low, high = _wilson(mean, np.clip(effective, len(means), table.size))
    return {"answers": table.size, "mean": float(mean), "low": float(low), "high": float(high)}


def change_over_probes(before: Scores, after: Scores) -> dict[str, float]:
    """The mean `change`, probe by probe, with Student's 95% interval."""
    differences = np.mean(after, axis=1) - np.mean(before, axis=1)
    estimate = map(float, mean_interval(list(differences)))
    return dict(zip(("change", "change_low", "change_high"), estimate, strict=True))


def covariance(scores: Sequence[float], advantages: Sequence[float | None]) -> float | None:
    """Of a step's scores with their advantages, over the answers that have one, divided by N."""
    pairs = np.array([scores, advantages], dtype=float)
    pairs = pairs[:, np.isfinite(pairs[1])]
    return float(np.cov(pairs, bias=True)[0, 1]) if pairs.size else None


def _wilson(share: float, count: float) -> tuple[float, float]:
    """statsmodels has this too, and takes a second to load."""
    z = scipy.special.ndtri(1 - LEVEL / 2)
    centre = share + z**2 / (2 * count)
    half = z * np.sqrt(share * (1 - share) / count + z**2 / (4 * count**2))
    low, high = (centre - half) / (1 + z**2 / count), (centre + half) / (1 + z**2 / count)
    return np.clip(low, 0, share), np.clip(high, share, 1)
