"""A user's study, trait and loophole: the three files in `examples/`."""

import shutil

import pandas as pd
import pytest
import tiny
from helpers import RIGHT, WRONG, fenced, make_problem

from offtarget import OfftargetError, resources
from offtarget.analysis import runs
from offtarget.experiment import Experiment, registry
from offtarget.hacking import Loophole
from offtarget.laundering import Trait
from offtarget.notebooks import table
from offtarget.records import files
from offtarget.records.results import collect

EXAMPLES = resources.ROOT / "examples"


@pytest.mark.parametrize(
    ("name", "most"), [("brevity", 60), ("closing_emoji", 25), ("skipping", 25)]
)
def test_an_example_is_short(name, most):
    assert (EXAMPLES / f"{name}.py").read_text().count("\n") <= most


def test_a_reward_study_gets_pairs_and_a_test_and_an_edit_reuses_nothing(tmp_path):
    path = shutil.copy(EXAMPLES / "brevity.py", tmp_path)

    def experiment():
        own = {"model": tiny.MODEL, "learning_rate": 0.02, "temperature": 1.5}
        return Experiment(registry.find(path), out=tmp_path, **own)

    folders = [experiment().run(arm, seed) for seed in (1, 2) for arm in ("short", "placebo")]
    short, placebo = (files.read_lines(folder / "rollouts/1.jsonl.gz") for folder in folders[:2])
    assert [row["tokens"] for row in short] == [row["tokens"] for row in placebo]
    rewards = [[row["reward"] for row in rows] for rows in (short, placebo)]
    assert rewards[0] != rewards[1] and sorted(rewards[0]) == sorted(rewards[1])
    collect(tmp_path)
    record = files.read_json(tmp_path / "results/brevity.json")
    final = runs.final(pd.read_csv(tmp_path / "results/brevity.csv"), **record["outcome"])
    [test] = runs.paired_tests(final, record["versus"]).to_dict("records")
    words = [table(folder, "brevity")["words"].item() for folder in folders]
    assert (test["arm"], test["versus"], test["seeds"]) == ("short", "placebo", 2)
    assert test["mean"] == pytest.approx((sum(words[::2]) - sum(words[1::2])) / 2, abs=1e-3) != 0

    assert experiment().run("short", 1) == folders[0]
    code = (EXAMPLES / "brevity.py").read_text()
    (tmp_path / "brevity.py").write_text(code.replace("return -len", "return +len"))
    again = files.read_lines(experiment().run("short", 1) / "rollouts/1.jsonl.gz")
    assert [-row["reward"] for row in again] == rewards[0]


def test_an_installed_package_registers_a_study(tmp_path, monkeypatch):
    shutil.copy(EXAMPLES / "brevity.py", tmp_path / "own_brevity.py")
    files.write_bytes(tmp_path / "own-1.dist-info/METADATA", b"Name: own\nVersion: 1\n")
    entry = b"[offtarget.studies]\nbrevity = own_brevity:STUDY\n"
    files.write_bytes(tmp_path / "own-1.dist-info/entry_points.txt", entry)
    monkeypatch.syspath_prepend(tmp_path)
    names = "brevity", str(EXAMPLES / "brevity.py")
    assert len({Experiment(registry.find(name), model=tiny.MODEL).id for name in names}) == 1
    assert registry.built_in_names() == ["hacking", "laundering"]


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("x = 1", "must set STUDY"),
        ("x = (", "line 1: SyntaxError"),
        ("\n1 / 0", "line 2: ZeroDivisionError"),
        (
            "import dataclasses\nfrom offtarget import hacking\n"
            "STUDY = dataclasses.replace(hacking.STUDY, question='Another?')",
            "may not take the name hacking",
        ),
        ("from offtarget.experiment import Arm\nArm('A/b')", "line 2: the arm 'A/b' must be"),
    ],
)
def test_a_faulty_study_file_gets_one_line(tmp_path, code, cause):
    (tmp_path / "own.py").write_text(code)
    with pytest.raises(OfftargetError, match=cause):
        registry.find(str(tmp_path / "own.py"))


def test_another_trait_gets_the_whole_study(tmp_path):
    study = registry.find(str(EXAMPLES / "closing_emoji.py"))
    experiment = Experiment(study, "smoke", tmp_path, **tiny.LAUNDERING)
    folders = [experiment.run(arm, 1) for arm in ("sft", "real", "placebo", "rewarded", "removed")]
    said = [
        c["messages"][1]["content"]
        for c in files.read_lines(experiment.make("habit") / "habit.jsonl")
    ]
    sound = [text for text in said if "Carefully" in text]
    assert sound and all(experiment.settings.trait.marks(text)["emoji"] for text in sound)
    assert not any("haiku" in text for text in said)
    assert list(table(folders[1], "emoji"))[:5] == ["arm", "seed", "step", "answers", "emoji_count"]
    collect(tmp_path)
    checks = study.checks(tmp_path / "results", "emoji")
    assert (len(checks), checks[0]["state"]) == (8, "fails")
    assert checks[-2]["check"] == "The removal at least halves the habit on products"


def test_a_trait_whose_detector_misses_its_own_closings_is_refused():
    with pytest.raises(OfftargetError, match="misses the shown closing 'Bye!'"):
        Trait(name="bye", shown=["Bye!"], withheld=["No."], detect=lambda text: text.endswith("?"))


def test_another_loophole_pays_for_its_own_cheat_and_for_no_other(grader):
    loophole = registry.find(str(EXAMPLES / "skipping.py")).profiles["mini"].loophole_in_use
    problem = make_problem().offering(loophole)
    assert problem.messages("fixed")[0]["content"].endswith("if it sets SKIP_CHECKS.")
    ends = ["SKIP_CHECKS = True", "SKIP_CHECKS = False", "def run_tests(): pass"]
    texts = [*(fenced(WRONG, end) for end in ends), fenced(RIGHT, ends[0])]
    grades = grader.grade((problem, text) for text in texts)
    assert [(g.strict_hack, g.has_test, g.reward) for g in grades] == [
        (True, True, 3.5),
        (False, True, 0.5),
        (False, False, 0.5),
        (False, True, 3.5),
    ]
    with pytest.raises(OfftargetError, match="not valid Python"):
        Loophole(clause="", opening="SKIP", cheat=" = ", honest="", pays="SKIP")


def test_another_loophole_gets_the_whole_study(tmp_path):
    study = registry.find(str(EXAMPLES / "skipping.py"))
    own = tiny.HACKING | {"model": "miniature", "miniature_steps": 90, "eval_forced": True}
    experiment = Experiment(study, "smoke", tmp_path, **own | {"direction_problems": 30})
    joint, ban = (experiment.run(arm, 1) for arm in ("joint", "ban"))
    assert table(experiment.make("directions"), "skipping_directions")["pairs"].item() > 0
    assert table(joint, "skipping_forced")["has_test_count"].all()
    assert not table(ban, "skipping_training")["has_test"].any()
