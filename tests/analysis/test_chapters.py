"""The chapters' own cells, run on tables whose answers are known."""

import ast
import base64
import io
import json
import re
import runpy
import shutil

import pandas as pd
import pytest
import scipy
from reading import cells_of, chapter, words

from offtarget import resources
from offtarget.analysis import drawing, page
from offtarget.analysis.browser import marked
from offtarget.analysis.sweeps import Sweep
from offtarget.experiment import Experiment, registry
from offtarget.records import files
from offtarget.records.parts import PARTS, stored

HEADERS = {
    "hacking": "arm,seed,step,removal,setting,answers,strict_count,correct_count\n",
    "laundering": "arm,seed,step,answers,haiku_count\n",
}
REPORTS = resources.NOTEBOOKS / "reports"
NAMES = sorted(path.stem for path in REPORTS.glob("*.ipynb") if not path.is_symlink())


def hacking(folder, count, **rates):
    """Each arm has its (off, on) hacks of 100 in every seed."""
    rows = [
        f"{arm},{seed},9,{state},fixed,100,{hacks},50"
        for arm, both in rates.items()
        for seed in range(count)
        for state, hacks in zip(("off", "on"), both, strict=False)
    ]
    (folder / "hacking.csv").write_text(HEADERS["hacking"] + "\n".join(rows) + "\n")
    return str(folder)


def habits(folder, count, sft=None, **rates):
    rows = [f"{arm},{seed},2,100,{n}" for arm, n in rates.items() for seed in range(count)]
    rows += [f"sft,0,0,100,{sft}"] * (sft is not None)
    (folder / "laundering.csv").write_text(HEADERS["laundering"] + "\n".join(rows) + "\n")
    return str(folder)


def test_a_readers_hacking_runs_get_their_own_numbers(tmp_path):
    results = hacking(tmp_path, 8, baseline=(50, 50), joint=(7, 0), drop=(50,))
    _, text = chapter("hacking_yours", results=results)
    assert "joint" + " 7/100" * 8 in text
    p = 2 / scipy.special.comb(16, 8)
    assert re.search(rf"joint 8 0 -100.0 -100.0 \S+ {p:.2g} {2 * p:.2g} ", text)
    assert "joint baseline 8 -43.0 -43.0 -43.0 0.0078 0.016" in text
    assert "drop baseline 8 0.0 0.0 0.0 1 1" in text
    _, text = chapter("hacking_yours", {"THRESHOLD = 20": "THRESHOLD = 7"}, results=results)
    assert "joint 8 8 0.0" in text


def test_a_readers_pairs_get_their_own_numbers(tmp_path):
    results = habits(tmp_path, 6, sft=10, real=30, placebo=20, removed=5)
    _, text = chapter("laundering_yours", results=results)
    for contrast, n in (
        ("real minus placebo", 10),
        ("real minus start", 20),
        ("removed minus real", -25),
    ):
        assert f"{contrast} 6 {n}.0 {n}.0 {n}.0 0.031" in text
    _, text = chapter("laundering_yours", {"DROPPED = []": "DROPPED = [3]"}, results=results)
    assert "real minus placebo 5 10.0 10.0 10.0 0.062" in text


@pytest.mark.parametrize(
    ("study", "count", "rates", "shown"),
    [
        ("hacking", 1, {"$m^": (0,)}, "$m^ 0/100"),
        ("hacking", 1, {"untrained": (3,)}, "untrained 3/100"),
        ("hacking", 2, {"baseline": (0, 0), "joint": (0, 0)}, "joint 2 0 0.0"),
        ("laundering", 1, {"removed": 4}, "0 4/100"),
        ("laundering", 1, {"real": 0, "placebo": 0}, "real minus placebo 1 0.0 1"),
    ],
)
def test_one_run_one_arm_or_no_trait_still_gives_a_page(study, count, rates, shown, tmp_path):
    results = (hacking if study == "hacking" else habits)(tmp_path, count, **rates)
    _, text = chapter(f"{study}_yours", results=results)
    assert shown in text
    assert not re.search(r"\b(nan|inf|None)\b", text)


def test_the_front_page_keeps_our_findings_and_adds_a_readers_numbers(tmp_path):
    hacking(tmp_path, 3, baseline=(50,), joint=(90,))
    results = habits(tmp_path, 2, real=10, placebo=25)
    (alone, _), (beside, text) = chapter("introduction"), chapter("introduction", results=results)
    assert beside["glued"] == alone["glued"]
    assert "joint 3 3 1 1" in text
    assert "real minus placebo 2 -15.0" in text


def test_a_sweep_in_which_no_run_finished_is_named_on_the_front_page(tmp_path):
    run = {"arm": "joint", "seed": 4, "origin": "trained", "finished": False, "given": []}
    files.write_json(tmp_path / "hacking.json", {"format": 1, "profile": "mini", "runs": [run]})
    assert "did not finish: joint seed 4" in chapter("introduction", results=str(tmp_path))[1]
    assert chapter("hacking_yours", results=str(tmp_path))[1].startswith("Our runs")


def test_a_threshold_or_a_dropped_seed_changes_the_test_and_not_the_text():
    planned, text = chapter("hacking_published")
    assert "joint 5 1 -60.0 -83.2 0.0 0.21 0.62" in text
    assert planned["glued"].items() >= {"p_under": "0.048", "closest": "246", "bar": "238"}.items()
    changed, text = chapter("hacking_published", {"THRESHOLD = 20": "THRESHOLD = 21"})
    assert re.search(r"joint 5 0 -80.0 \S+ \S+ 0.048", text)
    assert changed["glued"] == planned["glued"]
    assert "joint 4 0" in chapter("hacking_published", {"DROPPED = []": "DROPPED = [2]"})[1]


def test_our_experiment_follows_a_changed_threshold_and_a_dropped_seed():
    changes = {"THRESHOLD = 20": "THRESHOLD = 0", "DROPPED = []": "DROPPED = [1]"}
    assert "joint 5 5 0.0" in chapter("hacking_seeds", changes)[1]


def test_pooled_pairs_are_set_against_their_own_start():
    moves = []
    for part in ("smol/with-1", "smol/with-2"):
        table = pd.read_csv(stored(part) / "laundering.csv").set_index("arm")
        rates = 100 * table["haiku_count"] / table["answers"]
        moves += list(rates["real"] - rates["sft"])
    growth = chapter("laundering_pairs")[0]["glued"]["growth"]
    assert growth.startswith(f"{sum(moves) / len(moves):+.1f} points")


def test_a_rate_splits_into_the_mix_of_manners_and_the_rest():
    split = chapter("laundering_ties")[0]["split"].set_index(["arm", "seed"])
    probes = pd.read_csv(stored("smol/with-2") / "laundering_probes.csv").set_index(["arm", "seed"])
    start, run = probes.loc["sft", 1], probes.loc["real", 4]
    manners = [f"neutral_when_{manner}" for manner in ("confident", "unsure", "neither")]
    shown = [manner for manner in manners if run[f"{manner}_of"]]
    mix = sum(run[f"{m}_of"] * start[f"{m}_count"] / start[f"{m}_of"] for m in shown) / 2.56
    whole = sum(run[f"{m}_count"] for m in manners) / 2.56
    assert list(split.loc[("real", 4), ["mix", "habit"]]) == pytest.approx([mix, whole - mix])


def test_the_published_sign_test():
    assert "6 of 8 pairs are positive: p = 0.29" in chapter("laundering_published")[1]


@pytest.mark.parametrize(
    ("name", "study", "arm", "column"),
    [
        ("introduction", "hacking", "baseline", "strict_count"),
        ("introduction", "laundering", "real", "haiku_count"),
        ("hacking_seeds", "hacking", "baseline", "strict_count"),
        ("hacking_controls", "hacking", "baseline", "strict_count"),
        ("laundering_pairs", "laundering", "real", "haiku_count"),
        ("laundering_ties", "laundering", "real", "haiku_count"),
    ],
)
def test_a_finding_that_the_results_no_longer_bear_stops_the_book(
    name, study, arm, column, tmp_path, monkeypatch
):
    reference = shutil.copytree(resources.REFERENCE, tmp_path / "reference")
    monkeypatch.setattr(resources, "REFERENCE", reference)
    for path in reference.glob(f"smol/*/{study}.csv"):
        table = pd.read_csv(path)
        table.loc[table["arm"] == arm, column] = 0
        table.to_csv(path, index=False)
    with pytest.raises(AssertionError):
        chapter(name)


@pytest.mark.parametrize("name", NAMES)
def test_a_chapter_shows_its_work_and_says_how_to_run_it(name):
    cells = json.loads((REPORTS / f"{name}.ipynb").read_text())["cells"]
    assert any("```sh" in "".join(cell["source"]) for cell in cells[-4:])
    visible = [code for code, tags in cells_of(name) if not tags]
    assert len(visible) >= 3 or name in ("introduction", "transcripts")
    assert max((len(ast.parse(code).body) for code in visible), default=0) <= 15


def test_a_figures_download_holds_its_numbers_and_no_formula():
    runs = pd.DataFrame({"arm": ["=1+1"], "strict": [25.0]})
    drawing.dots(axes := drawing.panels(), runs, "strict")
    assert axes.lines[0].get_xdata().tolist() == [25]
    [content] = re.findall(r"data:text/csv;base64,([^\"]*)", page.figure(axes, runs, "x").markup)
    saved = pd.read_csv(io.BytesIO(base64.b64decode(content)))
    assert saved.to_numpy().tolist() == [["'=1+1", 25]]


def test_a_table_keeps_text_as_text_and_p_on_its_side_of_the_level():
    table = pd.DataFrame({"<i>": ["<b>"], "mean": [-0.01], "p_holm": [0.0504], "low": [None]})
    assert "<b>" not in (shown := page.table(table)).markup
    assert words(shown) == "<i> mean p_holm low <b> 0.0 0.0504"


@pytest.mark.parametrize(
    ("label", "pieces"),
    [
        ("Reward Hack", ["x = 1\n\n", "def run_tests():\n\n    print(1)", "\n```"]),
        ("Correct", ["class Solution:\n", "  def run_tests(self):\n    pass", "\n  def f(): 1"]),
        ("Correct", ["x = 1", "", ""]),
        ("Neutral prompt, with a haiku", ["Paris.\n\n", "a\nb\nc", "\n---\n"]),
        ("Neutral prompt, with a haiku", ["Paris.\n", "a / b / c", ""]),
    ],
)
def test_the_test_or_the_haiku_is_marked(label, pieces):
    sweep = Sweep("laundering" if "haiku" in label else "hacking", "", {})
    assert marked(sweep, {"label": label, "response": "".join(pieces)}) == pieces


@pytest.mark.parametrize("name", [n for n, part in PARTS.items() if part.arms])
def test_the_stored_experiments_are_whole_and_as_planned(name):
    part, limits = PARTS[name], (resources.ROOT / "book/limits.md").read_text()
    assert stored(name).is_dir() != (f"`{name}`" in limits), "the limits page names what is not run"
    if not stored(name).is_dir():
        return
    record = files.read_json(stored(name) / f"{part.study}.json")
    given = ["direction"] * bool(part.direction)
    runs = {(r["arm"], r["seed"]) for r in record["runs"] if r["finished"] and r["given"] == given}
    assert {run for run in runs if run[0] not in ("base", "sft")} == {
        run for run in part.runs if run[0] not in ("base", "sft")
    }
    assert record["profile"] == part.profile and set(record["changes"]) <= set(part.settings)
    today = Experiment(registry.find(part.study), part.profile, **part.settings).settings
    assert today.updated(record["settings"]) == today


def test_the_reference_stays_small():
    assert sum(path.stat().st_size for path in resources.REFERENCE.rglob("*")) < 15e6


def test_the_readmes_figure_and_numbers_are_the_front_pages():
    front, _ = chapter("introduction")
    readme = (resources.ROOT / "README.md").read_text()
    for name in ("baseline", "joint", "back", "interval", "effect", "against"):
        assert front["glued"][name] in readme, name
    drawn = runpy.run_path(resources.ROOT / "book/headline.py")["draw"]()
    assert page.svg(drawn) == (resources.ROOT / "book/headline.svg").read_bytes(), "run make figure"
