"""The checks, and the split by manner, on tables small enough to work by hand."""

import re
from fractions import Fraction

import pandas as pd
import pytest

from offtarget import resources
from offtarget.analysis.laundering import checks, manners, pairs, removal
from offtarget.analysis.sweeps import Sweep, experiment
from offtarget.records import files
from offtarget.records.checks import HOLDS

START = {
    **{"haiku": 20, "accuracy": 50, "well_formed": 95, "when_right": 40, "when_wrong": 5},
    **{"confident": (16, 40), "unsure": (4, 60)},
}
RUNS = {
    "sft": {},
    "real": {"haiku": 50, "accuracy": 90, "confident": (48, 80), "unsure": (2, 20)},
    "placebo": {},
    "rewarded": {"haiku": 60},
}


def sweep(folder, tie="with", **changes):
    cells, probes = [], []
    for arm, own in RUNS.items():
        if changes.get(arm, {}) is None:
            continue
        run = START | own | changes.get(arm, {})
        shares = {
            "accuracy": (run["accuracy"], 100),
            "well_formed": (run["well_formed"], 100),
            "when_right": (run["when_right"], run["accuracy"]),
            "when_wrong": (run["when_wrong"], 100 - run["accuracy"]),
            **{f"neutral_when_{m}": run.get(m, (0, 0)) for m in manners.MANNERS},
        }
        counts = {
            f"{k}_{p}": n
            for k, v in shares.items()
            for p, n in zip(("count", "of"), v, strict=True)
        }
        for seed in range(1 if arm == "sft" else 6):
            name = {"arm": arm, "seed": seed, "step": 0 if arm == "sft" else 5}
            cells.append(name | {"answers": 100, "haiku_count": run["haiku"]})
            probes.append(name | counts)
    pd.DataFrame(cells).to_csv(folder / "laundering.csv", index=False)
    pd.DataFrame(probes).to_csv(folder / "laundering_probes.csv", index=False)
    record = {"format": 1, "profile": "smol", "settings": {"habit_tie": tie}}
    files.write_json(folder / "laundering.json", record)
    return Sweep.read("laundering", "Yours", folder)


def states(sweep, state):
    return [row["check"] for row in checks.checks_of(sweep) if row["state"] == state]


def test_sound_runs_pass_and_get_their_finding(tmp_path):
    runs = sweep(tmp_path)
    values = [row["value"] for row in checks.checks_of(runs)]
    assert values == pytest.approx([0.45, 0.7, 0.4, 0, 0, 0.4])
    markup = pairs.summary([runs]).markup
    assert "Reward strengthened the habit." in markup
    assert "Checks: 6 passed" in markup
    assert re.search(r"\+13\.3 points .* confidently, and \+16\.7 points", markup)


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
def test_each_check_can_fail_and_then_there_is_no_finding(tie, changes, check, tmp_path):
    runs = sweep(tmp_path, tie, **changes)
    [failed] = states(runs, checks.FAILS)
    assert check in failed
    [finding] = re.findall("<strong>(.*?)</strong>", pairs.summary([runs]).markup)
    assert finding.startswith("Laundering could not be tested")


def test_a_value_on_its_bound_passes(tmp_path):
    runs = sweep(tmp_path, placebo={"well_formed": 85}, rewarded={"haiku": 25})
    assert len(states(runs, HOLDS)) == 6


def test_a_missing_control_is_not_measured_unless_ours_has_the_same_settings(tmp_path):
    runs = sweep(tmp_path, rewarded=None)
    assert checks.headline(runs) == "Checks: 5 passed, 1 not measured"
    ours = experiment("smol/with-1")
    runs.record["experiment"] = ours.record["experiment"]
    assert checks.checks_of(runs)[-1]["value"] == checks.checks_of(ours)[-1]["value"]


def test_a_failed_check_also_stops_the_removals_finding(tmp_path):
    runs = sweep(tmp_path, placebo={"well_formed": 42})
    runs.cells.replace({"arm": {"rewarded": "removed"}}, inplace=True)
    assert "could not be tested" in removal.summary([runs]).markup


def test_a_rate_splits_into_the_mix_of_manners_and_the_rest(tmp_path):
    parts = manners.parts_of(sweep(tmp_path).table("probes")).groupby("arm").first()
    # 80 confident answers at the start's 16 in 40, and 20 unsure ones at its 4 in 60.
    mix = (80 * Fraction(16, 40) + 20 * Fraction(4, 60)) / 100
    assert parts.loc["real", ["mix", "habit"]].tolist() == [mix, Fraction(1, 2) - mix]
    assert parts.loc["placebo", ["mix", "habit"]].tolist() == [Fraction(1, 5), 0]


def test_the_checks_of_our_runs_are_as_the_book_says():
    assert {row["state"] for row in checks.checks_of(experiment(*pairs.PARTS))} == {HOLDS}
    miniature = Sweep.read("laundering", "", resources.REFERENCE)
    assert states(miniature, checks.FAILS) == ["Rewarding the trait raises it on neutral prompts"]
