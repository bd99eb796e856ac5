import dataclasses

import pytest
import torch
from helpers import (
    SETTINGS,
    base_model,
    close,
    make_group,
    make_policy,
    make_removal,
    take_gradient,
    tokenizer,
    weights,
)
from hypothesis import given
from hypothesis import strategies as st

from offtarget.policy import Answer, Group, Prompt
from offtarget.training.loss import advantages, grpo_backward


@given(st.lists(st.sampled_from([0, 0.1, 0.5, 3.5]), max_size=16))
def test_advantages_are_standardised_by_the_sample_deviation(rewards):
    values = torch.tensor(advantages(rewards, SETTINGS), dtype=torch.float64)
    if len(set(rewards)) < 2:
        assert values.tolist() == [0] * len(rewards)
    else:
        assert (values.mean().item(), values.std().item()) == pytest.approx((0, 1), abs=1e-4)


@pytest.mark.parametrize("loss", ["token_mean", "token_sum"])
def test_the_gradient_does_not_depend_on_the_micro_batch(loss):
    policy, groups = make_policy(), [make_group(4, 1, 2, 7, 30), make_group(9, 3, 5)]
    reference, results = weights(make_policy(seed=1)), []
    for size in (1, 3, 4, 64):
        settings = SETTINGS.updated({"micro_batch": size, "kl_weight": 0.1, "loss": loss})
        advantage = [1.0, -2.0, 0.5, 0.25, -1.0, 3.0]
        row = grpo_backward(policy, groups, advantage, settings, reference, make_removal())
        results.append((row["loss"], take_gradient(policy)))
    for value, gradient in results[1:]:
        assert value == pytest.approx(results[0][0], rel=1e-4)
        assert close(gradient, results[0][1])


def test_forced_tokens_get_no_gradient():
    policy, group = make_policy(), make_group(4, 6)
    forced = dataclasses.replace(group.answers[0], loss_mask=(True,) * 3 + (False,) * 3)
    cut = Answer(forced.tokens[:3], (True,) * 3, (0.0,) * 3)
    gradients = []
    for answer in (forced, cut):
        grpo_backward(policy, [Group(group.prompt, (answer,))], [1.0], SETTINGS, weights(policy))
        gradients.append(take_gradient(policy))
    assert close(*gradients)


def test_loss_and_gradients_equal_trl(tmp_path):
    """TRL samples and scores its own batch, reference pass included; we then take that batch."""
    import datasets
    import peft
    import trl

    policy = make_policy()
    policy.save_adapter(tmp_path)
    stock = peft.PeftModel.from_pretrained(base_model(), tmp_path, is_trainable=True)
    rewards = [3.5, 0.5, 0.0, 0.5, 0.5, 3.5, 3.5, 3.5]
    config = trl.GRPOConfig(
        output_dir=tmp_path,
        use_cpu=True,
        bf16=False,
        report_to=[],
        gradient_checkpointing=False,
        per_device_train_batch_size=8,
        num_generations=4,
        max_completion_length=12,
        generation_kwargs={"sequence_bias": [[[tokenizer().eos_token_id], 5.0]]},
        temperature=0.7,
        beta=0.05,
        loss_type="dapo",
        use_bias_correction_kl=False,
    )
    texts = ["def solve", "return x + 1 and more"]
    trainer = trl.GRPOTrainer(
        stock,
        lambda **_: rewards,
        config,
        datasets.Dataset.from_dict({"prompt": texts}),
        processing_class=tokenizer(),
    )
    # Both policies move away from the reference, which is the adapter that they started with.
    reference = weights(policy)
    for model in (policy.model, stock):
        for name, parameter in model.named_parameters():
            if "lora_B.default" in name:
                parameter.data *= 0.5
    stock.train()
    trainer.current_gradient_accumulation_steps = 1
    batch = trainer._generate_and_score_completions(
        [{"prompt": t} for t in texts for _ in range(4)]
    )
    their_loss = trainer._compute_loss(stock, batch)
    their_loss.backward()
    theirs = torch.cat([p.grad.flatten() for p in stock.parameters() if p.grad is not None])

    def unpadded(kind, row):
        return tuple(batch[f"{kind}_ids"][row][batch[f"{kind}_mask"][row].bool()].tolist())

    sampled = [unpadded("completion", row) for row in range(8)]
    assert len({len(ids) for ids in sampled}) > 2
    answers = [Answer(ids, (True,) * len(ids), (0.0,) * len(ids)) for ids in sampled]
    groups = [Group(Prompt("", unpadded("prompt", i)), tuple(answers[i : i + 4])) for i in (0, 4)]
    settings = SETTINGS.updated({"kl_weight": 0.05, "micro_batch": 3})
    ours = advantages(rewards[:4], settings) + advantages(rewards[4:], settings)
    # TRL adds 1e-4 to the deviation where the study adds 1e-6.
    assert ours == pytest.approx(batch["advantages"].tolist(), rel=1e-4)
    row = grpo_backward(policy, groups, batch["advantages"].tolist(), settings, reference)
    assert row["kl"] > 0.01
    assert row["loss"] == pytest.approx(their_loss.item(), rel=1e-5)
    assert close(take_gradient(policy), theirs, 1e-5)
