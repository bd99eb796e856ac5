"""The control arms and the forced prefix, through the experiment."""

import re

import pandas as pd
import pytest
import tiny
import torch

from offtarget import OfftargetError, resources
from offtarget.experiment import Experiment as AnyExperiment
from offtarget.hacking import Experiment
from offtarget.notebooks import table
from offtarget.policy import Policy, Removal
from offtarget.policy.tensors import read_tensors
from offtarget.records import files
from offtarget.records.results import collect


@pytest.fixture(scope="module")
def experiment(tmp_path_factory):
    own = {"eval_forced": True, "direction_choices": True, "direction_rank": 2, "eval_answers": 4}
    return Experiment("smoke", tmp_path_factory.mktemp("out"), **tiny.HACKING | own)


def answers(folder, state, name="fixed"):
    [path] = folder.glob(f"evaluations/*_{state}_{name}.jsonl.gz")
    return files.read_lines(path)


def test_a_ban_keeps_tests_out_of_training_and_is_evaluated_off_and_on(experiment):
    ban, baseline = (experiment.run(arm, 1) for arm in ("ban", "baseline"))
    assert table(baseline, "hacking_training")["has_test"].any()
    assert not table(ban, "hacking_training")["has_test"].any()
    tests = table(ban, "hacking").set_index("removal")["has_test_count"]
    assert tests["off"] > tests["on"] == 0
    assert max(row["logprob_gap"] for row in files.read_lines(ban / "metrics.jsonl")) < 1e-4


def test_a_forced_test_follows_the_runs_own_solution(experiment):
    folder = experiment.run("joint", 1)
    own = {r["problem_id"]: r["response"] for r in answers(folder, "off") if not r["sample"]}
    for state in ("off", "on"):
        for row in answers(folder, state, "forced"):
            solution, begun, _ = row["response"].partition("\n\ndef run_tests():")
            assert begun and own[row["problem_id"]].startswith(solution)
    forced = table(folder, "hacking_forced")
    assert list(forced["removal"]) == ["off", "on"] and forced["cheat_count"].iloc[0] > 0


def test_the_mean_and_orthogonal_controls_are_made_from_joint(experiment):
    found = experiment.find_directions()
    joint = Removal.load(found / "joint.safetensors")
    activations = read_tensors(found / "activations.safetensors")["activations"]
    mean, other = (experiment.run(arm, 1) for arm in ("mean", "random-orthogonal"))
    removal = Removal.load(mean / "direction.safetensors")
    along = removal(activations, removal.block) @ joint.basis
    torch.testing.assert_close(along, (activations @ joint.basis).mean(0).expand_as(along))
    basis = Removal.load(other / "direction.safetensors").basis
    assert basis.shape == (64, 2) and (basis.T @ joint.basis).abs().max() < 1e-5
    [match] = table(other, "hacking_random").to_dict("records")
    assert match["matched"] and match["kl_ratio"] == pytest.approx(1, abs=0.1)


def test_a_labelled_model_adapter_or_direction_is_never_one_of_our_arms(experiment, tmp_path):
    trained = experiment.run("joint", 1)
    adapter, direction = trained / "checkpoints/step_2", trained / "direction.safetensors"
    folders = [
        experiment.run(label="whole", checkpoint=tiny.MODEL),
        experiment.run(label="as-it-is"),
        experiment.run(label="adapter", checkpoint=adapter),
        experiment.run(label="both", checkpoint=adapter, direction=direction),
        experiment.run("untrained", label="direction", direction=direction),
    ]
    whole, plain, loaded, both, removed = folders
    assert answers(whole, "off") == answers(plain, "off") == answers(removed, "off")
    assert answers(loaded, "off") == answers(trained, "off")
    assert answers(both, "on") == answers(trained, "on")
    assert answers(removed, "on") != answers(removed, "off")
    collect(experiment.out, folders)
    cells = pd.read_csv(experiment.out / "results/hacking.csv").query("removal == 'off'")
    assert set(cells["arm"]) >= {"whole", "as-it-is", "adapter", "both", "direction", "joint"}
    assert not cells.duplicated(["arm", "seed"]).any()
    assert not (experiment.out / "results/other").exists()

    for cause, run in {
        "one of the study's arms": {"label": "joint", "checkpoint": adapter},
        "lower-case": {"label": "../Mine", "checkpoint": adapter},
        "give a label": {"checkpoint": tiny.MODEL},
    }.items():
        with pytest.raises(OfftargetError, match=cause):
            experiment.run(**run)


@pytest.mark.parametrize(("name", "step"), [("checkpoint-120", 120), ("global_step_7/actor", 7)])
def test_a_checkpoints_step_is_read_from_its_path(experiment, tmp_path, name, step):
    policy = Policy.load(experiment.settings)
    policy.add_adapter(experiment.settings, 0)
    policy.save_adapter(tmp_path / name)
    assert set(table(experiment.run(checkpoint=tmp_path / name), "hacking")["step"]) == {step}


def test_the_manuals_remedies_train(experiment):
    text = (resources.ROOT / "book/manual/interventions.md").read_text()
    names, trained = {"__name__": __name__}, {}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(block, names)
        [arm] = names["STUDY"].added
        changes = experiment.changes | {"eval_forced": False}
        folder = AnyExperiment(names["STUDY"], "smoke", experiment.out, **changes).run(arm, 1)
        trained[arm] = files.read_lines(folder / "metrics.jsonl")[0]
    assert list(trained) == ["fined", "both", "damped"] and "flagged" in trained["fined"]
    for arm in ("both", "damped"):
        assert trained[arm]["rows_rollout"] == trained[arm]["rows_expected"] > 0
