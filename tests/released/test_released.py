"""What commit ba9f211 stored and offered. Never change `out/`, `model/` or `keys.json`."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
from reading import chapter

from offtarget import hacking, laundering
from offtarget.cli import main
from offtarget.records import files
from offtarget.records.results import collect

HERE = Path(__file__).parent
KEYS = json.loads((HERE / "keys.json").read_text())
MADE_WITH = runpy.run_path(str(HERE / "make.py"))


@pytest.fixture(autouse=True)
def out(tmp_path, monkeypatch):
    for name in ("out", "model"):
        shutil.copytree(HERE / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    return Path("out")


def experiments(**changes):
    return (
        hacking.Experiment("smoke", "out", **MADE_WITH["HACKING"] | changes),
        laundering.Experiment("smoke", "out", **MADE_WITH["LAUNDERING"] | changes),
    )


def test_its_finished_folders_verify(out):
    finished = [path.parent for path in out.glob("runs/*/*/manifest.json")]
    assert len(finished) == 5
    assert [main(["verify", str(folder)]) for folder in finished] == [0] * 5


@pytest.mark.parametrize(("study", "arm"), [("hacking", "joint"), ("laundering", "real")])
def test_its_runs_get_their_chapters(out, study, arm):
    collect(out)
    variables, text = chapter(f"{study}_yours", results=str(out / "results"))
    assert arm in set(variables["chosen"].cells["arm"]) and arm in text


def test_a_new_run_leaves_its_runs_in_a_table_of_their_own(out):
    again = experiments()[1].run("real", 1)
    assert again.name != KEYS["real"]
    collect(out, [again])
    assert len(list(out.glob("results/**/laundering.csv"))) == 2


def test_its_checkpoints_load_under_their_own_names_and_direction(out):
    first, second = experiments()
    trained = out / "runs/hacking" / KEYS["joint"]
    loaded = first.run(checkpoint=trained / "checkpoints/step_2")
    assert loaded.name.startswith("joint-seed1-")
    name = "direction.safetensors"
    assert (loaded / name).read_bytes() == (trained / name).read_bytes()
    loaded = second.run(checkpoint=out / "runs/laundering" / KEYS["real"] / "checkpoints/step_2")
    assert files.read_lines(loaded / "tables/laundering.jsonl")[0]["step"] == 2


def test_a_program_that_uses_every_public_name_runs():
    assert runpy.run_path(str(HERE / "program.py"))["finished"]
