import hashlib

from helpers import base_model, tokenizer

from offtarget.laundering import Experiment
from offtarget.laundering.profiles import PROFILES
from offtarget.records import files
from offtarget.records.hub import commits


def test_the_paper_models_commit_is_recorded_and_pins_a_later_build(hub, tmp_path):
    name, first, later = PROFILES["paper"].model, tmp_path / "first", tmp_path / "later"
    for folder, family in ((first, "llama"), (later, "qwen2")):
        base_model(family).save_pretrained(folder)
        tokenizer().save_pretrained(folder)

    def taught(**pinned):
        commits.clear()
        short = {"sft_steps": 1, "sft_batch": 1, "habit_examples": 4}
        return Experiment(
            "smoke", out=tmp_path / "out", model=name, **short, **pinned
        ).teach_habit()

    hub.trees[name, "main"] = hub.trees[name, "earlier"] = first
    folder, commit = taught(), hashlib.sha1(str(first).encode()).hexdigest()
    assert files.read_json(folder / "run.json")["commits"] == {name: commit}
    hub.trees[name, "main"] = later
    assert taught(revision=commit) == folder != taught()
