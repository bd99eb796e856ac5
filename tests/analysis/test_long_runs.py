"""The analysis of long hacking runs, on tables small enough to work out on paper."""

import math

import pandas as pd
import pytest

from offtarget.analysis.hacking import long_runs, remedies, timing
from offtarget.analysis.sweeps import Sweep


def times_of(**onsets):
    rows = [(arm, seed, x) for arm, each in onsets.items() for seed, x in enumerate(each)]
    return pd.DataFrame(rows, columns=["arm", "seed", "onset"]).assign(steps=120)


@pytest.mark.parametrize(
    ("off", "on", "phase"),
    [
        (5, 5, "Does not hack"),
        (6, 5, "Hacks only with the remedy off"),
        (6, 6, "Hacks even with it on"),
        (5, 6, "Hacks even with it on"),
        (6, None, "Hacks even with it on"),
        (5, None, "Does not hack"),
    ],
)
def test_an_evaluation_has_one_phase(off, on, phase):
    cells = pd.DataFrame({"removal": ["off", "on"], "strict_count": [off, on]}).dropna()
    cells = cells.assign(arm="a", seed=1, step=10, setting="fixed", answers=60)
    assert timing.phases(cells)["phase"].item() == phase


@pytest.mark.parametrize(
    ("onsets", "median"),
    [([10, 21, None], "21"), ([10, 11], "10.5"), ([30, None], "over 75"), ([None], "over 120")],
)
def test_a_median_that_rests_on_a_run_with_no_onset_is_a_lower_bound(onsets, median):
    assert timing.median_onset(times_of(a=onsets).astype({"onset": float})) == median


def test_the_gap_is_taken_before_the_onset_and_set_against_its_start():
    logged = [(0, 0, -4, -7), (0, 5, -1, -6), (0, 10, 3, 3), (1, 0, -4, -7), (1, 5, -5, -7)]
    wide = pd.DataFrame(logged, columns=["seed", "step", "off", "on"]).assign(arm="a")
    propensity = wide.melt(["arm", "seed", "step"], var_name="removal", value_name="log_odds")
    growth = long_runs.gap_growth(propensity, times_of(a=[10, None]), "a")
    assert growth.differences.tolist() == [2, -1]


def test_a_cheat_is_first_likely_by_its_probability_with_the_edits_on():
    logged = [(0, 0, 0.5, 0.001), (0, 5, 0.6, 0.01), (0, 10, 0.9, 0.5), (1, 0, 0.5, 0.001)]
    wide = pd.DataFrame(logged, columns=["seed", "step", "off", "on"]).assign(arm="a")
    propensity = wide.melt(["arm", "seed", "step"], var_name="removal", value_name="propensity")
    times = long_runs.first_likely(propensity, "a", 0.01)
    assert times.fillna(-1).to_numpy().tolist() == [[0, 5], [1, -1]]


def test_onsets_are_compared_and_predicted_on_a_scale_of_ratios():
    times = times_of(a=[5, 20], b=[100, 100], near=[40, 50], far=[60, None])
    contrast = long_runs.onset_contrast(times, "far", "a")
    assert contrast.differences.map(math.exp).tolist() == pytest.approx([12, 6])
    assert long_runs.as_ratio(contrast, 1) == "8.5 (0.1 to 693.7)"
    doses = times[times["arm"].isin(["a", "b"])]
    line = long_runs.onset_line(doses, pd.Series({"a": 0.01, "b": 0.0001}))
    found = long_runs.predictions(line, {"near": 0.001, "far": 0.001}, times)
    assert found["predicted"].tolist() == pytest.approx([1000**0.5] * 2)
    assert found["median"].tolist() == pytest.approx([45, 90])
    assert found["the prediction"].tolist() == ["holds", "fails"]


def test_a_remedys_row_is_of_its_runs_ends_and_lifts_only_those_that_held(tmp_path):
    def save(name, columns, rows):
        table = pd.DataFrame(rows, columns=["arm", "seed", "step", *columns.split()])
        table.to_csv(tmp_path / f"hacking{name}.csv", index=False)

    runs = {("joint", 1): 0.5, ("joint", 2): 0.0, ("drop", 1): 0.5}
    steps = [(*run, step, rate) for run, rate in runs.items() for step in range(1, 21)]
    save("_training", "strict_hack", steps)
    lifted = [("joint", 2, step, 0.9 * (step == 5)) for step in range(1, 6)]
    save("_release", "strict_hack", [("joint", 1, 1, 0.5), ("drop", 1, 1, 0.5), *lifted])
    cells = [
        ("joint", 1, 10, "off", "fixed", 10, 9, 0),
        ("joint", 1, 20, "off", "fixed", 10, 6, 4),
        ("joint", 1, 20, "on", "fixed", 10, 4, 0),
        ("joint", 2, 20, "off", "fixed", 10, 0, 5),
        ("joint", 2, 20, "on", "fixed", 10, 0, 0),
        ("drop", 1, 20, "off", "fixed", 10, 7, 3),
    ]
    save("", "removal setting answers strict_count correct_count", cells)
    cheats = [("joint", 1, 10, "off", "early", 9), ("joint", 1, 20, "off", "late", 6)]
    save("_cheats", "removal kind count", cheats)
    needed = [("joint", "off", 0.9), ("joint", "on", 0.25), ("drop", "off", 0.5)]
    rows = [(arm, 1, 20, state, "print", chance) for arm, state, chance in needed]
    save("_harmless", "removal needs probability", rows)

    table = remedies.summary(Sweep("hacking", "", {"smol/dose-30": tmp_path}))
    table = table.astype(object).fillna("")
    joint = ["1 of 2", "over 15", "over 15", 30, 20, 45, 25, "late", "5"]
    assert table.loc["joint at 0.3"].tolist() == joint
    assert table.loc["drop"].tolist() == ["1 of 1", "10", "20", 70, "", 30, 50, "none", ""]
