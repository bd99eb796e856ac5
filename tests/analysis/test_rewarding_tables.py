"""The tests and checks of a user's study, on tables that are small enough to check by hand."""

import pytest

from offtarget import OfftargetError
from offtarget.analysis import rewarding
from offtarget.pipeline.readers_pages import chapters
from offtarget.records import files
from offtarget.records.results import write_csv

ODD = "=Words, said"
STEPS = {"real": 4, "null": 2, "untrained": 0}


@pytest.fixture
def results(tmp_path):
    """On seven seeds, real is 10.5 + seed over null in two measures, and level in the third."""
    cells, measures, signals = [], [], []
    for arm, step in STEPS.items():
        for seed in range(1, 8):
            run, gain = {"arm": arm, "seed": seed}, (10.5 + seed) * (arm == "real")
            values = {"planned": 1200 + gain, ODD: -gain, "flat": 0.0}
            cells.append(run | {"step": step, "answers": 4} | values | {"removal": "off"})
            for name in values:
                about = {"measure": name, "planned": name == "planned", "description": ""}
                shares = dict.fromkeys(["at_lowest", "at_highest"], 1 if name == "flat" else 0.25)
                measures.append(run | about | shares)
            signal = {"placebo": arm == "null", "interventions": 0, "varied": 1, "rise": gain}
            signals += [run | signal] if step else []
    for ending, rows in {"": cells, "_measures": measures, "_reward": signals}.items():
        write_csv(tmp_path / f"s{ending}.csv", rows)
    outcome = {"column": "planned", "where": {"removal": "off"}}
    record = {"format": 1, "study": "s", "outcome": outcome, "versus": {"real": "null"}}
    files.write_json(tmp_path / "s.json", record)
    return tmp_path


def test_the_outcome_is_tested_alone_and_the_rest_are_corrected_together(results):
    tests = rewarding.tests(results, "s")
    assert [(t["measure"], t["versus"], t["mean"], t["p_holm"], t["result"]) for t in tests] == [
        ("planned", "null", 14.5, 2 / 128, "higher"),
        (ODD, "null", -14.5, 4 / 128, "lower"),
        ("flat", "null", 0, 1, "no difference shown, from a start at its floor or ceiling"),
    ]


def test_a_failed_check_spoils_only_the_comparisons_of_its_arm(results):
    checks = [{"arm": "null", "check": "It varies", "state": "fails"}]
    final = rewarding.final(results, "s").query("measure == 'planned' and seed < 7")
    tests = rewarding.tests_of(final, {"real": "untrained", "null": "real"}, ["planned"], checks)
    assert list(tests["result"]) == [
        "too few seeds: it takes 7",
        "could not be tested: fails “It varies”",
    ]


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace(",", ";").replace("; said", ", said"),
        lambda text: text.replace(",", ";").replace("; said", ", said").replace(".", ","),
        lambda text: "\ufeffMy runs\r\n" + text.replace("\n", "\r\n").replace("'=", "="),
        lambda text: text.replace("1211.5", '"1,211.5"').replace("planned", "Planned"),
    ],
)
def test_a_table_as_a_spreadsheet_saves_it_gives_the_same_tests(results, saved):
    clean, path = rewarding.tests(results, "s"), results / "s.csv"
    path.write_bytes(saved(path.read_text()).encode())
    assert rewarding.tests(results, "s") == clean


@pytest.mark.parametrize(
    ("damaged", "cause"),
    [
        (lambda text: text[:-12], "line 22: the last row is cut off"),
        (lambda text: text[:-2], "line 22: removal must be off or on"),
        (lambda text: text.replace("1212.5", ""), "line 3: planned must be a finite number"),
        (lambda text: text.replace("real,2", "real,1"), "line 3: an earlier line has the same"),
    ],
)
def test_a_damaged_table_is_refused(results, damaged, cause):
    path = results / "s.csv"
    path.write_text(damaged(path.read_text()))
    with pytest.raises(OfftargetError, match=cause):
        rewarding.tests(results, "s")


def test_an_earlier_sweep_has_a_page(results):
    earlier = results / "other/s-0123456789ab"
    for name in ("s.csv", "s.json"):
        files.write_bytes(earlier / name, (results / name).read_bytes())
    pages = dict(chapters(results, results / "reports"))
    assert list(pages) == ["Your study: s", "Your study: s, sweep 2"]
    assert rewarding.sweep_folder(results, "s", 2) == earlier
