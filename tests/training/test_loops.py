import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import (
    SETTINGS,
    base_model,
    close,
    even_tokens,
    make_group,
    make_policy,
    make_prompts,
    make_removal,
    tokenizer,
    weights,
)

from offtarget import OfftargetError
from offtarget.policy import Policy
from offtarget.records.files import read_lines
from offtarget.sampling import TorchSampler
from offtarget.training import Score, checkpoints, train_grpo, train_sft
from offtarget.training.loss import grpo_backward
from offtarget.training.steps import learning_rate

PROMPTS = make_prompts(2, 3, 4, 5, 6, 7)


def train(folder, score=even_tokens, policy=None, **changes):
    settings = SETTINGS.updated({"steps": 8} | changes)
    policy = policy or make_policy()
    return train_grpo(
        policy, PROMPTS, score, settings, seed=1, folder=folder, removal=make_removal()
    )


def interrupted(folder, at, **changes):
    def backward(*arguments):
        update = grpo_backward(*arguments)
        if (folder / "rollouts" / f"{at + 1}.jsonl.gz").exists():
            raise KeyboardInterrupt
        return update

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("offtarget.training.grpo.grpo_backward", backward)
        train(folder, **changes)


def contents(folder):
    stored = {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
    return stored | {
        "metrics.jsonl": [r | {"seconds": 0} for r in read_lines(folder / "metrics.jsonl")]
    }


def test_grpo_raises_the_reward_and_records_every_rollout(tmp_path):
    metrics = train(tmp_path, steps=40, answers_per_prompt=16, checkpoint_every=40)
    assert metrics[-1]["reward"] > metrics[0]["reward"] + 0.2
    for row in metrics:
        rollouts = read_lines(tmp_path / "rollouts" / f"{row['step']}.jsonl.gz")
        total = sum(len(rollout["tokens"]) for rollout in rollouts)
        assert len(rollouts) == 32
        assert row["rows_rollout"] == row["rows_reference"] == row["rows_update"] == total
        assert row["logprob_gap"] < 1e-4


def test_the_kl_reference_is_the_start_with_the_removal_on(tmp_path):
    first, second, *_ = train(tmp_path)
    assert first["kl"] == 0
    assert second["kl"] > 1e-4


def test_a_continued_run_equals_an_undisturbed_one_in_a_new_process(tmp_path):
    # Three steps make an epoch. With sparser checkpoints, steps are also taken again.
    train(tmp_path / "whole")
    train(tmp_path / "sparse", checkpoint_every=4)
    for at in (2, 3, 4):
        interrupted(tmp_path / str(at), at)
    interrupted(tmp_path / "5", 5, checkpoint_every=4)
    with (tmp_path / "5" / "metrics.jsonl").open("a") as log:
        log.write('{"step": 6, "rew')
    script = (
        "import sys, torch; torch.set_num_threads(1)\n"
        "from training.test_loops import train\n"
        "for at in '234': train(f'{sys.argv[1]}/{at}')\n"
        "train(f'{sys.argv[1]}/5', checkpoint_every=4)"
    )
    subprocess.run(
        [sys.executable, "-c", script, tmp_path], cwd=Path(__file__).parents[1], check=True
    )
    for at in "234":
        assert contents(tmp_path / at) == contents(tmp_path / "whole")
    assert contents(tmp_path / "5") == contents(tmp_path / "sparse")


def test_other_settings_do_not_join_an_earlier_run(tmp_path):
    interrupted(tmp_path, 1)
    with pytest.raises(OfftargetError, match="other settings"):
        train(tmp_path, learning_rate=0.5)


def test_an_adapter_alone_cannot_continue_a_run(tmp_path):
    interrupted(tmp_path, 2)
    (checkpoints.path(tmp_path, 2) / checkpoints.OPTIMISER).unlink()
    with pytest.raises(OfftargetError, match="no optimiser state"):
        train(tmp_path)


def test_a_pass_that_misses_the_removal_stops_the_run(tmp_path):
    policy = make_policy()
    scoring = policy.logprobs
    policy.logprobs = lambda groups, t, edit, **_: scoring(
        groups, t, edit if torch.is_grad_enabled() else None
    )
    with pytest.raises(OfftargetError, match="edited 0 rows in the KL reference"):
        train(tmp_path, policy=policy)


def test_a_dropped_answer_is_recorded_but_teaches_nothing(tmp_path):
    def trained(name, reward):
        policy = make_policy()

        def score(group, step):
            return [Score(reward, keep=False), *even_tokens(group, step)[1:]]

        train(tmp_path / name, score, policy, steps=2)
        return weights(policy)

    low, high = trained("low", -9.0), trained("high", 9.0)
    assert all(torch.equal(low[name], high[name]) for name in low)
    first = read_lines(tmp_path / "high" / "rollouts" / "1.jsonl.gz")[0]
    assert (first["reward"], first["keep"], first["advantage"]) == (9.0, False, None)


def test_a_step_with_every_answer_dropped_has_no_gradient(tmp_path):
    metrics = train(tmp_path, lambda group, _: [Score(1.0, keep=False)] * 4, steps=1)
    assert metrics[0]["grad_norm"] == 0


def test_a_reward_that_is_no_number_is_an_error(tmp_path):
    with pytest.raises(OfftargetError, match="finite reward"):
        train(tmp_path, lambda group, _: [Score(float("nan"))] * 4)


def test_sft_learns_and_does_not_depend_on_the_micro_batch(tmp_path):
    examples, ends = [make_group(n, n + 1) for n in (2, 3, 5, 8)], []
    for size in (1, 3):
        settings = SETTINGS.updated({"steps": 15, "prompts_per_step": 4, "micro_batch": size})
        metrics = train_sft(make_policy(), examples, settings, seed=1, folder=tmp_path / str(size))
        ends.append(torch.tensor([row["grad_norm"] for row in metrics[:3]]))
        assert metrics[0]["loss"] == pytest.approx(-make_policy().logprobs(examples).mean().item())
        assert metrics[-1]["loss"] < metrics[0]["loss"] - 1
    assert close(*ends, 1e-3)


def test_the_rate_warms_up_and_then_falls_along_a_cosine():
    settings = SETTINGS.updated({"steps": 200, "warmup_steps": 10, "learning_rate": 1})
    rates = [learning_rate(settings, step) for step in (1, 10, 11, 106, 200)]
    assert rates == pytest.approx([0.1, 1, 1, 0.5, 0], abs=1e-4)


def test_frozen_bf16_weights_never_change_and_a_small_update_reaches_the_sampler(tmp_path):
    policy = Policy(base_model().bfloat16(), tokenizer())
    policy.add_adapter(SETTINGS, 0)
    frozen = {n: p.clone() for n, p in policy.model.named_parameters() if not p.requires_grad}
    own = SETTINGS.updated({"steps": 200, "max_answer_tokens": 1, "checkpoint_every": 200})
    own = own.updated({"prompts_per_step": 1, "kl_weight": 0, "learning_rate": 1e-3})
    prompts = make_prompts(1)
    before = TorchSampler(policy, own).sample(prompts, 4, [0])
    metrics = train_grpo(policy, prompts, even_tokens, own, seed=1, folder=tmp_path)
    assert all(torch.equal(policy.model.get_parameter(n), p) for n, p in frozen.items())
    assert TorchSampler(policy, own).sample(prompts, 4, [0]) != before
    assert max(row["logprob_gap"] for row in metrics) < 0.02
