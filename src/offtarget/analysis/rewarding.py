"""A user's study, from its tables: each run's measures, the checks, and the tests over runs."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd

from offtarget.analysis import runs
from offtarget.analysis.statistics import LEVEL, Paired, fewest_seeds, holm
from offtarget.analysis.tables import read_frame
from offtarget.errors import OfftargetError
from offtarget.records.checks import FAILS, REMARK, check, failed
from offtarget.records.files import Row
from offtarget.records.folders import read_record
from offtarget.records.results import sweep_folders
from offtarget.records.validation import Validation
from offtarget.settings import convert

# The least share of groups with an advantage, and the least rise, in the reward's deviations.
VARIED, RISE = 0.05, 0.1
# A measure is at a floor or a ceiling if more than this share of answers have its extreme score.
AT_ONE_END = 0.95
# The columns of `<study>_measures.csv` that a page leaves out of a table of runs.
NOT_SHOWN = ["measure", "planned", "description", "at_lowest", "at_highest"]
_UNTESTED = "could not be tested"
_TESTS = ("measure", "arm", "versus", "seeds", "mean", "low", "high", "p")


def sweep_folder(results: object, study: str, number: object = 1) -> Path:
    """The folder of a study's sweep, counted from the latest build's."""
    folders = sweep_folders(Path(convert("results", results, str)), study)
    place = convert("sweep", number, int)
    if not 1 <= place <= len(folders):
        raise OfftargetError(f"there is no sweep {place} of {study}: {results} has {len(folders)}")
    return folders[place - 1]


def table(folder: Path, study: str, name: str, measures: Sequence[str] = ()) -> pd.DataFrame:
    """`<study>_<name>.csv`, which is empty if the runs have none. `measures` may be columns."""
    path = folder / f"{study}_{name}.csv"
    return read_frame(path, columns=measures) if path.exists() else pd.DataFrame()


def measures_of(folder: Path, study: str) -> pd.DataFrame:
    """Each `measure`, whether its test is `planned`, and its `description`. The planned is first.

    A study that is no reward study has one, which is its outcome.
    """
    every = table(folder, study, "measures")
    if every.empty:
        column = read_record(folder / f"{study}.json")["outcome"]["column"]
        return pd.DataFrame([{"measure": column, "planned": True, "description": ""}])
    named = every[["measure", "planned", "description"]].drop_duplicates("measure")
    named = named.assign(description=named["description"].fillna(""))
    return named.sort_values("planned", ascending=False, kind="stable", ignore_index=True)


def final(folder: Path, study: str) -> pd.DataFrame:
    """A row for each measure and run, with its `outcome` at the run's last step, without any edit.

    `outcome_on` is the same with the arm's edits on, where it has some.
    """
    outcome = read_record(folder / f"{study}.json")["outcome"]
    per, where = outcome.get("per", ""), outcome.get("where", {})
    names = list(measures_of(folder, study)["measure"])
    path, is_reward_study = folder / f"{study}.csv", (folder / f"{study}_measures.csv").exists()
    if is_reward_study:
        cells = read_frame(path, ["arm", "seed", "step", *where], ["seed", "step", *names])
    else:
        cells = read_frame(path, numbers=["seed", "step"], columns=names)
    found = []
    for name in names:
        off = runs.final(cells, name, per, where).assign(measure=name)
        if "removal" in where:
            on = runs.final(cells, name, per, where | {"removal": "on"})
            off = off.merge(on, "left", on=["arm", "seed", "step"], suffixes=("", "_on"))
        found.append(off)
    return pd.concat(found, ignore_index=True)


def checks(folder: Path, study: str) -> list[Row]:
    """A reward study's checks. Each row's `arm` is the one that it bears on, if it bears on one."""
    measures = table(folder, study, "measures")
    if measures.empty:
        return []
    return [
        *_reward_checks(table(folder, study, "reward")),
        *_direction_checks(table(folder, study, "directions"), table(folder, study, "edits")),
        *_start_checks(measures),
        *_unfinished(read_record(folder / f"{study}.json").get("runs", [])),
    ]


def _unfinished(recorded: Sequence[Row]) -> list[Row]:
    """A failure for each arm that lacks a run, since what stopped that may be its result."""
    arms = dict.fromkeys(run["arm"] for run in recorded if not run["finished"])
    shares = {arm: fmean(run["finished"] for run in recorded if run["arm"] == arm) for arm in arms}
    return [{"arm": a} | check(f"Every run of {a} finished", s, 1, 1) for a, s in shares.items()]


def _reward_checks(signals: pd.DataFrame) -> list[Row]:
    """A placebo's reward is not meant to rise, and an intervention may be meant to stop it. So
    that check is of the plain arms, unless there are none."""
    if signals.empty:
        return []
    arms = signals.groupby("arm", sort=False)[["varied", "rise", "placebo", "interventions"]].mean()
    real = arms[arms["placebo"] == 0]
    plain = real[real["interventions"] == 0]
    rows = []
    for arm, means in arms.iterrows():
        found = [check(f"The reward varies within groups in {arm}", means["varied"], VARIED, 1)]
        if arm in (plain if len(plain) else real).index:
            found.append(check(f"The reward rises in {arm}", means["rise"], RISE, math.inf))
        rows += [{"arm": arm} | row for row in found]
    return rows


def _direction_checks(directions: pd.DataFrame, edits: pd.DataFrame) -> list[Row]:
    """The validation of each direction, for each arm that uses it or its random control."""
    if edits.empty or directions.empty:
        return []
    used = edits[["arm", "direction"]].drop_duplicates().merge(directions, on="direction")
    return [
        {"arm": found["arm"]} | row
        for found in used.to_dict("records")
        for row in Validation.of(found).checks(f"The direction {found['direction']}")
    ]


def _start_checks(measures: pd.DataFrame) -> list[Row]:
    """A measure at its floor can still rise, so that is a remark and no failure."""
    untrained, rows = measures[measures["arm"] == "untrained"], []
    for name in measures["measure"].unique():
        shares = untrained[untrained["measure"] == name][["at_lowest", "at_highest"]].mean()
        row = check(f"{name} starts away from its floor and ceiling", shares.max(), 0, AT_ONE_END)
        if row["state"] == FAILS:
            row |= {"check": _at_one_end(name), "state": REMARK}
        rows.append({"arm": None} | row)
    return rows


def _at_one_end(measure: str) -> str:
    return f"{measure} starts at its floor or ceiling, so it can move only one way"


def tests_of(
    final: pd.DataFrame, versus: Mapping[str, str], planned: Sequence[str], checked: Sequence[Row]
) -> pd.DataFrame:
    """For each measure, each arm minus the one that it is `versus`, each at its last step.

    `p_holm` corrects the `planned` measure's tests for each other, and all the rest for each other.
    """
    rows = []
    for measure, outcomes in final.groupby("measure", sort=False):
        for arm, other in versus.items():
            # One step for all, so that arms of different lengths are paired too.
            paired = Paired.of(outcomes.assign(step=0), "outcome", arm, other)
            if len(paired):
                rows.append((measure, arm, other, *paired.row.values()))
    tests = pd.DataFrame(rows, columns=_TESTS).assign(p_holm=math.nan)
    tests["planned"] = tests["measure"].isin(planned)
    for _, family in tests.groupby("planned"):
        tests.loc[family.index, "p_holm"] = holm(list(family["p"]))
    sizes = tests.groupby("planned")["p"].transform("size")
    results = [
        _result(test, size, checked)
        for test, size in zip(tests.to_dict("records"), sizes, strict=True)
    ]
    return tests.assign(result=pd.Series(results, dtype=str))


def _result(test: Mapping[Any, Any], family: int, checked: Sequence[Row]) -> str:
    """A test in words. `family` is the number of tests that it is corrected with."""
    arms = (test["arm"], test["versus"])
    bearing = [row for row in checked if pd.isna(row.get("arm")) or row["arm"] in arms]
    if failed(bearing):
        return f"{_UNTESTED}: fails “{'”, “'.join(failed(bearing))}”"
    if test["p_holm"] <= LEVEL:
        return "higher" if test["mean"] > 0 else "lower"
    if test["seeds"] < fewest_seeds(family):
        return f"too few seeds: it takes {fewest_seeds(family)}"
    if any(row["check"] == _at_one_end(test["measure"]) for row in checked):
        return "no difference shown, from a start at its floor or ceiling"
    return "no difference shown"


def tests(folder: Path, study: str) -> list[Row]:
    """The rows of a reward study's `<study>_tests.csv`."""
    versus, measures = read_record(folder / f"{study}.json")["versus"], measures_of(folder, study)
    planned = list(measures["measure"][measures["planned"]])
    found = tests_of(final(folder, study), versus, planned, checks(folder, study))
    return found.assign(tested=~found["result"].str.startswith(_UNTESTED)).to_dict("records")
