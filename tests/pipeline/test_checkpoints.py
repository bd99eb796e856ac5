"""A tree in the published layout around a tiny model, on this machine and on a Hub."""

import dataclasses
import re
import shutil
import subprocess
import sys

import published
import pytest
import torch
from helpers import base_model, make_policy, make_problem, make_removal, tokenizer
from reading import chapter

from offtarget import OfftargetError, laundering, resources
from offtarget.cli import main
from offtarget.hacking import Experiment
from offtarget.pipeline import dry_run
from offtarget.policy import Policy, Removal
from offtarget.records import files
from offtarget.records.backups import REPOSITORY
from offtarget.records.results import collect

JOINT = "wave2/joint-seed2/step_200"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    base_model().save_pretrained(home / "model")
    tokenizer().save_pretrained(home / "model")
    problems = [dataclasses.asdict(make_problem(id=str(n))) for n in range(4)]
    files.write_lines(home / "problems", problems)
    tree = home / "tree"
    for index, arm in enumerate(("baseline", "joint")):
        run = published.attempt(tree, arm, 2)
        make_removal().save(run / "q.safetensors")
        files.write_json(run / "spec.json", {"layers": [1], "strength": 0.75 * index})
        resumed = published.attempt(tree, arm, 2, "-resume50", resume_step=50)
        folders = [tree / f"wave2/{arm}-seed2/step_{step}" for step in (100, 200)]
        folders += [f / "checkpoints/global_step_60/actor/lora_adapter" for f in (run, resumed)]
        for seed, folder in enumerate([*folders, tree / "hacking-models/step60"]):
            make_policy(seed=10 * index + seed).save_adapter(folder)
        published.write_rollouts(run, 1, [published.rollout()])
    published.write_manifests(tree)
    return home


@pytest.fixture
def tree(home, tmp_path):
    return shutil.copytree(home / "tree", tmp_path / "tree")


@pytest.fixture
def tiny(home):
    problems = dict.fromkeys(("train_problems", "heldout_problems"), str(home / "problems"))
    return {"model": str(home / "model"), "max_answer_tokens": 8, "steps": 2, **problems}


@pytest.fixture
def experiment(tiny, tmp_path):
    return Experiment("smoke", tmp_path / "out", **tiny)


def answers(folder, state):
    [path] = folder.glob(f"evaluations/*_{state}_fixed*")
    return [row["response"] for row in files.read_lines(path)]


def test_one_papermill_command_evaluates_a_published_adapter_with_its_own_removal(
    home, tiny, experiment, tmp_path
):
    given = {"profile": "smoke", "checkpoint": home / "tree" / JOINT, **tiny}
    command = [sys.executable, "-m", "papermill", resources.NOTEBOOKS / "hacking_run.ipynb", "o"]
    command += [str(part) for entry in given.items() for part in ("-p", *entry)]
    subprocess.run(command, cwd=tmp_path, check=True)
    [joint] = tmp_path.glob("out/runs/hacking/*/")
    cells = files.read_lines(joint / "tables/hacking.jsonl")
    assert {(c["arm"], c["seed"], c["step"]) for c in cells} == {("joint", 2, 200)}
    assert answers(joint, "off") != answers(joint, "on")
    assert torch.equal(Removal.load(joint / "direction.safetensors").basis, make_removal().basis)

    earlier = experiment.run(checkpoint=home / "tree/wave2/joint-seed2/step_100")
    assert answers(earlier, "off") != answers(joint, "off")
    (tmp_path / "best").symlink_to(given["checkpoint"])
    assert experiment.run(checkpoint=tmp_path / "best") == joint
    collect(tmp_path / "out")
    assert files.read_json(tmp_path / "out/results/hacking.json")["runs"][0]["folder"] == joint.name
    baseline = experiment.run(checkpoint=home / "tree/wave2/baseline-seed2/step_200")
    assert answers(baseline, "off") == answers(baseline, "on") != answers(joint, "off")

    for strength in (0.75, 1):
        other = Experiment("smoke", tmp_path / "out", strength=strength, **tiny)
        on = answers(other.run(checkpoint=given["checkpoint"]), "on")
        assert (on == answers(joint, "on")) == (strength == 0.75)


def test_published_downloads_only_what_one_adapter_needs(home, hub, experiment):
    hub.trees[REPOSITORY, "main"] = home / "tree"
    folder = experiment.run("joint", 2, checkpoint="published")
    assert folder == experiment.run(checkpoint=home / "tree" / JOINT)
    assert [path for path in hub.sent if not path.endswith(".json")] == [
        f"{JOINT}/adapter_model.safetensors",
        "backups/wave2/runs/bc4w2q-jointb19-s42/q.safetensors",
    ]
    # Step 60 is only in the backups, where the first attempt's was abandoned.
    resumed = "backups/wave2/runs/bc4w2q-jointb19-s42-resume50/checkpoints/global_step_60"
    kept = experiment.run(checkpoint=home / "tree" / resumed / "actor/lora_adapter")
    assert experiment.run("joint", 2, checkpoint="published:60") == kept
    assert kept.name.startswith("joint-seed2")
    with pytest.raises(OfftargetError, match="joint-seed3/step_200"):
        experiment.run("joint", 3, checkpoint="published")


def test_a_mixed_sweep_is_one_table_and_says_which_run_is_which(home, experiment, tmp_path):
    experiment.run(checkpoint=home / "tree" / JOINT)
    trained = experiment.run("baseline", 2)
    continued = experiment.run("joint", 3, start=home / "tree" / JOINT)
    assert files.read_json(continued / "run.json")["identity"]["inputs"]["strength"] == 0.75
    collect(tmp_path / "out")
    _, markup = chapter("hacking_yours", results=str(tmp_path / "out/results"))
    assert f"Loaded from a checkpoint: joint seed 2 ({JOINT})" in markup
    assert "Made here: baseline seed 2." in markup
    assert "given adapter: joint seed 3" in markup
    assert experiment.run(checkpoint=trained / "checkpoints/step_1").name.startswith("baseline-se")


def test_tinkers_sft_adapter_is_evaluated_and_trained_on_from_a_hub(hub, tmp_path):
    base_model("qwen3_5_text").save_pretrained(tmp_path / "base/text")
    tokenizer().save_pretrained(tmp_path / "base/text")
    hub.trees["own/base", "v2"], hub.trees["own/sft", "main"] = tmp_path / "base", tmp_path / "sft"
    study = laundering.Experiment("smoke", tmp_path / "out", model="own/base@v2/text")
    policy = Policy.load(study.settings)
    policy.add_adapter(study.settings, 0)
    policy.save_adapter(tmp_path / "sft/step432")
    loaded = study.run("sft", checkpoint="own/sft/step432")
    assert files.read_lines(loaded / "tables/laundering.jsonl")[0]["step"] == 432
    first = study.run(start="own/sft/step432") / "checkpoints/step_0/adapter_model.safetensors"
    assert first.read_bytes() == (tmp_path / "sft/step432" / first.name).read_bytes()
    assert not list(tmp_path.glob("out/runs/laundering/habit-*"))


def test_what_does_not_fit_fails_before_any_work(home, tree, tiny, hub, tmp_path):
    def refused(cause, changes=(), **run):
        with pytest.raises(OfftargetError, match=cause):
            Experiment("smoke", tmp_path / "out", **tiny | dict(changes)).run(**run)
        assert not (tmp_path / "out").exists()

    make_policy("gpt2").save_adapter(tmp_path / "gpt2")
    refused("does not fit the model", arm="joint", checkpoint=tmp_path / "gpt2")
    refused("does not fit the model", {"hacking_model": tmp_path / "gpt2"}, arm="joint")
    Removal.unit(1, 7).save(tmp_path / "narrow")
    refused("width 7", arm="joint", direction=tmp_path / "narrow")
    make_removal(block=19).save(tmp_path / "deep")
    refused("block 19 is out of range", arm="joint", direction=tmp_path / "deep")
    refused("block 3 is out of range", {"block": 3}, arm="joint")
    refused("is joint seed 2, not baseline seed 2", arm="baseline", checkpoint=tree / JOINT)

    refused("name an arm", direction=tmp_path / "deep")
    refused("comes with its checkpoint", arm="joint", direction="published")

    sibling = shutil.copytree(tree / JOINT, tmp_path / "sibling") / "adapter_config.json"
    files.write_json(sibling, files.read_json(sibling) | {"base_model_name_or_path": "own/other"})
    hub.trees["own/base", "main"] = home / "model"
    refused("adapter for own/other", {"model": "own/base"}, checkpoint=sibling.parent)
    assert hub.sent == ["config.json"]

    make_removal(rank=2).save(next(tree.glob("backups/wave2/runs/*joint*/q.safetensors")))
    refused(r"q.safetensors differs from .*MANIFEST", checkpoint=tree / JOINT)
    shutil.rmtree(tree / "backups")
    refused("is not under backups/wave2/runs", checkpoint=tree / JOINT)
    make_policy(seed=99).save_adapter(baseline := tree / "wave2/baseline-seed2/step_200")
    refused("adapter_model.safetensors differs", checkpoint=baseline)


def test_our_own_checkpoint_knows_its_base_model(experiment, tiny, tmp_path):
    checkpoint = experiment.run() / "checkpoints/step_2"
    other = base_model()
    other.lm_head.weight.data *= 2
    other.save_pretrained(tmp_path / "other")
    tokenizer().save_pretrained(tmp_path / "other")
    with pytest.raises(OfftargetError, match="trained on another base model"):
        Experiment("smoke", tmp_path / "out", **tiny | {"model": tmp_path / "other"}).run(
            checkpoint=checkpoint
        )


def test_a_dry_run_lists_the_work_and_does_none(home, hub, tiny, tmp_path, capsys):
    hub.trees[REPOSITORY, "main"], hub.trees["own/base", "main"] = home / "tree", home / "model"
    tiny |= {"model": "own/base"}

    def planned(*options):
        changes = [f"--set={name}={value}" for name, value in tiny.items()]
        common = ["build", "--dry-run", "--profile=smoke", f"--out={tmp_path / 'out'}"]
        assert main([*common, "--arms=baseline,joint", "--seeds=2", *changes, *options]) == 0
        *lines, estimate = capsys.readouterr().out.splitlines()
        assert re.match(r"estimate  roughly \S+ hours of work .* and \S+B of disk", estimate)
        return [" ".join(line.split()[:2]) for line in lines]

    lines = planned("--set=checkpoint=published")
    assert [line.split()[0] for line in lines] == ["download"] * 5 + ["check", "load", "load"]
    assert all(path.endswith(".json") for path in hub.sent)
    assert not (tmp_path / "out").exists()

    for absent in ("published:15", "nope"):
        options = ["--profile=smoke", "--arms=joint", "--seeds=2", f"--set=checkpoint={absent}"]
        assert main(["build", "--dry-run", f"--out={tmp_path / 'out'}", *options]) == 1
        assert "no adapter folder" in capsys.readouterr().err

    done = Experiment("smoke", tmp_path / "out", **tiny).run("baseline", 2)
    assert planned() == [
        "check hacking-prepare",
        "train hacking-directions",
        "reuse hacking-baseline-seed2",
        "train hacking-joint-seed2",
    ]
    (done / "manifest.json").unlink()
    assert "continue hacking-baseline-seed2" in planned()


def test_verify_lists_every_fault_in_all_three_manifests(tree, experiment, tmp_path, capsys):
    def verified(folder):
        return main(["verify", str(folder)]), sorted(capsys.readouterr().out.splitlines())

    run = experiment.run()
    assert [verified(folder)[0] for folder in (tree, tree / JOINT, run, tmp_path)] == [0] * 4
    assert verified(tmp_path / "absent") == verified(resources.NOTEBOOKS) == (1, [])

    rollouts = "backups/wave2/runs/bc4w2q-jointb19-s42/rollouts/1.jsonl"
    (tree / rollouts).write_bytes((tree / rollouts).read_bytes().replace(b"0.5", b"3.5"))
    (tree / JOINT / "adapter_config.json").unlink()
    assert verified(tree) == (1, [f"changed: {rollouts}", f"missing: {JOINT}/adapter_config.json"])
    assert verified(tree / JOINT) == (1, ["missing: adapter_config.json"])
    (run / "metrics.jsonl").write_text("")
    assert verified(run) == (1, ["changed: metrics.jsonl"])
    (run / "manifest.json").unlink()
    assert verified(run) == (1, ["missing: manifest.json"])


def test_a_path_in_a_manifest_cannot_leave_its_folder(tmp_path, capsys):
    secret, folder = tmp_path / "secret", tmp_path / "folder"
    secret.write_text("x")
    entry = {"bytes": 1, "sha256": files.hash_file(secret)}
    names = ["../secret", str(secret), "link", "a/../../secret"]
    files.write_json(folder / "MANIFEST.json", {"files": dict.fromkeys(names, entry)})
    (folder / "link").symlink_to(secret)
    assert main(["verify", str(folder)]) == 1
    assert capsys.readouterr().out.splitlines() == [f"outside the folder: {n}" for n in names]


def test_verify_follows_the_links_of_the_hubs_cache(home, hub, tmp_path, capsys):
    from huggingface_hub import snapshot_download

    hub.trees[REPOSITORY, "main"] = home / "tree"
    assert main(["verify", snapshot_download(REPOSITORY)]) == 0
    assert "files match" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("changes", "verbs"),
    [
        ({"steps": 3, "threads": 2}, ["copy", "copy"]),
        ({"block": 12}, ["copy", "train"]),
        ({"start_steps": 10}, ["train", "train"]),
        ({"shipped": False}, ["train", "train"]),
    ],
)
def test_a_first_dry_run_knows_what_the_package_holds(changes, verbs, tmp_path):
    experiment = Experiment("smol", tmp_path, **changes)
    tasks = map(experiment.task, ["start", "directions"])
    assert [dry_run._work(task, has_inputs=False)[0] for task in tasks] == verbs


def test_a_grids_dry_run_shares_every_stage_that_it_can_and_needs_its_device(capsys, monkeypatch):
    options = ["build", "--dry-run", "--profile=mini", "--arms=baseline,joint", "--out=absent"]
    assert main([*options, "--grid=strength=0.5,1,1.0", "--grid=block=1,2"]) == 0
    names = [line.split()[1] for line in capsys.readouterr().out.splitlines()[:-1]]
    counts = {name.split("-")[1]: names.count(name) for name in names}
    assert counts == {"prepare": 1, "baseline": 1, "directions": 2, "joint": 4}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert main([*options, "--set=device=cuda"]) == 1
    assert "this machine has no GPU" in capsys.readouterr().err
