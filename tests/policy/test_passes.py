"""Passes that are cut by tokens, the budget that a run records, and what a GPU's faults say."""

import shutil

import pytest
import torch
from helpers import (
    SETTINGS,
    WIDTH,
    base_model,
    close,
    even_tokens,
    make_group,
    make_policy,
    make_prompts,
)
from hypothesis import given
from hypothesis import strategies as st

from offtarget import memory, resources
from offtarget.errors import OfftargetError
from offtarget.policy import Answer, Group, Policy, Prompt, loading, passes
from offtarget.policy.fast import gpu
from offtarget.policy.groups import answers_of, split
from offtarget.records import files
from offtarget.sampling import TorchSampler
from offtarget.settings import Settings
from offtarget.training import budget, checkpoints, train_grpo, train_sft
from offtarget.training.directions import Reader, removing_loss

LENGTHS = st.lists(st.tuples(st.integers(1, 9), st.lists(st.integers(1, 9), max_size=5)))


def size_of(part, shared, padded):
    rows = [len(g.prompt.tokens) - 1 + len(a.tokens) for g in part for a in g.answers]
    if padded:
        return len(rows) * max(rows)
    repeats = sum((len(g.prompt.tokens) - 1) * (len(g.answers) - 1) for g in part)
    return sum(rows) - repeats if shared else sum(rows)


@given(LENGTHS, st.integers(1, 6), st.integers(1, 40), st.booleans(), st.booleans())
def test_passes_keep_every_answer_in_order_within_both_limits(
    lengths, answers, tokens, shared, padded
):
    groups = [
        Group(Prompt(str(index), (0,) * prompt), tuple(Answer.written([index] * n) for n in each))
        for index, (prompt, each) in enumerate(lengths)
    ]
    parts = list(passes.cut(groups, answers, tokens, shared=shared, padded=padded))
    assert [answer for part in parts for answer in answers_of(part)] == answers_of(groups)
    for part in parts:
        count = len(answers_of(part))
        assert count <= answers and (count == 1 or size_of(part, shared, padded) <= tokens)
    unlimited = passes.cut(groups, answers, 0, shared=shared, padded=padded)
    assert list(unlimited) == list(split(groups, answers))


def test_a_direction_gets_the_same_gradient_from_several_passes():
    sets = [make_group(6, 9), make_group(4, 12)], [make_group(7, 5), make_group(3, 11)]
    start, results = torch.randn(WIDTH, 2, generator=torch.manual_seed(0)), []
    for tokens, count in ((0, 1), (16, 4)):
        policy, matrix = make_policy(), start.clone().requires_grad_()
        policy.pass_tokens = tokens
        assert len(list(policy.passes([*sets[0], *sets[1]]))) == count
        loss = removing_loss(Reader(policy), 1, matrix, sets[:1], sets[1:])
        results.append((torch.tensor(loss), matrix.grad))
    assert all(map(close, *results))


@pytest.mark.parametrize("loop", ["grpo", "sft"])
def test_a_resumed_run_keeps_the_budget_that_it_began_with(loop, tmp_path, monkeypatch):
    def train(chosen):
        """Returns the sizes of the passes."""
        monkeypatch.setattr(Policy, "token_budget", lambda _: chosen)
        policy, sizes = make_policy(), []
        logprobs = policy.logprobs
        policy.logprobs = lambda part, *rest, **_: sizes.append(part) or logprobs(part, *rest)
        if loop == "grpo":
            train_grpo(policy, make_prompts(5, 6), even_tokens, SETTINGS, seed=0, folder=tmp_path)
        else:
            examples = [make_group(5, 9), make_group(6, 9)]
            train_sft(policy, examples, SETTINGS, seed=0, folder=tmp_path)
        return {len(answers_of(part)) for part in sizes}

    assert train(1) == {1}
    shutil.rmtree(checkpoints.path(tmp_path, SETTINGS.steps))
    assert train(1000) == {1}
    assert files.read_json(tmp_path / budget.RECORD)["pass_tokens"] == 1


@pytest.mark.parametrize("name", ["qwen3-4b", "qwen3.5-4b"])
def test_the_paper_models_longest_answer_fits_a_pass_and_the_plain_sampler_on_24_gb(name):
    shape = memory.Shape.of(files.read_json(resources.MODELS / f"{name}.json"))
    assert shape.weights == pytest.approx(4.1e9, rel=0.05)
    free = 22 * memory.GIB - 2 * shape.weights - 2 * memory.GIB - memory.RESERVE_BYTES
    assert 3072 <= memory.fast_pass_tokens(shape, 2, free) < memory.MOST_TOKENS
    assert 1 < free / memory.plain_row_bytes(shape, 2, 1536, 1536) < 64


def test_running_out_of_memory_names_the_setting_to_lower(monkeypatch):
    def full(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    policy = make_policy("gpt2")
    monkeypatch.setattr(policy.decoder, "forward", full)
    with pytest.raises(OfftargetError, match="lower pass_tokens"):
        policy.logprobs([make_group(3, 2)])
    with pytest.raises(OfftargetError, match="lower sample_batch"):
        TorchSampler(policy, SETTINGS).sample(make_prompts(3), 2, [0])


def test_an_amd_card_takes_the_plain_path(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert "not NVIDIA" in gpu.obstacle(base_model())


def test_a_card_that_torch_has_no_kernels_for_is_named(monkeypatch):
    def fails(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch, "ones", fails)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla V100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 0))
    with pytest.raises(OfftargetError, match=r"no kernels for the Tesla V100 \(sm_70\)"):
        loading.set_up(Settings(device="cuda"))
