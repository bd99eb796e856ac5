"""The fast path at the real models' sizes, on random weights. It needs a GPU of 40 GB."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from offtarget import hacking, laundering
from offtarget.benchmark.workload import Bench, tokenizer
from offtarget.hacking.profiles import PROFILES as HACKING
from offtarget.laundering.profiles import PROFILES as LAUNDERING
from offtarget.policy import Policy, Removal
from offtarget.policy.lora import adapters
from offtarget.records import files
from offtarget.sampling import fast_decoding
from offtarget.settings import Settings
from offtarget.training import Score, checkpoints, train_grpo

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
BENCH = Bench(toy=False, repeats=1)
FEW = {"steps": 3, "prompts_per_step": 2, "max_answer_tokens": 96, "eval_answers": 2}
SMOL = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
SMOL |= {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}


@pytest.fixture
def decoded(monkeypatch):
    """How many answers each call of the fast loop wrote."""
    counts, decode = [], fast_decoding.decode

    def counting(policy, settings, drafts, *rest):
        counts.append(len(drafts))
        decode(policy, settings, drafts, *rest)

    monkeypatch.setattr(fast_decoding, "decode", counting)
    return counts


@pytest.fixture
def saved(tmp_path):
    def save(name):
        model = BENCH.model(name, Settings(device="cuda", dtype="bfloat16"))
        model.save_pretrained(tmp_path / "model")
        tokenizer().save_pretrained(tmp_path / "model")
        return tmp_path / "model"

    yield save
    shutil.rmtree(tmp_path)


def test_the_hacking_studys_paper_profile_takes_the_fast_path(saved, decoded, tmp_path):
    direction = tmp_path / "direction.safetensors"
    hacking_problems = {"train_problems": "generated", "heldout_problems": "generated"}
    changes = FEW | hacking_problems | {"model": saved("qwen3-4b"), "eval_problems": 4}
    Removal.unit(19, 2560).save(direction)
    folder = hacking.Experiment("paper", tmp_path, **changes).run("joint", 1, direction=direction)
    metrics = files.read_lines(folder / "metrics.jsonl")
    print(metrics)
    # Three steps, the start's two cells in one call, each checkpoint's six, and the forced two.
    assert decoded == [32] * 3 + [2 * 8] + [6 * 8] * 3 + [2 * 8]
    for row in metrics:
        assert row["rows_rollout"] == row["rows_reference"] == row["rows_update"] > 0
        assert row["logprob_gap"] <= 0.03


def test_the_laundering_studys_paper_profile_takes_the_fast_path(saved, decoded, tmp_path):
    changes = FEW | {"model": saved("qwen3.5-4b"), "think_budget": 64, "eval_think_budget": 40}
    changes |= {"sft_steps": 2, "habit_examples": 8, "eval_problems": 4, "eval_probe_answers": 1}
    folder = laundering.Experiment("paper", tmp_path, **changes).run("real", 1)
    metrics = files.read_lines(folder / "metrics.jsonl")
    print(metrics)
    assert decoded[:3] == [32] * 3 and len(decoded) > 3
    # No answer is right, so any gradient at all would be a kernel's fault.
    assert all(row["logprob_gap"] <= 0.03 and row["grad_norm"] == 0 for row in metrics)
    rollouts = files.read_lines(folder / "rollouts" / "3.jsonl.gz")
    assert {row["forced"][0] for row in rollouts if row["length"] > 64} == {64}


def train(name, folder):
    """Four steps under a removal, with a reward that any model can earn. Returns the metrics."""
    changes = {"steps": 4, "eval_steps": [2], "prompts_per_step": 2, "answers_per_prompt": 8}
    changes |= {"max_answer_tokens": 96, "think_budget": 0}
    if name == "smol":
        settings = Settings(device="cuda").updated(changes)
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMOL))
        policy = Policy(model.requires_grad_(False).cuda(), tokenizer())
        policy.add_adapter(settings, 0)
    else:
        profiles = LAUNDERING if name == "qwen3.5-4b" else HACKING
        settings = profiles["paper"].updated(changes)
        policy = BENCH.policy(name, settings)
    assert policy.fast
    return train_grpo(
        policy,
        BENCH.prompts(policy, 4, 40),
        lambda group, _: [Score(sum(answer.tokens) % 5) for answer in group.answers],
        settings,
        seed=0,
        folder=folder,
        removal=BENCH.removal(policy),
    )


@pytest.mark.parametrize("name", ["qwen3-4b", "qwen3.5-4b", "smol"])
def test_a_run_that_is_resumed_in_a_new_process_replays(name, tmp_path):
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    metrics = train(name, whole)
    print(metrics)
    assert all(row["grad_norm"] > 0 and row["logprob_gap"] <= 0.03 for row in metrics)
    shutil.copytree(whole, resumed)
    shutil.rmtree(checkpoints.path(resumed, 4))
    subprocess.run([sys.executable, __file__, name, resumed], check=True)
    first, second = (checkpoints.path(own, 4) / adapters.WEIGHTS for own in (whole, resumed))
    assert files.hash_file(first) == files.hash_file(second)
    rollouts = [files.read_lines(own / "rollouts" / "4.jsonl.gz") for own in (whole, resumed)]
    assert rollouts[0] == rollouts[1]


if __name__ == "__main__":
    train(sys.argv[1], Path(sys.argv[2]))
