"""The copy of a user's study that a build leaves in its output folder."""

import shlex
import shutil
from pathlib import Path

import pytest
import tiny

from offtarget.pipeline.planning import Asked, Plan
from offtarget.records import files

STUDY = """
import json
from pathlib import Path

from offtarget.behaviours import Behaviour
from offtarget.experiment import Arm, RewardSettings, reward_study
from offtarget.interventions import Remove

FILES = ["words.txt"]
JUDGE = "https://me:hunter2@judge.invalid/v1"


def key():
    return Path("key.txt").read_text()


def reward(prompt, response, settings):
    from helping.counts import count

    return count(response, Path("words.txt").read_text())


STUDY = reward_study(
    "mine",
    question="Why?",
    settings=RewardSettings(model={model!r}),
    training="data/train.csv",
    heldout=json.loads((Path(__file__).parent / "held.json").read_text()),
    reward=reward,
    measures={{"é": len, "far": Behaviour({far!r}, lambda prompt, response: 0)}},
    arms=[Arm("real", interventions=[Remove("away.safetensors")])],
)
"""


@pytest.mark.parametrize("folder", [".", "code", "../beside"])
def test_the_copy_alone_is_the_same_study_and_holds_no_secret(tmp_path, monkeypatch, folder):
    home, far = tmp_path / "first/work", tmp_path / "first/far/probes.txt"
    contents = {
        f"{folder}/mine.py": STUDY.format(model=tiny.MODEL, far=str(far)),
        f"{folder}/helping/counts.py": "from .inner import count",
        f"{folder}/helping/inner.py": "def count(text, word): return text.count(word)",
        f"{folder}/held.json": '["Is it \\"held\\" out?"]',
        "data/train.csv": "prompt\nWhat is trained on?\n",
        "words.txt": "e",
        "away.safetensors": "a direction",
        "key.txt": "hunter2",
        far: "What is far away?",
    }
    home.mkdir(parents=True)
    for name, text in contents.items():
        files.write_bytes(home / name, text.encode())
    monkeypatch.chdir(home)
    plan = Plan.of(Asked(tmp_path / "out", study=f"{folder}/mine.py", changes={"steps": "3"}))
    experiment = plan.points[0].experiment
    script, first = plan.study_copy.write(tmp_path / "out", experiment), experiment.id
    assert plan.study_copy.left_out == ["key.txt"]
    assert not any(b"hunter2" in p.read_bytes() for p in script.parent.rglob("*") if p.is_file())

    monkeypatch.chdir(script.parent / plan.study_copy.workplace)
    shutil.rmtree(tmp_path / "first")
    command = shlex.split(script.read_text().splitlines()[-1])
    study = command[command.index("--study") + 1]
    changes = dict(word.split("=") for word in command if "=" in word)
    again = Plan.of(Asked(Path("out"), study=study, changes=changes))
    assert again.points[0].experiment.id == first and Path("words.txt").read_text() == "e"
