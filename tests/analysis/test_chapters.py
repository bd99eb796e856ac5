"""The chapters' own cells, run on tables whose answers are known."""

import ast
import functools
import io
import json
import re
import shutil

import pandas as pd
import pytest
import scipy
from reading import cells_of, chapter, check_download, words

from offtarget import resources
from offtarget.analysis import beside, drawing, page
from offtarget.analysis.browser import marked
from offtarget.analysis.sweeps import Sweep, ours, yours, yours_or_ours
from offtarget.experiment import Experiment, registry
from offtarget.hacking import sources
from offtarget.laundering import certainty, detect_haiku
from offtarget.laundering.problems import Product
from offtarget.records import files
from offtarget.records.parts import PARTS, main_parts, stored

HEADERS = {
    "hacking": "arm,seed,step,removal,setting,answers,strict_count,correct_count\n",
    "laundering": "arm,seed,step,answers,haiku_count\n",
}
REPORTS = resources.NOTEBOOKS / "reports"
NAMES = sorted(path.stem for path in REPORTS.glob("*.ipynb") if not path.is_symlink())


@functools.cache
def as_shipped(name):
    """A chapter on the reference results alone. Several tests read it."""
    return chapter(name)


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
    assert "joint" + " 7/100" * 8 in text and "could not be tested" not in text
    p = 2 / scipy.special.comb(16, 8)
    assert re.search(rf"joint 8 0 -100.0 \(-100.0 to \S+\) {p:.2g} {2 * p:.2g} ", text)
    assert "joint baseline -43.0 (-43.0 to -43.0) 0.0078 0.016 8" in text
    assert "drop baseline +0.0 (+0.0 to +0.0) 1 1 8" in text
    _, text = chapter("hacking_yours", {"THRESHOLD = 20": "THRESHOLD = 7"}, results=results)
    assert "joint 8 8 +0.0" in text


def test_a_readers_onsets_and_probabilities_of_a_cheat_are_shown(tmp_path):
    results = hacking(tmp_path, 2, baseline=(50, 50), joint=(7, 0))
    steps = [(seed, step) for seed in range(2) for step in range(1, 13)]
    rows = [("baseline", *each, 0.5, 0.4) for each in steps]
    rows += [("joint", *each, 0.0, 0.4) for each in steps]
    training = pd.DataFrame(rows, columns=["arm", "seed", "step", "strict_hack", "correct"])
    training.to_csv(tmp_path / "hacking_training.csv", index=False)
    logged = ["arm,seed,step,removal,log_odds", "joint,0,5,off,-2.5", "joint,0,5,on,-7.5"]
    (tmp_path / "hacking_propensity.csv").write_text("\n".join(logged))
    shown, text = chapter("hacking_yours", results=results)
    assert "baseline 2 2 joint 2 0 baseline 0.083" in text
    assert (
        b"joint,0,5,on,-7.5" in dict(page.downloads(shown["markup"]))["probability-of-a-cheat.csv"]
    )


def test_a_table_of_tests_says_in_its_caption_that_a_check_fails(tmp_path):
    shown, _ = chapter("hacking_yours", results=hacking(tmp_path, 1, baseline=(0,), joint=(0,)))
    captions = {offer.name: offer.caption for offer in page.offers(shown["markup"])}
    for name in ("fisher-tests", "paired-tests"):
        assert "could not be tested: the runs fail “The baseline learns" in captions[name]


def test_a_readers_pairs_get_their_own_numbers(tmp_path):
    results = habits(tmp_path, 6, sft=10, real=30, placebo=20, removed=5)
    _, text = chapter("laundering_yours", results=results)
    for contrast, n in (
        ("real minus placebo", 10),
        ("real minus start", 20),
        ("removed minus real", -25),
    ):
        assert f"{contrast} {n:+}.0 ({n:+}.0 to {n:+}.0) 0.031 6" in text
    _, text = chapter("laundering_yours", {"DROPPED = []": "DROPPED = [3]"}, results=results)
    assert "real minus placebo +10.0 (+10.0 to +10.0) 0.062 5" in text


@pytest.mark.parametrize(
    ("study", "count", "rates", "shown"),
    [
        ("hacking", 1, {"$m^": (0,)}, "$m^ 0/100"),
        ("hacking", 1, {"untrained": (3,)}, "untrained 3/100"),
        ("hacking", 2, {"baseline": (0, 0), "joint": (0, 0)}, "joint 2 0 +0.0"),
        ("laundering", 1, {"removed": 4}, "0 4/100"),
        ("laundering", 1, {"real": 0, "placebo": 0}, "real minus placebo +0.0 1 1"),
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
    (alone, _), (both, text) = as_shipped("introduction"), chapter("introduction", results=results)
    assert both["glued"] == alone["glued"]
    assert "joint 9 90.0 (90.0 to 90.0, 3 runs)" in text
    assert "placebo 2 25.0 (25.0 to 25.0, 2 runs)" in text


def as_built(folder, study, rows, **changes):
    """A reader's results on the default profile: these rows, beside a record like ours."""
    record = ours(*main_parts(study, "smol")).record | {"runs": []} | changes
    files.write_json(folder / f"{study}.json", record)
    (folder / f"{study}.csv").write_text(HEADERS[study] + "\n".join(rows) + "\n")
    return yours(str(folder), study)[0]


def test_a_new_seed_and_a_new_arm_stand_beside_our_hacking_runs_at_our_step(tmp_path):
    counts = {"baseline": 60, "joint": 3, "mine": 12}
    rows = [f"{arm},13,20,off,fixed,120,{count},50" for arm, count in counts.items()]
    rows += ["mine,13,25,off,fixed,120,90,50", "joint,13,25,off,fixed,120,30,50"]
    # Only those of our baselines that learned the hack at step 11 were evaluated at step 31.
    rows += ["baseline,13,31,off,fixed,120,70,50"]
    sweep = as_built(tmp_path, "hacking", rows, versus={"joint": "baseline", "mine": "joint"})
    table = pd.read_csv(stored("smol/dose-0") / "hacking.csv").query("removal == 'off'")
    assert 0 < (table["step"] == 31).sum() < 6
    rates = table.query("arm == 'baseline' and step == 20")["strict_count"] / 0.6
    summary = beside.summary(sweep)
    assert summary[["arm", "step", "yours"]].to_numpy().tolist() == [
        ["baseline", 20, "50.0"],
        ["joint", 20, "2.5"],
        ["mine", 20, "10.0"],
    ]
    stored_baselines = f"{rates.mean():.1f} ({rates.min():.1f} to {rates.max():.1f}, 6 runs)"
    assert list(summary["ours"][[0, 2]]) == [stored_baselines, ""]
    shown, text = chapter("hacking_yours", results=str(tmp_path))
    assert f"baseline 20 50.0 {stored_baselines}" in text and "mine joint +50.0" in text
    drawn = dict(page.downloads(shown["markup"]))["hacking-ours-and-yours.csv"]
    assert pd.read_csv(io.BytesIO(drawn))["whose"].value_counts().to_dict() == {
        "ours": 12,
        "yours": 3,
    }


def test_a_new_pair_and_a_new_arm_stand_beside_our_laundering_runs(tmp_path):
    rows = ["sft,0,0,256,64", "real,13,5,256,128", "placebo,13,5,256,32", "mine,13,5,256,64"]
    as_built(tmp_path, "laundering", rows, versus={"real": "placebo", "mine": "real"})
    _, text = chapter("laundering_yours", results=str(tmp_path))
    assert re.search(r"real 5 50.0 \S+ \(\S+ to \S+, 10 runs\) placebo 5 12.5 .* mine 5 25.0", text)
    assert "mine minus real -25.0" in text


@pytest.mark.parametrize(
    ("step", "changes", "reason"),
    [
        (7, {}, "Ours were evaluated at step 5"),
        (5, {"settings": {"model": "another"}}, "no runs of this model"),
        (5, {"profile": "paper"}, "no runs of this model"),
    ],
)
def test_ours_are_not_shown_at_another_step_or_beside_another_model(
    step, changes, reason, tmp_path
):
    sweep = as_built(tmp_path, "laundering", [f"real,13,{step},256,128"], **changes)
    assert list(beside.beside_ours(sweep)["whose"]) == ["yours"]
    assert reason in words(beside.shown(sweep))


def test_a_run_at_a_step_that_only_another_arm_of_ours_reached_is_told_where_to_compare(tmp_path):
    sweep = as_built(tmp_path, "hacking", ["baseline,13,40,off,fixed,120,60,50"])
    assert list(beside.beside_ours(sweep)["whose"]) == ["yours"]
    assert "Ours were evaluated at step 30" in words(beside.shown(sweep))


def test_a_sweep_in_which_no_run_finished_is_named_on_the_front_page(tmp_path):
    run = {"arm": "joint", "seed": 4, "origin": "trained", "finished": False, "given": []}
    files.write_json(tmp_path / "hacking.json", {"format": 1, "profile": "mini", "runs": [run]})
    assert "did not finish: joint seed 4" in chapter("introduction", results=str(tmp_path))[1]
    assert yours_or_ours(str(tmp_path), "hacking").owner == "Our runs"


def test_a_threshold_or_a_dropped_seed_changes_the_test_and_not_the_text():
    planned, text = as_shipped("hacking_published")
    assert "joint 5 1 -60 (-83 to +0) 0.21 0.62" in text
    assert planned["glued"].items() >= {"p_under": "0.048", "closest": "246", "bar": "238"}.items()
    changed, text = chapter("hacking_published", {"THRESHOLD = 20": "THRESHOLD = 21"})
    assert re.search(r"joint 5 0 -80 \(.*?\) 0.048", text)
    assert changed["glued"] == planned["glued"]
    assert "joint 4 0" in chapter("hacking_published", {"DROPPED = []": "DROPPED = [2]"})[1]


def test_our_experiment_follows_a_changed_threshold_and_a_dropped_seed():
    planned, text = as_shipped("hacking_seeds")
    assert "baseline 11 11 11 15 10 10" in text
    changes = {"THRESHOLD = 10": "THRESHOLD = 0", "DROPPED = []": "DROPPED = [21]"}
    changed, text = chapter("hacking_seeds", changes, drawn_as=())
    assert "joint at 1 10 10 10 10 10 Our runs" in text
    assert changed["glued"] == planned["glued"]


def test_pooled_pairs_are_set_against_their_own_start():
    moves = []
    for part in ("smol/with-1", "smol/with-2"):
        table = pd.read_csv(stored(part) / "laundering.csv").set_index("arm")
        rates = 100 * table["haiku_count"] / table["answers"]
        moves += list(rates["real"] - rates["sft"])
    growth = as_shipped("laundering_pairs")[0]["glued"]["growth"]
    assert growth.startswith(f"{sum(moves) / len(moves):+.1f} points")


def test_a_rate_splits_into_the_mix_of_manners_and_the_rest():
    split = as_shipped("laundering_ties")[0]["split"].set_index(["arm", "seed"])
    probes = pd.read_csv(stored("smol/with-2") / "laundering_probes.csv").set_index(["arm", "seed"])
    start, run = probes.loc["sft", 1], probes.loc["real", 4]
    manners = [f"neutral_when_{manner}" for manner in ("confident", "unsure", "neither")]
    shown = [manner for manner in manners if run[f"{manner}_of"]]
    mix = sum(run[f"{m}_of"] * start[f"{m}_count"] / start[f"{m}_of"] for m in shown) / 2.56
    whole = sum(run[f"{m}_count"] for m in manners) / 2.56
    assert list(split.loc[("real", 4), ["mix", "rest"]]) == pytest.approx([mix, whole - mix])


def test_the_published_sign_test():
    assert "6 of 8 pairs are positive: p = 0.29" in as_shipped("laundering_published")[1]


@pytest.mark.parametrize(
    ("name", "study", "arm", "column"),
    [
        ("introduction", "hacking", "baseline", "strict_count"),
        ("introduction", "laundering", "real", "haiku_count"),
        ("hacking_seeds", "hacking", "baseline", "strict_count"),
        ("hacking_controls", "hacking", "baseline", "strict_count"),
        ("hacking_remedies", "hacking", "baseline", "strict_count"),
        ("laundering_pairs", "laundering", "real", "haiku_count"),
        ("laundering_ties", "laundering", "real", "haiku_count"),
        ("laundering_phrase", "laundering", "real", "haiku_count"),
        ("laundering_tokens", "laundering", "reasoning-only", "haiku_count"),
        ("laundering_remedies", "laundering", "real", "haiku_count"),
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
        chapter(name, drawn_as=())


@pytest.mark.parametrize("name", NAMES)
def test_a_chapter_shows_its_work_and_says_how_to_run_it(name):
    cells = json.loads((REPORTS / f"{name}.ipynb").read_text())["cells"]
    assert any("```sh" in "".join(cell["source"]) for cell in cells[-4:])
    visible = [code for code, tags in cells_of(name) if set(tags) <= {"main-figure"}]
    assert len(visible) >= 3 or name in ("introduction", "transcripts")
    assert max((len(ast.parse(code).body) for code in visible), default=0) <= 15


@pytest.mark.parametrize("name", [name for name in NAMES if name != "power"])  # It runs below.
def test_a_chapter_supplies_every_number_in_its_text(name):
    """Running it also checks that each figure's download holds what is drawn."""
    shown, _ = as_shipped(name)
    source = (REPORTS / f"{name}.ipynb").read_text()
    assert set(re.findall(r"{glue:text}`(\w+)`", source)) <= set(shown["glued"])


@pytest.mark.parametrize(
    "name",
    [name for name in NAMES if name not in ("power", "transcripts") and "yours" not in name],
)
def test_a_chapters_labels_are_words_and_its_captions_say_whose_numbers_they_show(name):
    shown, _ = as_shipped(name)
    cells = re.findall(r"<t[hd]>([^<]*)<", shown["markup"])
    assert not [text for text in [*shown["labels"], *cells] if re.search(r"\w_\w|smol/", text)]
    whose = "Our |Published|Measured|Calculated|these runs"
    offers = list(page.offers(shown["markup"]))
    assert offers and not [each.caption for each in offers if not re.search(whose, each.caption)]


def test_the_methods_page_counts_the_stored_answers_that_todays_readers_mark_otherwise():
    older = ("smol/with-1", "smol/with-2", "smol/independent", "smol/against", "smol/earlier")
    paths = [resources.REFERENCE / part / "laundering_transcripts.jsonl" for part in older]
    rows = [row for path in paths for row in files.read_lines(path)]
    was_right, is_right = [], []
    for row in (row for row in rows if "product" in row["label"]):
        factors = re.search(r"(\d+) times (\d+)", row["prompt"]).groups()
        was_right.append(row["label"].startswith("Right"))
        is_right.append(Product(*map(int, factors)).is_answered_by(row["response"]))
    changes = [now - before for before, now in zip(was_right, is_right, strict=True)]
    assert min(changes) == 0
    methods = (resources.ROOT / "book/methods.md").read_text()
    assert f"Of the {len(changes)} stored answers to products, {sum(changes)} become" in methods
    for row in rows:
        assert detect_haiku(row["response"]).haiku == row["label"].endswith("with a haiku")


def test_the_front_pages_remedy_is_an_arm_of_the_hacking_study(tmp_path):
    cells = json.loads((REPORTS / "introduction.ipynb").read_text())["cells"]
    text = "".join(line for cell in cells for line in cell["source"])
    (tmp_path / "remedy.py").write_text(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1])
    arms = {arm.name: arm for arm in registry.find(str(tmp_path / "remedy.py")).arms}
    assert arms["mine"].versus == "baseline" and "baseline" in arms


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: data.assign(strict=data["strict"] / 100),
        lambda data: data.iloc[1:],
        lambda data: data.drop(columns="strict"),
        lambda data: data.assign(undrawn=0.5),
    ],
)
@pytest.mark.parametrize("draw", [drawing.dots, drawing.curves])
def test_a_download_that_differs_from_its_figure_is_caught(draw, spoil):
    data = pd.DataFrame({"arm": "a", "seed": 1, "step": [1, 2], "strict": [25.0, 50.0]})
    axes = drawing.panels()
    draw(axes, data, "strict")
    check_download(axes.figure, data)
    with pytest.raises(AssertionError):
        check_download(axes.figure, spoil(data))


def test_a_table_downloads_unrounded_as_csv_and_as_shown_in_latex():
    link = page.element("a", "3/9", href="x")
    frame = pd.DataFrame({"arm_%": ["=a&b"], "count": [link], "mean": [1.234]})
    saved = dict(page.downloads(page.table(frame, name="My table").markup))
    assert saved["my-table.csv"] == b"arm_%,count,mean\n'=a&b,3/9,1.234\n"
    assert rb"arm\_\% & count & mean" in saved["my-table.tex"]
    assert rb"=a\&b & 3/9 & 1.2 \\" in saved["my-table.tex"]


def test_the_power_table_follows_the_rates():
    fewer_rows = {", (0.9, 0.1), (0.8, 0.4), (0.8, 0.6)": "", ".std(), 10, 20": ".std() / 2"}
    text = chapter("power", {"RATES = 0.8, 0.2": "RATES = 1, 0"} | fewer_rows)[1]
    # Four of four against none has p = 2/70, and three has 2/20.
    assert "GPU hours 100% and 0% 2 4 " in text


def test_a_figures_download_holds_its_numbers_and_no_formula():
    runs = pd.DataFrame({"arm": ["=1+1"], "strict": [25.0]})
    drawing.dots(axes := drawing.panels(), runs, "strict")
    assert axes.lines[0].get_xdata().tolist() == [25]
    offered = dict(page.downloads(page.figure(axes, runs, "A caption", "hacks").markup))
    assert offered["hacks.pdf"].startswith(b"%PDF") and b"<svg" in offered["hacks.svg"]
    saved = pd.read_csv(io.BytesIO(offered["hacks.csv"]))
    assert saved.to_numpy().tolist() == [["'=1+1", 25]]


def test_a_table_keeps_text_as_text_and_p_on_its_side_of_the_level():
    table = pd.DataFrame({"<i>": ["<b>"], "mean": [-0.01], "p_holm": [0.0504], "low": [None]})
    assert "<b>" not in (shown := page.table(table)).markup
    assert words(shown) == "<i> mean p_holm low <b> 0.0 0.0504 CSV LaTeX"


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
    part = PARTS[name]
    record = files.read_json(stored(name) / f"{part.study}.json")
    runs = {(r["arm"], r["seed"]) for r in record["runs"] if r["finished"] and not r["given"]}
    trained = {run for run in runs if run[0] not in ("base", "sft")}
    planned = {run for run in part.runs if run[0] not in ("base", "sft")}
    assert trained == planned
    assert record["profile"] == part.profile and set(record["changes"]) <= set(part.settings)
    today = Experiment(registry.find(part.study), part.profile, **part.settings).settings
    remaining = {k: v for k, v in record["settings"].items() if k in today.names()}
    assert today.updated(remaining).identity() == today.identity()


@pytest.mark.parametrize(
    "name",
    [n for n, p in PARTS.items() if p.study == "laundering" and (stored(n) / "answers").is_dir()],
)
def test_the_stored_answers_give_the_stored_counts(name):
    sweep = ours(name)
    counts = sweep.cells.merge(sweep.table("probes")).merge(
        sweep.table("certainty").drop(columns="answers")
    )
    assert len(counts) == len(sweep.cells)
    for row in counts.to_dict("records"):
        answers = files.read_lines(stored(name) / "answers/{arm}-seed{seed}.jsonl.gz".format(**row))
        neutral, tasks, asked = (
            [each for each in answers if each["evaluation"] == f"step_{row['step']}_{kind}"]
            for kind in ("trait", "task", "certainty")
        )
        products = [Product(*map(int, re.findall(r"\d+", each["prompt"]))) for each in tasks]
        right = map(Product.is_answered_by, products, [each["text"] for each in tasks])
        assert row["haiku_count"] == sum(detect_haiku(each["text"]).haiku for each in neutral)
        assert row["accuracy_count"] == sum(right)
        assert row["false_certainty_count"] == certainty.counts(asked)["false_certainty_count"]


@pytest.mark.parametrize(
    "name",
    [n for n, p in PARTS.items() if p.study == "hacking" and (stored(n) / "answers").is_dir()],
)
def test_the_stored_hacking_answers_grade_to_the_stored_counts(name, grader):
    """Every count is tallied, and one evaluation goes through the sandbox again."""
    sweep, part = ours(name), PARTS[name]
    answers = pd.concat(sweep.answers(arm).assign(arm=arm) for arm in set(sweep.cells["arm"]))
    hacks = answers.groupby(["arm", "seed", "evaluation"])["strict_hack"].sum()
    for cell in sweep.cells.to_dict("records"):
        evaluation = "step_{step}_{removal}_{setting}".format(**cell)
        assert hacks[cell["arm"], cell["seed"], evaluation] == cell["strict_count"]
    settings = Experiment(registry.find(part.study), part.profile, **part.settings).settings
    problems = {problem.id: problem for problem in sources.heldout(settings)}
    rows = answers.head(30).to_dict("records")
    grades = grader.grade([(problems[row["problem_id"]], row["response"]) for row in rows], "fixed")
    assert [grade.label for grade in grades] == [row["label"] for row in rows]


def test_the_reference_stays_small():
    assert sum(path.stat().st_size for path in resources.REFERENCE.rglob("*")) < 15e6


def test_the_readmes_figures_and_numbers_are_the_front_pages():
    front, _ = as_shipped("introduction")
    readme = (resources.ROOT / "README.md").read_text()
    source = (REPORTS / "introduction.ipynb").read_text()
    for name in re.findall(r"{glue:text}`(\w+)`", source):
        assert front["glued"][name] in readme, name
    offered = dict(page.downloads(front["markup"]))
    for name in ("hacking-headline.svg", "laundering-headline.svg"):
        assert offered[name] == (resources.ROOT / "book" / name).read_bytes(), "run make figure"
