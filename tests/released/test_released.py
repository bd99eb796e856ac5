"""What commit ba9f211 stored and offered. Never change `out/`, `model/` or `keys.json`."""

import json
import runpy
import shutil
from pathlib import Path

import pandas as pd
import pytest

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


def test_the_same_values_reuse_its_folders_and_a_new_seed_joins_their_table(out):
    first, second = experiments()
    before = {path: files.hash_file(path) for path in out.glob("runs/*/*/**/*.*")}
    found = {
        "directions": first.find_directions(),
        "joint": first.run("joint", 1),
        "habit": second.teach_habit(),
    }
    assert {name: folder.name for name, folder in found.items()} == {k: KEYS[k] for k in found}
    collect(out, [first.run("joint", 3)])
    assert {path: files.hash_file(path) for path in before} == before
    runs = pd.read_csv("out/results/hacking.csv")[["arm", "seed"]].drop_duplicates()
    assert runs.values.tolist() == [["baseline", 1], ["joint", 1], ["joint", 3]]
    assert not list(out.glob("results/other/hacking-*"))


def test_its_stopped_run_resumes(out):
    stopped = out / "runs/hacking" / KEYS["unfinished"]
    [first, _] = files.read_lines(stopped / "metrics.jsonl")
    assert experiments()[0].run("baseline", 2) == stopped
    assert files.read_lines(stopped / "metrics.jsonl")[0] == first
    assert main(["verify", str(stopped)]) == 0


def test_a_run_that_a_correction_changed_is_kept_but_not_reused(out):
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


@pytest.mark.parametrize("study", [hacking, laundering])
def test_its_miniatures_are_found_by_their_keys(study, out):
    name = study.__name__.rpartition(".")[2]
    folder = out / "runs" / name / KEYS[f"{name} smoke miniature"]
    shutil.copytree("model", folder / "model")
    files.write_json(folder / "manifest.json", {"format": 1, "files": {}})
    assert study.Experiment("smoke", out).prepare() == folder / "model"


def test_a_program_that_uses_every_public_name_runs():
    assert runpy.run_path(str(HERE / "program.py"))["finished"]
