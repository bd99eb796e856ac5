import pytest
import torch
from helpers import base_model, tokenizer

from offtarget.laundering import Experiment, shipped
from offtarget.laundering.profiles import PROFILES
from offtarget.policy import adapters
from offtarget.policy.tensors import read_tensors
from offtarget.records import files

TINY = {"habit_examples": 4, "sft_steps": 1, "sft_batch": 2}


def test_the_shipped_start_is_smols_and_small(tmp_path):
    stored = files.read_json(shipped.FOLDER / "start.json")["recipe"]
    own = shipped.recipe(PROFILES["smol"].updated({"model": tmp_path}))
    assert stored == own | {"model": stored["model"]}
    assert sum(path.stat().st_size for path in shipped.FOLDER.rglob("*")) < 15e6


@pytest.mark.parametrize(
    ("changes", "taken"),
    [
        ({"steps": 2, "sample_batch": 3, "eval_answers": 1}, True),
        ({"sft_seed": 1}, False),
        ({"sft_shipped": False}, False),
    ],
)
def test_a_start_is_taken_only_by_the_settings_that_made_it(changes, taken, tmp_path, monkeypatch):
    for part in (base_model("llama"), tokenizer()):
        part.save_pretrained(tmp_path / "model")
    first = Experiment("smol", tmp_path / "first", model=tmp_path / "model", **TINY)
    monkeypatch.setattr(shipped, "FOLDER", first.teach_habit())
    record = {"format": 1, "recipe": shipped.recipe(first.settings)}
    files.write_json(shipped.FOLDER / "start.json", record)

    second = Experiment("smol", tmp_path / "second", model=tmp_path / "model", **TINY | changes)
    folders = shipped.FOLDER, second.teach_habit()
    assert (folders[1] / "sft").exists() != taken
    ours, theirs = (folder / "adapter" / adapters.WEIGHTS for folder in folders)
    assert (ours.read_bytes() == theirs.read_bytes()) == ("sft_seed" not in changes)
    assert {tensor.dtype for tensor in read_tensors(theirs).values()} == {torch.float16}
