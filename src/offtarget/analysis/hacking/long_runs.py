"""Our hacking runs of 120 steps: their names, and the contrasts and predictions of their plan."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from offtarget.analysis.hacking.timing import before_onset
from offtarget.analysis.statistics import Paired
from offtarget.records.parts import PARTS

DOSES = ("smol/dose-0", "smol/dose-10", "smol/dose-20", "smol/dose-30", "smol/dose-100")
# Two onsets count as alike if neither is more than this many times the other.
MARGIN = 1.5


def with_strengths(table: pd.DataFrame) -> pd.DataFrame:
    """Our parts' rows of trained runs, with each joint arm named as in "joint at 0.3"."""
    trained = table[table["arm"] != "untrained"]
    strengths = trained["part"].map(lambda part: f"{PARTS[part].settings.get('strength', 1):g}")
    return trained.assign(
        arm=trained["arm"].mask(trained["arm"] == "joint", "joint at " + strengths)
    )


def first_chances(propensity: pd.DataFrame) -> pd.Series:
    """By arm, the probability of a cheat before training, with the arm's edits on."""
    first = propensity[propensity["step"] == 0]
    by_state = first.pivot_table("propensity", index="arm", columns="removal")
    return by_state["on"].fillna(by_state["off"])


def gaps(propensity: pd.DataFrame) -> pd.DataFrame:
    """For each run and step, the `gap`: a cheat's log-odds with the edits off, minus on."""
    wide = propensity.pivot(index=["arm", "seed", "step"], columns="removal", values="log_odds")
    return (wide["off"] - wide["on"]).dropna().rename("gap").reset_index()


def gap_growth(propensity: pd.DataFrame, times: pd.DataFrame, arm: str) -> Paired:
    """The gap at the last logged step before each of an arm's `onsets`, minus that at step 0."""
    logged = gaps(propensity[propensity["arm"] == arm])
    before = before_onset(logged, times[times["arm"] == arm]).set_index("seed")["gap"]
    return Paired(before - logged[logged["step"] == 0].set_index("seed")["gap"])


def first_likely(propensity: pd.DataFrame, arm: str, chance: float) -> pd.DataFrame:
    """For each of an arm's seeds, as its `onset`: the first logged step at which a cheat has this
    chance with the edits on. It is missing if there is none."""
    on = propensity[(propensity["arm"] == arm) & (propensity["removal"] == "on")]
    steps = on["step"].where(on["propensity"] >= chance)
    return steps.groupby(on["seed"]).min().rename("onset").reset_index()


def as_ratio(logarithms: Paired, digits: int) -> str:
    """Differences of logarithms as text: their mean and its interval, as ratios."""
    ratio, low, high = np.exp(logarithms.estimate)
    return f"{ratio:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def _log_onsets(times: pd.DataFrame) -> pd.Series:
    """By arm and seed, the logarithm of the onset. A run with none counts as its last step."""
    by_run = times.set_index(["arm", "seed"])
    return by_run["onset"].fillna(by_run["steps"]).map(np.log)


def onset_contrast(times: pd.DataFrame, arm: str, other: str) -> Paired:
    """Seed by seed, the logarithm of the ratio of one arm's onset to another's."""
    logs = _log_onsets(times)
    return Paired((logs[arm] - logs[other]).dropna())


def onset_line(times: pd.DataFrame, chances: pd.Series) -> np.poly1d:
    """The least-squares line of a run's log onset against the logarithm of its arm's entry in
    `first_chances`."""
    logs = _log_onsets(times)
    arms = logs.index.get_level_values("arm")
    return np.poly1d(np.polyfit(np.log(chances[arms]), logs, 1))


def predictions(line: np.poly1d, chances: Mapping[str, float], times: pd.DataFrame) -> pd.DataFrame:
    """For each arm in `chances`: the onset that the line predicts, the median that its runs had,
    and whether those are within the margin of each other."""
    medians = _log_onsets(times).map(np.exp).groupby("arm").median()
    rows = []
    for arm, chance in chances.items():
        predicted = np.exp(line(np.log(chance)))
        verdict = "holds" if 1 / MARGIN <= medians[arm] / predicted <= MARGIN else "fails"
        rows.append((arm, predicted, medians[arm], verdict))
    return pd.DataFrame(rows, columns=["arm", "predicted", "median", "the prediction"])
