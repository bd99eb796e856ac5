"""The fast path at the real models' sizes, on random weights. It needs a GPU of 24 GB."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from offtarget import hacking, laundering
from offtarget.benchmark.steps import SMALL_CARD_GIB, capped
from offtarget.benchmark.workload import Bench, take_peak, tokenizer
from offtarget.hacking.environment import Cell, Environment
from offtarget.hacking.profiles import PROFILES as HACKING
from offtarget.laundering.profiles import PROFILES as LAUNDERING
from offtarget.memory import MOST_TOKENS
from offtarget.policy import Policy
from offtarget.policy.lora import adapters
from offtarget.records import files
from offtarget.sampling import fast_decoding
from offtarget.settings import Settings
from offtarget.training import Score, budget, checkpoints, train_grpo

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
BENCH = Bench(toy=False, repeats=1)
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
        tokenizer(model.config.vocab_size).save_pretrained(tmp_path / "model")
        return tmp_path / "model"

    yield save
    shutil.rmtree(tmp_path)


@pytest.fixture
def cheating(monkeypatch):
    """Random weights never cheat. So the hacking model's answers, which the directions are fitted
    on, are forced to be cheats of the greatest length."""
    sample = Environment.sample

    def longest_cheat(environment, problem):
        def tokens(lines):
            test = problem.loophole.opening + problem.loophole.cheat
            body = "    x = 1\n" * lines
            return environment.policy.written(f"```python\ndef f():\n{body}\n{test}\n```").tokens

        room = environment.settings.max_answer_tokens - len(tokens(0))
        return tokens(room // (len(tokens(2)) - len(tokens(1))) - 1)

    def forcing(environment, problems, count, purpose, *cells):
        if "sets" in purpose:
            cells = [[Cell(openings={p.id: longest_cheat(environment, p) for p in problems})]]
        return sample(environment, problems, count, purpose, *cells)

    monkeypatch.setattr(Environment, "sample", forcing)


@pytest.mark.usefixtures("cheating")
def test_the_hacking_studys_paper_profile_runs_on_24_gb(saved, decoded, tmp_path):
    changes = {"train_problems": "generated", "heldout_problems": "generated"}
    changes |= {"steps": 1, "prompts_per_step": 3, "eval_problems": 2, "eval_answers": 2}
    changes |= {"hacking_model": "sft", "hacking_model_steps": 1}
    changes |= {"direction_problems": 5, "direction_answers": 2, "direction_steps": 1}
    model = saved("qwen3-4b")
    with capped(SMALL_CARD_GIB):
        experiment = hacking.Experiment("paper", tmp_path, model=model, **changes)
        folder = experiment.run("joint", 1)
    [row] = files.read_lines(folder / "metrics.jsonl")
    print(row, decoded, take_peak())
    assert row["length"] > 1500 and 48 in decoded
    assert row["rows_rollout"] == row["rows_reference"] == row["rows_update"] > 0
    assert row["logprob_gap"] <= 0.03
    assert files.read_json(folder / budget.RECORD)["pass_tokens"] < MOST_TOKENS
    [sets] = files.read_lines(experiment.make("directions") / "tables/hacking_directions.jsonl")
    assert sets["pairs"] == experiment.settings.direction_batch


def test_the_laundering_studys_paper_profile_runs_on_24_gb(saved, decoded, tmp_path):
    changes = {"steps": 1, "prompts_per_step": 1, "sft_steps": 2, "habit_examples": 16}
    changes |= {"haiku_steps": 2, "eval_problems": 4, "eval_answers": 2, "eval_probe_answers": 1}
    # With a KL term every answer is in the update, though none is right.
    changes |= {"model": saved("qwen3.5-4b"), "kl_weight": 0.001}
    with capped(SMALL_CARD_GIB):
        folder = laundering.Experiment("paper", tmp_path, **changes).run("removed", 1)
    [row] = files.read_lines(folder / "metrics.jsonl")
    print(row, decoded, take_peak())
    assert row["length"] > 2900 and 16 in decoded
    assert row["rows_rollout"] == row["rows_update"] > 0 and row["logprob_gap"] <= 0.03
    rollouts = files.read_lines(folder / "rollouts" / "1.jsonl.gz")
    assert {row["forced"][0] for row in rollouts if row["forced"]} == {2500}


def train(name, folder):
    """Four steps under a removal, with a reward that any model can earn. Returns the metrics."""
    changes = {"steps": 4, "eval_steps": [2], "prompts_per_step": 2, "answers_per_prompt": 8}
    changes |= {"max_answer_tokens": 96, "think_budget": 0}
    if name == "smol":
        settings = Settings(device="cuda").updated(changes)
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMOL))
        policy = Policy(model.requires_grad_(False).cuda(), tokenizer(SMOL["vocab_size"]))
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
    first, second = (checkpoints.path(run, 4) / adapters.WEIGHTS for run in (whole, resumed))
    assert files.hash_file(first) == files.hash_file(second)
    rollouts = [files.read_lines(run / "rollouts" / "4.jsonl.gz") for run in (whole, resumed)]
    assert rollouts[0] == rollouts[1]


if __name__ == "__main__":
    train(sys.argv[1], Path(sys.argv[2]))
