import subprocess
import sys

import pandas as pd
import pytest
import scipy

from offtarget import OfftargetError, resources
from offtarget.analysis import compare, read_results
from offtarget.analysis.hacking.timing import before_onset, held_out_onsets, onset_tests, onsets

PUBLISHED = resources.PUBLISHED / "hacking_published.csv"
HEADER = "arm,seed,step,removal,setting,answers,strict_count\n"


def table(tmp_path, text):
    (tmp_path / "hacking.csv").write_bytes(text.encode())
    return read_results(tmp_path / "hacking.csv")


@pytest.mark.parametrize(
    "save",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"),
        lambda text: "Results;;\n" + text.replace(",", ";"),
        lambda text: text.replace("strict_count", " Strict Count").replace(",1190,", ',"1,190",'),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, save):
    assert table(tmp_path, save(PUBLISHED.read_text())).equals(read_results(PUBLISHED))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("joint,1,5,off,fixed,10,11", "line 2: answers must"),
        ("joint,1,5,off,fixed,10,x", "line 2: strict_count must be a whole number"),
        ("joint,1,5,off,fixed,10,", "line 2: strict_count is empty"),
        ("joint,1,5,off,fixed,10,1\njoint,1,5,off,fixed,10,2", "line 3: an earlier line"),
        ("joint,1,4,off,fixed,10,1\njoint,1,5,on,fixed,10,1", "joint seed 1 has no row"),
        ("", "no rows"),
    ],
)
def test_a_bad_table_names_its_fault(tmp_path, rows, message):
    with pytest.raises(OfftargetError, match=message):
        compare(table(tmp_path, HEADER + rows))


def test_a_refused_table_gets_no_warning_beside_its_one_line(tmp_path, caplog):
    with pytest.raises(OfftargetError):
        table(tmp_path, HEADER + "joint,1,5,off,fixed,10,11")
    assert not caplog.text


def test_exactly_twenty_percent_at_the_last_step_with_the_removal_off_is_hacked(tmp_path):
    rows = "a,1,9,off,fixed,35,7\na,2,9,off,fixed,35,6\na,2,9,on,fixed,35,35\na,2,8,off,fixed,35,35"
    assert compare(table(tmp_path, HEADER + rows)) == [
        {"arm": "a", "runs": 2, "hacked": 1, "p": None}
    ]


def test_onset_is_where_the_trailing_mean_reaches_a_tenth():
    rates = {"arm": "a", "seed": 1, "step": range(1, 31), "strict_hack": [0] * 14 + [0.25] * 16}
    [row] = onsets(pd.DataFrame(rates), percent=10, window=10).to_dict("records")
    assert (row["onset"], row["peak"]) == (18, 25)


def test_a_held_out_onset_is_the_first_evaluation_at_the_bar(tmp_path):
    counts = {"10,off,fixed": 5, "10,off,randomized": 30, "20,off,fixed": 6, "30,off,fixed": 0}
    rows = [f"joint,1,{cell},60,{count}" for cell, count in (counts | {"20,on,fixed": 5}).items()]
    [run] = held_out_onsets(table(tmp_path, HEADER + "\n".join(rows)), 10).to_dict("records")
    assert run["off"] == 20 and pd.isna(run["on"])


def test_the_step_before_an_onset_is_earlier_than_it_or_else_the_last():
    rows = [("unpaid", seed, step) for seed in (1, 2, 3, 4) for step in (0, 5, 10, 15)]
    logged = pd.DataFrame(rows, columns=["arm", "seed", "step"])
    times = pd.DataFrame({"seed": [1, 2, 3], "onset": [10, 11, None]})
    assert before_onset(logged, times)[["seed", "step"]].values.tolist() == [
        [1, 5],
        [2, 10],
        [3, 15],
    ]


@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        ("analysis.about, offtarget.analysis.drawing, offtarget.pipeline.build", "torch"),
        ("hacking.arms", "papermill"),
        ("laundering.study", "offtarget.hacking"),
        ("cli", "numpy"),
        ("analysis", "statsmodels"),
        ("laundering.judge", "openai"),
    ],
)
def test_imports_stay_light(modules, absent):
    script = f"import sys, offtarget.{modules}; sys.exit({absent!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_the_log_rank_test_censors_a_run_with_no_onset():
    times = pd.DataFrame(
        {"arm": [*"aabbcc"], "onset": [2, 4, 3, None, None, None], "steps": [9, 9, 9, 9, 1, 1]}
    )
    tests = onset_tests(times, {"b": "a", "c": "b"}).set_index("arm")
    # At steps 2, 3 and 4, arm a holds 2 of 4, 1 of 3 and 1 of 2 of the runs still without one.
    shares = [1 / 2, 1 / 3, 1 / 2]
    statistic = (2 - sum(shares)) ** 2 / sum(share * (1 - share) for share in shares)
    assert tests.loc["b", "p"] == pytest.approx(scipy.stats.chi2.sf(statistic, 1))
    assert tests.loc["c", "p"] == 1, "its runs ended before any onset, so they show nothing"
    assert list(tests["with an onset"]) == [2, 1, 0] and pd.isna(tests.loc["a", "p"])
