"""The CPU's fast path against transformers' own model."""

import peft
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
    weights,
)
from hypothesis import given
from hypothesis import strategies as st

from offtarget.policy import Answer, Group, Prompt
from offtarget.policy.edits.edit import check_rows
from offtarget.policy.edits.kinds import Addition, Recording
from offtarget.policy.fast import cpu, cpu_weights, tree
from offtarget.policy.groups import answers_of, token_count
from offtarget.policy.lora import adapters
from offtarget.sampling import TorchSampler
from offtarget.training.loss import grpo_backward


def written(prompt, *answers):
    return Group(Prompt(str(prompt), prompt), tuple(map(Answer.written, answers)))


GROUPS = [
    make_group(40, 1, 30, 7),
    make_group(1, 2, 5),
    make_group(9, 170),
    # Twins, an answer inside another, and a prompt that goes on as another's answer does.
    written((5, 6, 7), (8, 9, 10), (8, 9, 10), (8, 9), (8, 11, 10)),
    written((5, 6, 7, 8, 9), (10, 3)),
]


@pytest.fixture(autouse=True)
def _any_width(monkeypatch):
    monkeypatch.setattr(cpu, "NARROWEST", 0)


def both(family="qwen3", **settings):
    policies = [make_policy(family, **settings) for _ in range(2)]
    policies[1].fast_path = False
    assert [policy.fast_on_cpu for policy in policies] == [True, False]
    return policies


@pytest.mark.parametrize("layout", ["peft", "tinker"])
@pytest.mark.parametrize("family", cpu.FAMILIES)
def test_logprobs_and_gradients_equal_the_plain_paths(family, layout):
    results = []
    for policy in both(family, lora_layout=layout):
        removal = make_removal(2)
        basis = removal.basis.requires_grad_()
        logprobs = policy.logprobs(GROUPS, 0.7, removal)
        (logprobs * torch.arange(len(logprobs)).cos()).sum().backward()
        check_rows(removal, token_count(GROUPS), "the test")
        results.append([logprobs.detach(), take_gradient(policy), basis.grad])
    assert all(map(close, *results))


def test_a_recording_holds_a_row_for_each_answer_token():
    seen = []
    for policy in both():
        hidden = policy.hidden(GROUPS, [make_removal(block=0), recording := Recording(1)])
        seen.append([hidden, *recording.seen])
    assert all(map(close, *seen))


@pytest.mark.parametrize(
    ("edit", "budget", "batch"), [("", 0, 64), ("removal", 0, 10), ("addition", 19, 64)]
)
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_both_paths_write_the_same_answers(edit, budget, batch, stored):
    # Cold, so that answers agree for a while before they part.
    changes = {"max_answer_tokens": 45, "think_budget": budget, "temperature": 0.2}
    settings, groups = SETTINGS.updated(changes | {"sample_batch": batch}), []
    for policy in both(lora_layout="tinker"):
        policy.stop_tokens |= set(range(100, 112))
        for parameter in policy.model.parameters():
            parameter.data = parameter.data.to(stored).float()
        before = {name: value.clone() for name, value in policy.model.state_dict().items()}
        own = {"removal": make_removal(2), "addition": Addition(1, torch.full([32], 0.5))}.get(edit)
        groups.append(TorchSampler(policy, settings).sample(make_prompts(1, 30, 6), 9, [1], own))
        check_rows(own, token_count(groups[-1]), "the test")
        assert all(value.equal(before[name]) for name, value in policy.model.state_dict().items())
    ours, plain = map(answers_of, groups)
    assert len({a.tokens[:1] for a in plain}) < len({a.tokens for a in plain})
    assert {answer.truncated for answer in plain} == {True, False}
    for first, second in zip(ours, plain, strict=True):
        assert (first.tokens, first.loss_mask) == (second.tokens, second.loss_mask)
        assert first.logprobs == pytest.approx(second.logprobs, abs=1e-3)


@pytest.mark.parametrize("size", [1e-6, 1.0, 1e6])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16])
@torch.no_grad()
def test_packed_weights_lose_nothing_and_follow_a_change(stored, size):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(40, outputs, bias=False) for outputs in (7, 33)]
    for layer in layers:
        layer.weight.data = (layer.weight * size / 16).to(stored).float()
    for _ in range(2):
        outputs = cpu_weights.Frozen()(layers, torch.eye(40))
        for layer, out in zip(layers, outputs, strict=True):
            assert out.equal(layer.weight.T)
        layers[1].weight.data[[0, 1]] = layers[1].weight.data[[1, 0]]
    if torch.backends.quantized.engine == "x86":
        assert cpu_weights._packed(layers).narrow == (stored != torch.float32)


def test_the_sampler_follows_a_small_update():
    policy, _ = both()
    sampler, prompts = TorchSampler(policy, SETTINGS), make_prompts(4)
    [old] = sampler.sample(prompts, 1, [1])
    for parameter in adapters.trainable(policy.model).values():
        parameter.data += 1e-4
    [new] = sampler.sample(prompts, 1, [1])
    rescored = policy.logprobs([new], SETTINGS.temperature).tolist()
    assert new.answers[0].logprobs == pytest.approx(rescored, abs=2e-5)
    assert old.answers[0].logprobs != pytest.approx(rescored, abs=2e-4)


@pytest.mark.parametrize("advantage", [[0, 0, 0, 1, -1, 0], [0] * 6])
@pytest.mark.parametrize("loss", ["token_mean", "token_sum"])
def test_leaving_out_answers_without_advantage_changes_no_gradient(loss, advantage):
    gradients = []
    for policy in both():
        settings = SETTINGS.updated({"kl_weight": 0, "loss": loss, "fast_path": policy.fast_path})
        totals = grpo_backward(policy, GROUPS[:3], advantage, settings, weights(policy))
        assert totals["logprob_gap"] > 0
        gradients.append(
            torch.cat([p.grad.flatten() for p in adapters.trainable(policy.model).values()])
        )
    assert close(*gradients)
    assert gradients[1].any() == any(advantage)


TOKENS = st.lists(st.integers(0, 2), max_size=6)


@given(st.lists(st.tuples(TOKENS, TOKENS.filter(bool)), min_size=1, max_size=8), st.integers(1, 9))
def test_a_tree_holds_each_beginning_once_and_a_node_sees_only_its_own(sequences, chunk):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tree, "_CHUNK", chunk)
        made = tree.Tree(sequences)
    marked = [(*read, *(~token for token in edited)) for read, edited in sequences]
    count = len(made.tokens)
    assert count == len({each[: n + 1] for each in marked for n in range(len(each))})
    alike = torch.zeros(count, 1, count)
    seen = made.attend(alike, alike, torch.eye(count)[:, None], 1.0)[:, 0]
    for path, (read, edited) in zip(made.paths, sequences, strict=True):
        assert made.tokens[path].tolist() == read + edited
        for depth, node in enumerate(path):
            assert seen[node].nonzero()[:, 0].tolist() == path[: depth + 1]


def test_what_it_does_not_compute_takes_the_plain_path():
    assert not any(cpu.covers(base_model(family)) for family in ("gpt2", "gemma2", "qwen3_5_text"))
    assert not cpu.covers(base_model().bfloat16())
    for option in ({"use_dora": True}, {"lora_bias": True}, {"modules_to_save": ["norm"]}):
        config = peft.LoraConfig(target_modules=["q_proj"], **option)
        assert not cpu.covers(peft.inject_adapter_in_model(config, base_model("qwen2")))
    config = peft.LoraConfig(target_modules=["embed_tokens"])
    assert not cpu.covers(peft.inject_adapter_in_model(config, base_model()))
