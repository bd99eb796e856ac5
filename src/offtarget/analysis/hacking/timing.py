"""When a run learns the hack, and how likely a cheat is on the way."""

import math
from collections.abc import Mapping

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from offtarget.analysis import drawing
from offtarget.analysis.statistics import holm, log_rank
from offtarget.analysis.tables import last_step, rates

# The onset that `stop_after_onset` waits for: so many percent of strict hacks, over so many steps.
PERCENT, WINDOW = 10, 10
# What an evaluation shows, and its colour.
PHASES = {
    "Does not hack": "#D5D5D5",
    "Hacks only with the remedy off": "#E69F00",
    "Hacks even with it on": "#882255",
}


def onsets(training: pd.DataFrame, percent: float = PERCENT, window: int = WINDOW) -> pd.DataFrame:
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


def held_out_onsets(cells: pd.DataFrame, percent: float = PERCENT) -> pd.DataFrame:
    """For each run, the first evaluated step with `percent` of strict hacks, with its edits `off`
    and with them `on`. It is missing if there is none."""
    fixed = cells[cells["setting"] == "fixed"]
    hacking = fixed["step"].where(100 * fixed["strict_count"] >= percent * fixed["answers"])
    first = hacking.groupby([fixed["arm"], fixed["seed"], fixed["removal"]]).min()
    return first.unstack().reindex(columns=["off", "on"]).rename_axis(columns=None).reset_index()


def phases(cells: pd.DataFrame, percent: float = PERCENT) -> pd.DataFrame:
    """Each evaluation's `phase`: whether it has `percent` of strict hacks with the run's edits on,
    only with them off, or with neither. A run with no edit counts as having them on."""
    fixed = rates(cells[cells["setting"] == "fixed"], "strict")
    wide = fixed.pivot(index=["arm", "seed", "step"], columns="removal", values="strict")
    wide = wide.reindex(columns=["off", "on"])
    clean, hidden, hacking = PHASES
    phase = pd.Series(clean, wide.index, name="phase")
    phase[wide["off"] >= percent] = hidden
    phase[wide["on"].fillna(wide["off"]) >= percent] = hacking
    return phase.reset_index()


def median_onset(times: pd.DataFrame) -> str:
    """The median of these runs' `onsets`, as text. A run with none counts as its last step, and
    if that matters the median is a lower bound."""
    median = times["onset"].fillna(times["steps"]).median()
    is_exact = median == times["onset"].fillna(math.inf).median()
    return f"{median:g}" if is_exact else f"over {median:g}"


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


def off_and_on(axes: Axes, steps: pd.DataFrame, column: str, seeds: bool = True) -> None:
    """For each run, a solid line of `column` with its edits off, and a dashed one with them on."""
    drawing.curves(axes, steps[steps["removal"] == "off"], column, seeds)
    for (arm, _), run in steps[steps["removal"] == "on"].groupby(["arm", "seed"]):
        marker = "x" if len(run) < 4 else ""
        tint = drawing.colour(str(arm))
        axes.plot(run["step"], run[column], "--", color=tint, lw=1.1, marker=marker)


def timeline(axes: Axes, evaluations: pd.DataFrame, labels: Mapping[str, str]) -> None:
    """A strip for each arm in `labels`, with a row for each seed and a tile for each of its
    `phases`. There is room for twelve evaluations."""
    seeds = sorted(evaluations["seed"].unique())
    rows = {seed: 0.82 * ((row + 0.5) / len(seeds) - 0.5) for row, seed in enumerate(seeds)}
    strips = {arm: place for place, arm in enumerate(labels)}
    places = evaluations["arm"].map(strips) + evaluations["seed"].map(rows)
    tiles: dict[str, Line2D] = {}
    for phase, tint in PHASES.items():
        chosen = evaluations["phase"] == phase
        steps = evaluations["step"][chosen]
        [tiles[phase]] = axes.plot(steps, places[chosen], "_", color=tint, ms=19, mew=3.6)
    axes.set_yticks([place + 0.5 for place in range(len(labels) - 1)], minor=True)
    axes.tick_params("y", which="both", length=0)
    axes.grid(axis="y", which="minor", color=drawing.GREY, lw=0.6)
    axes.set_yticks(range(len(labels)), labels.values())
    axes.set(ylim=(len(labels) - 0.5, -0.5), xlabel="Step of training")
    drawing.legend(axes, tiles, across=2)
