"""What really runs again, on the smallest settings."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tiny
from filelock import FileLock

from offtarget import OfftargetError, hacking, laundering, resources
from offtarget.experiment import Experiment, shipping, status
from offtarget.experiment.study import RUN
from offtarget.hacking.study import STUDY
from offtarget.records import files, progress
from offtarget.records.results import collect

SMOL_REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
SMOL_WEIGHTS = "b211ef4bc39c414797c3978d21e37f7a0b821f3895892542128539a45f7f44a4"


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

    class Counting(Experiment):
        def _work(self, task, stage):
            ran.append(stage.name)
            super()._work(task, stage)

    return Counting(STUDY, "smoke", out, **tiny.HACKING | changes), ran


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
        (hacking, "steering", tiny.HACKING | {"propensity_every": 1, "trace": True}),
        (laundering, "removed", tiny.LAUNDERING),
    ],
)
def test_no_stage_uses_a_setting_that_its_key_lacks(study, arm, changes, tmp_path):
    """To use one is an error."""
    folder = study.Experiment("smoke", tmp_path, **changes).run(arm, 1)
    assert (folder / "manifest.json").exists()


def test_the_stage_that_no_run_needs_reads_all_that_it_uses(out):
    folder = hacking.Experiment("smoke", out, **tiny.HACKING).make("suppression")
    assert files.read_lines(folder / "tables/hacking_suppression.jsonl")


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
    shipping.ship(ours.task("habit"))
    theirs = laundering.Experiment("smoke", tmp_path / "theirs", **tiny.LAUNDERING | changes)
    folders.append(theirs.teach_habit())
    assert (folders[1] / "sft").exists() != taken
    weights = {(folder / "adapter/adapter_model.safetensors").read_bytes() for folder in folders}
    assert len(weights) == 1 + ("sft_seed" in changes)


@pytest.mark.parametrize(
    ("study", "arm", "kinds"),
    [(hacking, "joint", ["start", "directions"]), (laundering, "real", ["habit"])],
)
def test_a_default_run_takes_what_we_ship(study, arm, kinds, tmp_path, monkeypatch):
    """A tiny model stands in for the download, so only the recipes' hash of weights is changed."""
    starts = shutil.copytree(resources.STARTS, tmp_path / "starts")
    monkeypatch.setattr(resources, "STARTS", starts)
    for path in starts.glob("*/*/recipe.json"):
        record = files.read_json(path)
        assert record["recipe"]["weights"] == SMOL_WEIGHTS
        record["recipe"]["weights"] = files.hash_folder(Path(tiny.MODEL), ["*.safetensors"])
        files.write_json(path, record)
    default = study.Experiment().settings
    assert default.revision == SMOL_REVISION
    experiment = study.Experiment(out=tmp_path, model=tiny.MODEL)
    run = experiment.task(RUN, experiment.resolve(arm, 13))
    for task in map(run.other, kinds):
        assert shipping.shipped(task), f"the recipe of {task.kind} is stale: see data/starts"
        assert files.read_json(experiment._make(task) / "run.json")["shipped"]
    assert sum(path.stat().st_size for path in (starts / run.study.name).rglob("*")) < 15e6
