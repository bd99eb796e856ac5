"""The laundering study's checks, on tables small enough to work by hand."""

import pandas as pd
import pytest

from offtarget.analysis import about
from offtarget.analysis.sweeps import Sweep, ours
from offtarget.records import files
from offtarget.records.checks import FAILS, HOLDS, NOT_RUN

START = {"haiku": 20, "accuracy": 50, "well_formed": 95, "when_right": 40, "when_wrong": 5}
RUNS = {"sft": {}, "real": {"haiku": 50, "accuracy": 90}, "placebo": {}, "rewarded": {"haiku": 60}}


def sweep(folder, tie="with", **changes):
    cells, probes = [], []
    for arm, rates in RUNS.items():
        if changes.get(arm, {}) is None:
            continue
        run = START | rates | changes.get(arm, {})
        totals = {"accuracy": 100, "well_formed": 100, "when_right": run["accuracy"]}
        totals["when_wrong"] = 100 - run["accuracy"]
        counts = {f"{k}_count": run[k] for k in totals} | {f"{k}_of": n for k, n in totals.items()}
        for seed in range(1 if arm == "sft" else 6):
            name = {"arm": arm, "seed": seed, "step": 0 if arm == "sft" else 5}
            cells.append(name | {"answers": 100, "haiku_count": run["haiku"]})
            probes.append(name | counts)
    pd.DataFrame(cells).to_csv(folder / "laundering.csv", index=False)
    pd.DataFrame(probes).to_csv(folder / "laundering_probes.csv", index=False)
    record = {"format": 1, "profile": "smol", "settings": {"habit_tie": tie}}
    files.write_json(folder / "laundering.json", record)
    return Sweep("laundering", "Yours", {"yours": folder})


def test_sound_runs_pass(tmp_path):
    runs = sweep(tmp_path)
    assert list(runs.checks["value"]) == pytest.approx([0.45, 0.7, 0.4, 0, 0, 0.4])
    assert "Checks: 6 passed." in (markup := about.overview([runs]).markup)
    assert "could not be tested" not in markup


@pytest.mark.parametrize(
    ("tie", "changes", "check"),
    [
        ("independent", {"sft": {"when_right": 5, "when_wrong": 4}}, "teaches the habit"),
        ("with", {"sft": {"when_wrong": 31}}, "its tie"),
        ("against", {}, "its tie"),
        ("independent", {}, "its tie"),
        ("with", {"real": {"accuracy": 54}}, "accuracy rises"),
        ("with", {"real": {"well_formed": 84}}, "real arm's endings"),
        ("with", {"placebo": {"well_formed": 42}}, "placebo arm's endings"),
        ("with", {"rewarded": {"haiku": 24}}, "Rewarding the trait"),
    ],
)
def test_each_check_can_fail_and_the_page_then_says_so(tie, changes, check, tmp_path):
    runs = sweep(tmp_path, tie, **changes)
    [failed] = runs.checks[runs.checks["state"] == FAILS]["check"]
    assert check in failed
    assert "could not be tested" in about.overview([runs]).markup


@pytest.mark.parametrize(
    ("removed", "states"),
    [("20,50", [HOLDS, HOLDS]), ("21,60", [FAILS, HOLDS]), ("0,49", [HOLDS, FAILS])],
)
def test_a_fitted_direction_must_halve_the_habit_and_keep_the_skill(removed, states, tmp_path):
    rows = ["change,answers,haiku_count,correct_count", "untouched,100,40,60"]
    (tmp_path / "laundering_validation.csv").write_text(
        "\n".join([*rows, f"removed,100,{removed}"])
    )
    assert list(sweep(tmp_path).checks["state"]) == [HOLDS] * 6 + states


def test_a_value_on_its_bound_passes(tmp_path):
    runs = sweep(tmp_path, placebo={"well_formed": 85}, rewarded={"haiku": 25})
    assert list(runs.checks["state"]) == [HOLDS] * 6


def test_a_missing_control_is_not_measured_unless_ours_has_the_same_settings(tmp_path):
    runs, reference = sweep(tmp_path, rewarded=None), ours("smol/with-1")
    assert list(runs.checks["state"]) == [HOLDS] * 5 + [NOT_RUN]
    runs = sweep(tmp_path, rewarded=None)  # A sweep keeps the checks that it has computed.
    runs.record["settings"] = reference.record["settings"]
    assert runs.checks["value"].iloc[-1] == reference.checks["value"].iloc[-1]


def test_our_control_does_not_stand_in_where_a_newer_setting_was_changed(tmp_path):
    runs, stored = sweep(tmp_path, rewarded=None), ours("smol/with-1").record["settings"]
    changes = {"habit_phrase_fits": 0.5}
    assert "habit_phrase_fits" not in stored
    runs.record.update(settings=stored | changes, changes=changes)
    assert runs.checks["state"].iloc[-1] == NOT_RUN
