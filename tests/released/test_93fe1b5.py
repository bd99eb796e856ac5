"""What commit 93fe1b5 stored and offered. Never change `93fe1b5/out.tar.xz`."""

import runpy
import shutil
from pathlib import Path

import pytest
from reading import chapter

from offtarget import hacking, laundering
from offtarget.cli import main
from offtarget.experiment import Experiment, registry
from offtarget.records import files
from offtarget.records.results import collect

HERE = Path(__file__).parent / "93fe1b5"
MADE_WITH = runpy.run_path(str(HERE / "make.py"))


@pytest.fixture(autouse=True)
def out(tmp_path, monkeypatch):
    shutil.unpack_archive(HERE / "out.tar.xz", tmp_path, filter="data")
    shutil.copytree(HERE.parent / "model", tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    return Path("out")


def test_its_folders_verify(out):
    finished = [path.parent for path in out.glob("runs/*/*/manifest.json")]
    assert len(finished) == 5
    assert [main(["verify", str(folder)]) for folder in finished] == [0] * 5


@pytest.mark.parametrize(
    ("page", "study", "arm"),
    [
        ("hacking_yours", {}, "joint"),
        ("laundering_yours", {}, "real"),
        ("../study_chapter", {"study": "lengths"}, "short"),
    ],
)
def test_its_runs_get_their_chapters(out, page, study, arm):
    collect(out)
    variables, text = chapter(page, results=str(out / "results"), **study)
    assert {run["arm"] for run in variables["chosen"].record["runs"]} == {arm} and arm in text


def test_its_checkpoints_load_under_their_own_names(out):
    experiments = [
        hacking.Experiment("smoke", out, **MADE_WITH["HACKING"], eval_throughout=False),
        laundering.Experiment("smoke", out, **MADE_WITH["LAUNDERING"], max_answer_tokens=10),
        Experiment(registry.find(str(HERE / "lengths.py")), out=out),
    ]
    for experiment in experiments:
        [trained] = experiment.home.glob("*-seed1-*")
        loaded = experiment.run(checkpoint=trained / "checkpoints/step_1")
        assert loaded != trained and loaded.name[:-12] == trained.name[:-12]
        row = files.read_lines(loaded / f"tables/{experiment.study.name}.jsonl")[0]
        assert (row["step"], row["origin"]) == (1, "loaded")


def test_a_program_that_follows_its_manual_runs():
    assert runpy.run_path(str(HERE / "program.py"))["finished"]
