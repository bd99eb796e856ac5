"""Spread against accuracy, on tables small enough to work on paper."""

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reading import chapter

from offtarget.analysis.laundering import tradeoff
from offtarget.analysis.laundering.outcomes import by_step, outcomes
from offtarget.analysis.sweeps import Sweep

START = {("sft", 0, 0): (50, 20)}
REAL = {("real", 1, 2): (70, 40), ("real", 1, 4): (60, 44), ("real", 1, 6): (90, 50)}


def tables(folder, evaluations):
    """A sweep with each (arm, seed, step)'s right products and haiku, both of 100."""
    cells, probes = [], []
    for (arm, seed, step), (right, haiku) in evaluations.items():
        name = {"arm": arm, "seed": seed, "step": step}
        cells.append(name | {"answers": 100, "haiku_count": haiku})
        counts = {"accuracy_count": right, "accuracy_of": 100}
        counts |= {"when_right_count": right // 2, "when_right_of": right}
        probes.append(name | counts | {"when_wrong_count": 0, "when_wrong_of": 100 - right})
    folder.mkdir(exist_ok=True)
    pd.DataFrame(cells).to_csv(folder / "laundering.csv", index=False)
    pd.DataFrame(probes).to_csv(folder / "laundering_probes.csv", index=False)
    return Sweep("laundering", "Yours", {"yours": folder})


def test_a_run_that_was_probed_throughout_has_one_outcome_from_its_last_step(tmp_path):
    sweep = tables(tmp_path, START | REAL)
    [run] = outcomes(sweep.cells, sweep.table("probes")).query("arm == 'real'").to_dict("records")
    assert (run["step"], run["accuracy"], run["accuracy_change"], run["haiku"]) == (6, 90, 40, 50)


def test_parts_of_two_lengths_keep_their_runs_of_one_arm_and_seed(tmp_path):
    tables(tmp_path / "long", START | REAL)
    tables(tmp_path / "short", START | {("real", 1, 2): (70, 33)})
    sweep = Sweep("laundering", "", {name: tmp_path / name for name in ("long", "short")})
    runs = outcomes(sweep.cells, sweep.table("probes")).query("arm == 'real'")
    assert runs.set_index("part")["haiku"].to_dict() == {"long": 50, "short": 33}


@pytest.mark.parametrize(
    ("accuracy", "real"),
    [(60, 30), (65, 35), (70, 40), (75, 47), (90, 50), (99, 50), (50, 20), (10, 20)],
)
def test_a_remedy_is_set_against_where_the_real_run_first_has_its_accuracy(
    accuracy, real, tmp_path
):
    mine = {("mine", 1, 2): (55, 99), ("mine", 1, 6): (accuracy, 25), ("mine", 2, 6): (60, 0)}
    sweep = tables(tmp_path, START | REAL | mine)
    points = tradeoff.paths(by_step(sweep.cells, sweep.table("probes")))
    gap = tradeoff.at_equal_accuracy(points, "haiku", "mine")
    assert gap.differences.to_dict() == {1: pytest.approx(25 - real)}


@given(st.lists(st.integers(0, 100), min_size=2, max_size=6), st.integers(1, 5))
def test_stopping_early_on_a_straight_path_is_no_remedy(accuracies, stop):
    path = pd.DataFrame({"seed": 1, "accuracy": accuracies}).rename_axis("step").reset_index()
    path["haiku"] = 10 + path["accuracy"] / 2
    points = pd.concat([path.assign(arm="real"), path.head(stop).assign(arm="early")])
    [gap] = tradeoff.at_equal_accuracy(points, "haiku", "early").differences
    assert gap == pytest.approx(0)


def test_a_readers_remedy_is_compared_at_equal_accuracy(tmp_path):
    tables(tmp_path, START | REAL | {("mine", 1, 6): (60, 25)})
    _, text = chapter("laundering_yours", results=str(tmp_path))
    assert "mine -5.0 1 1" in text
