"""A result is reused exactly when all that shaped it is the same."""

import dataclasses
import pickle
import sys
from pathlib import Path

import pytest
import tiny

from offtarget import OfftargetError, hacking, laundering
from offtarget.experiment import Arm, Experiment, Outcome, Stage, Study, registry
from offtarget.experiment.study import RUN
from offtarget.interventions import Bias, Mask, Penalise, Remove, Reword
from offtarget.records import files
from offtarget.settings import Settings

STUDY_FILE = """
from dataclasses import dataclass
from offtarget.experiment import Arm, Outcome, Stage, Study
from offtarget.settings import Settings
from helper import double

@dataclass(frozen=True)
class Mine(Settings):
    bonus: int = 1

NUMBER = int(open("number.txt").read())

def fill(work):
    return {"": [{"step": 0, "value": double(NUMBER) + work.settings.bonus}]}

STUDY = Study(
    name="mine", question="?", profiles={"only": Mine(model=MODEL)}, arms=[Arm("real")],
    stages=[Stage("fill", fill, ["bonus"])], outcome=Outcome("value"),
)
""".replace("MODEL", repr(tiny.MODEL))
PROJECT = {"study.py": STUDY_FILE, "helper.py": "def double(x): return 2 * x", "number.txt": "10"}


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])


def value_in(folder):
    [row] = files.read_lines(folder / "tables/mine.jsonl")
    return row["value"]


def study_of(fill, reads=(), **more):
    return Study(
        name="mine",
        question="?",
        profiles={"only": Settings(model=tiny.MODEL)},
        arms=[Arm("real")],
        stages=[Stage("fill", fill, reads, **more)],
        outcome=Outcome("value"),
    )


@pytest.mark.parametrize(
    ("file", "old", "new", "value"),
    [
        ("study.py", "def fill", "# A comment.\n\n\ndef fill", 21),
        ("study.py", 'Outcome("value")', 'Outcome("step")', 21),
        ("helper.py", "def double", "def unused(): pass\ndef double", 21),
        ("study.py", "+ work", "- work", 19),
        ("study.py", "int = 1", "int = 5", 25),
        ("helper.py", "2 * x", "30 * x", 301),
        ("number.txt", "10", "20", 41),
    ],
)
def test_an_edit_makes_a_new_run_only_if_it_shapes_the_result(file, old, new, value):
    for name, text in PROJECT.items():
        Path(name).write_text(text)
    before = Experiment(registry.find("study.py"))
    first = before.run()
    Path(file).write_text(PROJECT[file].replace(old, new))
    after = Experiment(registry.find("study.py"))
    second = after.run()
    assert (value_in(first), value_in(second)) == (21, value)
    assert (first == second) == (before.id == after.id) == (value == 21)


def test_two_study_files_each_import_their_own_neighbour():
    Path("number.txt").write_text("10")
    for factor in (2, 3, 2):
        files.write_bytes(Path(f"{factor}/study.py"), STUDY_FILE.encode())
        Path(f"{factor}/helper.py").write_text(f"def double(x): return {factor} * x")
        assert value_in(Experiment(registry.find(f"{factor}/study.py")).run()) == 10 * factor + 1


def test_a_file_that_a_stage_opens_is_noticed_for_every_seed():
    def read():
        return int(open("number.txt").read())  # noqa: PTH123

    study = study_of(
        lambda work: {"": [{"value": read()}]},
        rescore=lambda work: [(value_in(work.folder), read())],
    )
    found = []
    for number, seed in ((1, 1), (2, 2), (2, 1), (1, 1)):
        Path("number.txt").write_text(str(number))
        experiment = Experiment(study)
        folder = experiment.run(seed=seed)
        assert value_in(folder) == number
        found.append((experiment.id, folder))
    assert found[0] == found[3]
    assert found[0][0] != found[1][0] == found[2][0]


def test_a_setting_outside_a_stages_reads_is_an_error():
    def fill(work):
        settings = pickle.loads(pickle.dumps(work.settings))
        assert hash(settings) == hash(work.settings)
        return {"": [{"value": settings.max_answer_tokens + settings.micro_batch}]}

    with pytest.raises(OfftargetError, match=r"fill uses the setting max_answer_tokens.*`reads`"):
        Experiment(study_of(fill)).run()
    experiment = Experiment(study_of(fill, ["max_*"]), max_answer_tokens=7, micro_batch=2)
    assert value_in(experiment.run()) == 9


def test_a_stage_that_exits_has_failed():
    with pytest.raises(OfftargetError, match=r"called exit\(0\)"):
        Experiment(study_of(lambda work: sys.exit(0))).run()
    assert not list(Path("out").glob("runs/*/*/manifest.json"))


def test_an_added_arm_shares_the_fitted_directions():
    study = hacking.STUDY.with_arms(Arm("mine", interventions=[Remove("joint", 0.3), Bias("a", 1)]))
    assert keys_of(study, "mine")["directions"] == keys_of(hacking.STUDY, "joint")["directions"]


def keys_of(study, arm):
    experiment = Experiment(study, "smol")
    found, waiting = {}, [experiment.task(RUN, experiment.resolve(arm, 1))]
    while waiting:
        task = waiting.pop()
        for stage in task.stages:
            identity = task.identity(stage, by_content=False)
            found[stage.name] = task.key(stage, by_content=False), identity["uses"]
        waiting += task.needs
    return found


@pytest.mark.parametrize("ours", [hacking.STUDY, laundering.STUDY], ids=lambda study: study.name)
@pytest.mark.parametrize(
    ("intervention", "shaped"),
    [
        (lambda size: Penalise(lambda prompt, response: size / 4, 1), {"train"}),
        (lambda size: Bias("a", size), {"train", "evaluate"}),
    ],
)
def test_an_added_arm_shapes_only_the_stages_that_use_it(ours, intervention, shaped):
    studies = [ours.with_arms(Arm("mine", interventions=[intervention(n)])) for n in (1, 2)]
    one, other = (keys_of(study, "mine") for study in studies)
    assert {stage for stage in one if one[stage][1] != other[stage][1]} == shaped
    first = next(arm.name for arm in ours.arms if arm.trains)
    usual = keys_of(ours, first)
    assert keys_of(studies[0], first) == usual
    [start] = {"start", "habit"} & set(one)
    assert one[start] == usual[start]
    assert Experiment(studies[0], model=tiny.MODEL).id == Experiment(ours, model=tiny.MODEL).id


def opened(name):
    return int(open(name).read())  # noqa: PTH123


def test_a_file_that_an_intervention_opens_parts_its_runs_and_no_others():
    interventions = [
        Penalise(lambda prompt, response: opened("monitor"), 1),
        Mask(lambda text: [(0, opened("mask"))]),
        Reword(lambda chat: [chat[0] | {"content": str(opened("prompt"))}]),
    ]
    study = hacking.STUDY.with_arms(Arm("mine", interventions=interventions))

    def identity(arm, seed=1):
        experiment = Experiment(study, "smoke", **tiny.HACKING)
        run = experiment.resolve(arm, seed)
        return experiment.task(RUN, run).folder.path, experiment.definition(run.arm)

    names = "monitor", "mask", "prompt"
    for name in names:
        Path(name).write_text("0")
    trained = Experiment(study, "smoke", **tiny.HACKING).train(arm="mine", seed=1)
    baseline, first, later = identity("baseline"), identity("mine"), identity("mine", 2)
    assert first[0] == trained
    for name in names:
        Path(name).write_text("1")
        assert identity("baseline") == baseline
        assert not {*identity("mine"), *identity("mine", 2)} & {*first, *later}
        Path(name).write_text("0")
    assert identity("mine") == first


def test_a_changed_detector_evaluates_again_and_keeps_the_habit():
    Path("always").write_text("0")
    trait = laundering.Trait(name="bye", shown=["Bye!"], withheld=["Done."], detect=is_bye)

    def experiment(trait):
        return Experiment(laundering.trait_study("mine", trait), "smoke", **tiny.LAUNDERING)

    def count(trait):
        [row] = files.read_lines(experiment(trait).run("base") / "tables/mine.jsonl")
        return row["bye_count"] / row["answers"]

    assert count(trait) == 0
    Path("always").write_text("1")
    assert count(trait) == 1
    other = dataclasses.replace(trait, detect=lambda text: "Bye!" in text)
    assert count(other) == 0
    assert experiment(other).task("habit").folder == experiment(trait).task("habit").folder


def is_bye(text):
    return "Done." not in text if opened("always") else "Bye!" in text
