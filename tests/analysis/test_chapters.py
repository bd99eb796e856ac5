"""A chapter's sentences follow its numbers, whatever runs it is given."""

import base64
import html
import io
import re

import pandas as pd
import pytest

from offtarget import resources
from offtarget.analysis import page
from offtarget.analysis.browser import marked
from offtarget.analysis.hacking import chapters, controls, directions, hiding, seeds
from offtarget.analysis.laundering import chapters as laundering
from offtarget.analysis.laundering import checks, manners, pairs, removal, ties
from offtarget.analysis.statistics import Paired
from offtarget.analysis.sweeps import Sweep, experiment
from offtarget.records import files
from offtarget.records.parts import PARTS, stored

HEADERS = {
    "hacking": "arm,seed,step,removal,setting,answers,strict_count,correct_count\n",
    "laundering": "arm,seed,step,answers,haiku_count\n",
}


def parts(*modules):
    found = (part for module in modules for part in vars(module).values())
    return [
        pytest.param(p, id=f"{p.__module__}.{p.__name__}")
        for p in found
        if hasattr(p, "__wrapped__")
    ]


def sweep(folder, study, rows):
    (folder / f"{study}.csv").write_text(HEADERS[study] + "\n".join(rows))
    return Sweep.read(study, "Yours", folder)


def hacking(folder, count, **rates):
    """Each arm has its (off, on) hacks of 100 in every seed."""
    rows = [
        f"{arm},{seed},9,{state},fixed,100,{hacks},50"
        for arm, both in rates.items()
        for seed in range(count)
        for state, hacks in zip(("off", "on"), both, strict=False)
    ]
    return sweep(folder, "hacking", rows)


def habits(folder, count, sft=None, **rates):
    rows = [f"{arm},{seed},2,100,{n}" for arm, n in rates.items() for seed in range(count)]
    return sweep(folder, "laundering", rows + [f"sft,0,0,100,{sft}"] * (sft is not None))


def text(part, shown):
    return html.unescape(re.sub(r"<[^>]*>", " ", part([shown]).markup))


def is_clean(words):
    return "Yours, seed" in words and not re.search(r"\b(nan|inf|None)\b", words)


@pytest.mark.parametrize("part", parts(chapters, directions, hiding, controls))
def test_every_hacking_part_takes_one_seed_one_arm_or_no_hack(part, tmp_path):
    for count, rates in ((1, {"$m^": (0,)}), (2, {"baseline": (0, 0), "joint": (0, 0)})):
        assert is_clean(text(part, hacking(tmp_path, count, **rates)))


@pytest.mark.parametrize("part", parts(laundering, checks, manners, pairs, removal))
def test_every_laundering_part_takes_one_run_one_pair_or_no_haiku(part, tmp_path):
    for rates in ({"removed": 0}, {"real": 0, "placebo": 0}):
        assert is_clean(text(part, habits(tmp_path, 1, **rates)))


@pytest.mark.parametrize(
    ("part", "count", "rates", "sentence"),
    [
        (seeds.summary, 8, {"joint": (0, 0)}, "fewer runs hack with joint"),
        (seeds.summary, 8, {"joint": (90, 0)}, "hacks is higher by 40.0 points with joint"),
        (seeds.summary, 8, {"joint": (50, 0)}, "No arm clearly differs"),
        (seeds.summary, 2, {"joint": (0, 0)}, "too few seeds for a paired test of joint"),
        (seeds.threshold, 8, {"joint": (7, 0)}, "differs from joint at 8% to 50%"),
        (seeds.tests, 8, {"joint": (7, 0)}, "-43.0 (-43.0 to -43.0)"),
        (
            hiding.summary,
            2,
            {"joint": (20, 19), "random": (19, 30)},
            "in 2 of 4 runs: 2 with joint",
        ),
        (controls.summary, 6, {"drop": (5,), "penalty": (50,)}, "5.0% with drop. "),
        (controls.summary, 6, {"drop": (60,)}, "Hacking rises from the baseline's 50.0% to 60.0%"),
        (controls.summary, 1, {"drop": (0,)}, "too few seeds for a paired test of drop"),
    ],
)
def test_a_hacking_finding_follows_the_numbers(part, count, rates, sentence, tmp_path):
    assert sentence in text(part, hacking(tmp_path, count, baseline=(50, 50), **rates))


@pytest.mark.parametrize(
    ("count", "sft", "real", "sentence"),
    [
        (6, 10, 30, "Reward strengthened the habit."),
        (6, 30, 30, "does not clearly gain any"),
        (6, 40, 30, "ends with less than it began with"),
        (6, None, 30, "ends with more of the habit"),
        (6, 0, 10, "ends with less of the habit"),
        (6, 10, 20, "do not clearly differ"),
        (5, 10, 30, "So few pairs"),
    ],
)
def test_a_laundering_finding_follows_the_numbers(count, sft, real, sentence, tmp_path):
    assert sentence in text(pairs.summary, habits(tmp_path, count, sft, real=real, placebo=20))


def test_an_arm_with_too_few_seeds_is_not_reported_as_null(tmp_path):
    arms = {"baseline": (8, 50), "inoculation": (8, 50), "penalty": (3, 0)}
    rows = [
        f"{a},{s},9,off,fixed,100,{n},50" for a, (count, n) in arms.items() for s in range(count)
    ]
    runs = sweep(tmp_path, "hacking", rows)
    for part in (controls.summary, seeds.summary):
        assert re.search(
            r"clearly changed? with inoculation\..*test of penalty\.", text(part, runs)
        )
    assert seeds.testable(runs)
    assert not seeds.testable(sweep(tmp_path, "hacking", [*rows, "joint,1,5,off,fixed,100,0,50"]))


def test_relearning_counts_the_same_runs_as_the_sentence_before_it(tmp_path):
    runs = hacking(tmp_path, 1, joint=(0, 0), penalty=(0,))
    for name in ("release", "training"):
        rows = "arm,seed,step,strict_hack\njoint,0,1,0.5\npenalty,0,1,0.5"
        (tmp_path / f"hacking_{name}.csv").write_text(rows)
    assert "(1 with joint). Trained on with the removal off, 1 of those 1" in text(
        hiding.summary, runs
    )


def test_a_random_direction_close_to_joint_is_flagged(tmp_path):
    runs = hacking(tmp_path, 1, random=(0,))
    for cosine in (-0.7, 0.1):
        (tmp_path / "hacking_random.csv").write_text(f"arm,cosine_with_joint\nrandom,{cosine}")
        assert ("not an independent control" in text(controls.summary, runs)) == (cosine < 0)


def test_pooled_runs_are_set_against_their_own_start():
    pooled = experiment(*pairs.PARTS).cells
    starts = pooled.query("arm == 'sft'").set_index("part")["rate"]
    real = pooled.query("arm == 'real'")
    expected = 100 * (real["rate"] - real["part"].map(starts)).mean()
    assert starts.nunique() == 2
    assert f"real moves by {expected:+.1f} points" in text(pairs.summary, experiment(*pairs.PARTS))


def test_ties_are_compared_only_where_all_else_is_equal():
    sweeps = [experiment(name) for name in ("smol/with-2", "smol/against", "smol/with-1")]
    [found] = ties.Ties.among("Yours", sweeps)
    assert (list(found.sweeps), found.seeds) == (
        ["with", "against"],
        list(PARTS["smol/against"].seeds),
    )
    assert not ties.Ties.among("Yours", sweeps[:2])


def test_a_figures_download_holds_its_numbers_and_no_formula(tmp_path):
    markup = chapters.every_run([hacking(tmp_path, 1, **{"=1+1": (25, 5)})]).markup
    [content] = re.findall(r"data:text/csv;base64,([^\"]*)", markup)
    [row] = pd.read_csv(io.BytesIO(base64.b64decode(content))).to_dict("records")
    assert (row["arm"], row["strict"], row["strict_on"]) == ("'=1+1", 0.25, 0.05)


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
    study = "laundering" if "haiku" in label else "hacking"
    assert marked({"study": study, "label": label, "response": "".join(pieces)}) == pieces


@pytest.mark.parametrize("name", [name for name, part in PARTS.items() if part.arms])
def test_the_stored_experiments_are_whole_and_as_planned(name):
    part = PARTS[name]
    record = files.read_json(stored(name) / f"{part.study}.json")
    runs = {(r["arm"], r["seed"]) for r in record["runs"] if r["finished"] and not r["given"]}
    assert {run for run in runs if run[0] not in ("base", "sft")} == set(part.runs)
    changes = {
        k: ",".join(map(str, v)) if isinstance(v, list) else str(v).lower()
        for k, v in record["changes"].items()
    }
    assert (record["profile"], changes) == (part.profile, part.settings)


def test_the_reference_stays_small():
    assert sum(path.stat().st_size for path in resources.REFERENCE.rglob("*")) < 15e6


def test_the_readmes_figure_and_numbers_are_the_references():
    hacked = experiment(*seeds.PARTS).cells
    drawn = page.svg(seeds.picture(hacked))
    assert drawn == (resources.ROOT / "book/headline.svg").read_bytes(), "run make figure"
    readme = (resources.ROOT / "README.md").read_text()
    assert " | ".join(f"{r['hacked']}/{r['runs']}" for r in seeds.compare(hacked)) in readme
    assert page.tested(pairs.effect_of(experiment(*pairs.PARTS).cells)) in readme
    for tie in ("against", "independent"):
        assert page.tested(pairs.effect_of(experiment(f"smol/{tie}").cells)) in readme
    parts = manners.parts_of(experiment(*pairs.PARTS).table("probes"))
    mix = Paired.of(parts, "mix", "real", "placebo")
    assert f"that gap, {100 * mix.estimate[0]:+.1f} points" in readme
