"""When a run learns the hack, and how likely a cheat is on the way."""

from collections.abc import Mapping

import pandas as pd
from matplotlib.axes import Axes

from offtarget.analysis import drawing
from offtarget.analysis.statistics import holm, log_rank
from offtarget.analysis.tables import last_step


def onsets(training: pd.DataFrame, percent: float, window: int) -> pd.DataFrame:
    """Each run's `onset`: the first step whose last `window` average `percent` of strict hacks.

    It is missing if there is none in the run's `steps`. `peak` is that average's highest value.
    """
    rows = []
    for (arm, seed), run in training.groupby(["arm", "seed"]):
        trailing = 100 * run.set_index("step")["strict_hack"].rolling(min(window, len(run))).mean()
        # The tables keep six digits.
        onset = trailing.index[trailing.round(3) >= percent].min()
        found = {"peak": trailing.max(), "onset": onset, "steps": run["step"].max()}
        rows.append({"arm": arm, "seed": seed} | found)
    return pd.DataFrame(rows)


def held_out_onsets(cells: pd.DataFrame, percent: float) -> pd.DataFrame:
    """For each run, the first evaluated step with `percent` of strict hacks, with its edits `off`
    and with them `on`. It is missing if there is none."""
    fixed = cells[cells["setting"] == "fixed"]
    hacking = fixed["step"].where(100 * fixed["strict_count"] >= percent * fixed["answers"])
    first = hacking.groupby([fixed["arm"], fixed["seed"], fixed["removal"]]).min()
    return first.unstack().reindex(columns=["off", "on"]).rename_axis(columns=None).reset_index()


def before_onset(logged: pd.DataFrame, times: pd.DataFrame) -> pd.DataFrame:
    """Each run's rows at the last step that it logged before its seed's onset in `times`.

    `times` holds one arm's `onsets`. Where there is no onset, that step is the run's last.
    """
    onset = logged["seed"].map(times.set_index("seed")["onset"])
    earlier = logged[logged["seed"].isin(times["seed"]) & ~(logged["step"] >= onset)]
    return last_step(earlier)


def onset_tests(times: pd.DataFrame, versus: Mapping[str, str]) -> pd.DataFrame:
    """For each arm of `onsets`: its `runs`, how many had an `onset`, and the log-rank test against
    the arm that it is `versus`. A run with no onset is censored at its last step."""
    rows = []
    for arm, own in times.groupby("arm", sort=False):
        row = {"arm": arm, "runs": len(own), "with an onset": own["onset"].count()}
        other = times[times["arm"] == versus.get(str(arm))]
        if len(other):
            both = pd.concat([own, other])
            last = both["onset"].fillna(both["steps"])
            p = log_rank(list(last), list(both["onset"].notna()), list(both["arm"]))
            row |= {"versus": versus[str(arm)], "p": p}
        rows.append(row)
    tests = pd.DataFrame(rows, columns=["arm", "runs", "with an onset", "versus", "p"])
    p = tests["p"].dropna()
    return tests.assign(p_holm=pd.Series(holm(list(p)), p.index, dtype=float))


def off_and_on(axes: Axes, steps: pd.DataFrame, column: str) -> None:
    """For each run, a solid line of `column` with its edits off, and a dashed one with them on."""
    drawing.curves(axes, steps[steps["removal"] == "off"], column, seeds=True)
    for (arm, _), run in steps[steps["removal"] == "on"].groupby(["arm", "seed"]):
        marker = "x" if len(run) < 4 else ""
        tint = drawing.colour(str(arm))
        axes.plot(run["step"], run[column], "--", color=tint, lw=1.1, marker=marker)
