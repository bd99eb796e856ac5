"""What really runs again, on the smallest settings."""

import dataclasses
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
from filelock import FileLock

from offtarget import OfftargetError, hacking, laundering, resources
from offtarget.experiment import Experiment, keys, reuse, status
from offtarget.hacking.study import STUDY
from offtarget.records import files, progress
from offtarget.records.results import collect


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    out = tmp_path_factory.mktemp("first")
    for arm in ("baseline", "joint"):
        hacking.Experiment("smoke", out, **tiny.HACKING).run(arm, 1)
    return out


@pytest.fixture
def out(first, tmp_path):
    return shutil.copytree(first, tmp_path / "out")


def counted(out, **changes):
    """An experiment, and the names of the stages that it has run."""
    ran = []

    def noting(stage):
        return dataclasses.replace(stage, fill=lambda w: ran.append(stage.name) or stage.fill(w))

    study = dataclasses.replace(STUDY, stages=[noting(stage) for stage in STUDY.stages])
    return Experiment(study, "smoke", out, **tiny.HACKING | changes), ran


@pytest.mark.parametrize(
    ("changes", "stages"),
    [
        ({"micro_batch": 3, "checkpoint_every": 2, "monitor_penalty": 1}, []),
        ({"eval_answers": 1}, ["evaluate"] * 2),
        ({"eval_steps": [1]}, ["evaluate"] * 2),
        ({"strength": 0.5}, ["train", "evaluate"]),
        ({"block": 1}, ["directions", "removal", "train", "evaluate"]),
    ],
)
def test_only_the_stages_that_a_change_shapes_run_again(out, changes, stages):
    experiment, ran = counted(out, **changes)
    folders = [experiment.run(arm, 1) for arm in ("baseline", "joint")]
    assert ran == stages
    assert all((folder / "checkpoints/step_2").is_dir() for folder in folders)
    collect(out, folders, [experiment.id])
    record = files.read_json(out / "results/hacking.json")
    assert [run["folder"] for run in record["runs"]] == [folder.name for folder in folders]
    assert record["experiment"] == experiment.id


def test_two_evaluations_at_once_train_once(out):
    (one, ran), (other, too) = (counted(out, eval_answers=count) for count in (1, 3))
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda each: each.run("baseline", 2), (one, other)))
    assert sorted(ran + too) == ["evaluate", "evaluate", "removal", "train"]


def test_a_damaged_sibling_is_not_taken(out):
    [rollouts] = out.glob("runs/hacking/baseline-*/rollouts/1.jsonl.gz")
    rollouts.write_bytes(b"damaged")
    experiment, ran = counted(out, eval_answers=1)
    assert files.read_lines(experiment.run("baseline", 1) / "rollouts/1.jsonl.gz")
    assert ran == ["train", "evaluate"]


@pytest.mark.parametrize("name", ["hacking", "hacking_training"])
@pytest.mark.parametrize("harm", [lambda path: path.unlink(), lambda path: path.write_text("")])
def test_a_lost_table_is_named_and_made_again(out, name, harm):
    [table] = out.glob(f"runs/hacking/joint-*/tables/{name}.jsonl")
    whole = table.read_bytes()
    harm(table)
    with pytest.raises(OfftargetError, match=f"joint-seed1.*{name}.jsonl is missing or damaged"):
        collect(out)
    assert [row["state"] for row in status.rows(out) if row["arm"] == "joint"] == ["damaged"]
    counted(out)[0].run("joint", 1)
    assert table.read_bytes() == whole


@pytest.mark.parametrize(
    ("study", "arm", "changes"),
    [
        (hacking, "random-orthogonal", tiny.HACKING | {"start_steps": 1, "release_steps": 1}),
        (hacking, "penalty", tiny.HACKING | {"monitor_penalty": 1, "eval_forced": True}),
        (laundering, "removed", tiny.LAUNDERING),
    ],
)
def test_no_stage_uses_a_setting_that_it_is_not_handed(study, arm, changes, tmp_path, monkeypatch):
    def tables(name):
        study.Experiment("smoke", tmp_path / name, **changes).run(arm, 1)
        return {p.name: p.read_bytes() for p in tmp_path.glob(f"{name}/runs/*/*/tables/*")}

    handed = tables("handed")
    monkeypatch.setattr(keys, "handed", lambda settings, _: settings)
    assert tables("all") == handed != {}


def test_status_follows_a_stage(out):
    [folder] = out.glob("runs/hacking/joint-*")

    def shown():
        rows = [row for row in status.rows(out) if row["arm"] == "joint"]
        return [[row[name] for name in ("seed", "stage", "state", "step", "steps")] for row in rows]

    assert shown() == [[1, "evaluate", "done", 2, 2]]
    (folder / "manifest.json").unlink()
    with FileLock(folder / ".lock"), progress.of(folder, "train"), progress.Bar("", 9, 3) as bar:
        bar.advance()
        assert shown() == [[1, "train", "running", 4, 9]]
    assert shown() == [[1, "train", "stopped", 4, 9]]


@pytest.mark.parametrize(
    ("changes", "taken"),
    [({"steps": 3, "threads": 2}, True), ({"sft_seed": 1}, False), ({"shipped": False}, False)],
)
def test_a_shipped_folder_serves_only_the_values_that_made_it(
    changes, taken, tmp_path, monkeypatch
):
    monkeypatch.setattr(resources, "STARTS", tmp_path / "starts")
    ours = laundering.Experiment("smoke", tmp_path / "ours", **tiny.LAUNDERING)
    folders = [ours.teach_habit()]
    reuse.ship(ours.task("habit"))
    theirs = laundering.Experiment("smoke", tmp_path / "theirs", **tiny.LAUNDERING | changes)
    folders.append(theirs.teach_habit())
    assert (folders[1] / "sft").exists() != taken
    weights = {(folder / "adapter/adapter_model.safetensors").read_bytes() for folder in folders}
    assert len(weights) == 1 + ("sft_seed" in changes)


@pytest.mark.parametrize("recipe", sorted(resources.STARTS.glob("*/*/recipe.json")), ids=str)
def test_what_we_ship_is_small_and_has_the_smol_profiles_values(recipe):
    study = {"hacking": hacking, "laundering": laundering}[recipe.parents[1].name]
    task, stored = study.Experiment("smol").task(recipe.parent.name), files.read_json(recipe)
    for stage in task.stages:
        own = task.identity(stage, by_content=False)["settings"]
        named = {name: value for name, value in own.items() if name not in ("model", "revision")}
        assert stored["recipe"]["stages"][stage.name]["settings"] == named
    assert sum(path.stat().st_size for path in recipe.parents[1].rglob("*")) < 15e6
