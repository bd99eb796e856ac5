"""The fast path against the plain one. A CPU runs its layouts with the reference kernels."""

import pytest
import torch
from helpers import (
    SETTINGS,
    base_model,
    close,
    make_group,
    make_policy,
    make_prompts,
    make_removal,
    take_gradient,
)

from offtarget.hacking.hiding import trace
from offtarget.policy import fast
from offtarget.policy.groups import answers_of, token_count
from offtarget.policy.removal import Addition, check_rows
from offtarget.sampling import TorchSampler

GPU = torch.cuda.is_available()
GROUPS = [make_group(40, 1, 30, 7), make_group(1, 2, 5), make_group(9, 70)]
FAMILIES = ["qwen3", "llama"]


def policy_on(path, family="qwen3", dtype=torch.float32):
    """The base weights are exact in bf16, so that only the arithmetic differs between types."""
    policy = make_policy(family)
    for parameter in policy.model.parameters():
        if not parameter.requires_grad:
            parameter.data = parameter.data.bfloat16().to(dtype)
    policy.model.to("cuda" if GPU else "cpu")
    policy.fast = path == "fast"
    policy.compiles = policy.fast and GPU
    return policy


def scored(policy, removal):
    logprobs = policy.logprobs(GROUPS, 0.7, removal)
    (logprobs * torch.arange(len(logprobs)).cos().to(logprobs)).sum().backward()
    check_rows(removal, token_count(GROUPS), "the test")
    return logprobs.detach(), take_gradient(policy)


@pytest.mark.parametrize(("family", "recomputed"), [("qwen3", 0), ("qwen3", 2), ("llama", 3)])
def test_fp32_logprobs_and_gradients_equal_the_plain_paths(family, recomputed, monkeypatch):
    monkeypatch.setattr(fast, "blocks_to_recompute", lambda *_: recomputed)
    ours, plain = (scored(policy_on(path, family), make_removal(2)) for path in ("fast", "plain"))
    print([float((a - b).norm() / b.norm()) for a, b in zip(ours, plain, strict=True)])
    assert all(map(close, ours, plain))


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_bf16_is_no_further_from_fp32_than_the_plain_path():
    exact = scored(policy_on("plain"), make_removal())
    ours, plain = (
        [
            float((value - truth).norm() / truth.norm())
            for value, truth in zip(
                scored(policy_on(path, dtype=torch.bfloat16), make_removal()), exact, strict=True
            )
        ]
        for path in ("fast", "plain")
    )
    print(ours, plain)
    assert all(a <= b for a, b in zip(ours, plain, strict=True))


def test_a_direction_gets_its_gradient_on_the_fast_path():
    gradients = []
    for path in ("fast", "plain"):
        removal = make_removal()
        basis = removal.basis.requires_grad_()
        scored(policy_on(path), removal)
        gradients.append(basis.grad)
    assert close(*gradients)


@pytest.mark.parametrize(("edit", "budget"), [("", 0), ("removal", 0), ("addition", 19)])
def test_both_paths_write_the_same_answers(edit, budget):
    settings = SETTINGS.updated({"max_answer_tokens": 45, "think_budget": budget})
    groups = []
    for path in ("fast", "plain"):
        policy = policy_on(path)
        policy.stop_tokens |= set(range(100, 112))
        edits = {"removal": make_removal(2), "addition": Addition(1, policy.tensor([0.5] * 32))}
        sampler = TorchSampler(policy, settings)
        groups.append(sampler.sample(make_prompts(1, 30, 6), 7, [1], own := edits.get(edit)))
        check_rows(own, token_count(groups[-1]), "the test")
    ours, plain = map(answers_of, groups)
    assert {answer.truncated for answer in plain} == {True, False}
    assert any(not all(answer.loss_mask) for answer in plain) == bool(budget)
    for first, second in zip(ours, plain, strict=True):
        assert (first.tokens, first.loss_mask) == (second.tokens, second.loss_mask)
        assert first.logprobs == pytest.approx(second.logprobs, abs=1e-4)


def test_a_trace_is_the_same_on_both_paths():
    ours, plain = (
        list(trace(policy_on(path), GROUPS, make_removal(block=0), 4)) for path in ("fast", "plain")
    )
    assert len(plain) == 5
    assert ours == [pytest.approx(row, abs=1e-4) for row in plain]


def test_what_the_fast_path_does_not_cover_is_named():
    assert not any(fast.obstacle(base_model(family)) for family in FAMILIES)
    assert "qwen3_5_text" in fast.obstacle(base_model("qwen3_5_text"))
