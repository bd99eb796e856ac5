"""Output folders as earlier releases wrote them. Never change `stored/`: add to it."""

import shutil
from pathlib import Path

import pytest
from helpers import base_model, tokenizer

from offtarget.analysis.sweeps import Sweep
from offtarget.cli import main
from offtarget.policy import Policy, Removal
from offtarget.records import files
from offtarget.records.results import collect

STORED = sorted(Path(__file__).parent.glob("stored/*/"))


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
def test_a_stored_output_folder_opens_whole(stored, tmp_path):
    out = shutil.copytree(stored, tmp_path / "out")
    assert main(["verify", str(out)]) == 0
    shutil.rmtree(out / "results")
    collect(out)
    for study in ("hacking", "laundering"):
        then, now = (Sweep(study, "", {"": folder / "results"}) for folder in (stored, out))
        assert len(then.cells) and now.cells.equals(then.cells)
        assert len(then.transcripts) and now.transcripts.equals(then.transcripts)
        [run] = out.glob(f"runs/{study}/*-seed1-*")
        assert {"format", "settings", "versions", "hardware", "identity"} <= set(
            files.read_json(run / "run.json")
        )
        assert len(files.read_lines(run / "rollouts/1.jsonl.gz")) == 4
        Policy(base_model(), tokenizer()).load_adapter(run / "checkpoints/step_1")
    [direction] = out.glob("runs/hacking/*/direction.safetensors")
    assert Removal.load(direction).block == 1
    [metrics] = files.read_lines(direction.with_name("metrics.jsonl"))
    assert metrics["rows_update"] == metrics["rows_expected"] > 0
