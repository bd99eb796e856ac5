"""The fast path against the plain one. A CPU runs its layouts with the reference kernels."""

import dataclasses
import math
import types

import helpers
import peft
import pytest
import torch
from helpers import (
    SETTINGS,
    base_model,
    close,
    make_group,
    make_prompts,
    make_removal,
    take_gradient,
    tokenizer,
)

from offtarget.hacking.hiding import trace
from offtarget.policy import Group, LogitBias, Policy, Removal
from offtarget.policy.edits.edit import check_rows, twins
from offtarget.policy.edits.kinds import Addition
from offtarget.policy.fast import gpu, replay
from offtarget.policy.groups import answers_of, token_count
from offtarget.policy.lora import adapters
from offtarget.sampling import TorchSampler
from offtarget.sampling.graphs import Graphs
from offtarget.sampling.together import Request, sample_together

GPU = torch.cuda.is_available()
GROUPS = [make_group(40, 1, 30, 7), make_group(1, 2, 5), make_group(9, 70)]
# A family, the layout of its adapter, and what differs from the family's usual test model.
MODELS = {
    "qwen3": ("qwen3", "peft", {}),
    "llama": ("llama", "peft", {"attention_bias": True, "mlp_bias": True}),
    "qwen3.5": ("qwen3_5_text", "peft", {}),
    "tinker": ("qwen3_5_text", "tinker", {"linear_num_value_heads": 4}),
}
ANSWERS = SETTINGS.updated({"max_answer_tokens": 45})


def policy_on(path, name="qwen3", dtype=torch.float32, adapted=True):
    """The base weights are exact in bf16, so that only the arithmetic differs between types."""
    family, layout, changes = MODELS[name]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(helpers.FAMILIES, family, helpers.FAMILIES[family] | changes)
        model = base_model(family)
    for key, parameter in model.named_parameters():
        if parameter.ndim == 1:  # Gains and biases start alike, which would hide a mix-up.
            parameter += 0.3 * torch.randn_like(parameter) - 4 * key.endswith("A_log")
        parameter.data = parameter.data.bfloat16().to(dtype)
    policy = Policy(model, tokenizer(), fast_path=False)
    if adapted:
        policy.add_adapter(SETTINGS.updated({"lora_layout": layout}), 0)
        for key, parameter in adapters.trainable(model).items():
            if "lora_B" in key:
                parameter.data.normal_(0, 0.05)
    policy.model.to("cuda" if GPU else "cpu")
    policy.fast = path == "fast"
    policy.stop_tokens |= set(range(100, 112))
    return policy


def assert_same_answers(ours, plain):
    for first, second in zip(answers_of(ours), answers_of(plain), strict=True):
        assert (first.tokens, first.loss_mask) == (second.tokens, second.loss_mask)
        assert first.logprobs == pytest.approx(second.logprobs, abs=2e-4)


def scored(policy, removal, groups=GROUPS, alone=False):
    logprobs = policy.logprobs(groups, 0.7, removal, alone=alone)
    (logprobs * torch.arange(len(logprobs)).cos().to(logprobs)).sum().backward()
    check_rows(removal, token_count(groups), "the test")
    return logprobs.detach(), take_gradient(policy)


@pytest.mark.parametrize(
    ("family", "recomputed"),
    [("qwen3", 0), ("qwen3", 2), ("llama", 3), ("qwen3.5", 0), ("tinker", 2)],
)
def test_fp32_logprobs_and_gradients_equal_the_plain_paths(family, recomputed, monkeypatch):
    monkeypatch.setattr(gpu, "blocks_to_recompute", lambda *_: recomputed)
    ours, plain = (scored(policy_on(path, family), make_removal(2)) for path in ("fast", "plain"))
    print([float((a - b).norm() / b.norm()) for a, b in zip(ours, plain, strict=True)])
    assert all(map(close, ours, plain))


@pytest.mark.skipif(not GPU, reason="needs a GPU")
@pytest.mark.parametrize("family", ["qwen3", "tinker"])
def test_bf16_is_no_further_from_fp32_than_the_plain_path(family):
    exact = scored(policy_on("plain", family), make_removal())
    ours, plain = (
        [
            float((value - truth).norm() / truth.norm())
            for value, truth in zip(
                scored(policy_on(path, family, torch.bfloat16), make_removal()), exact, strict=True
            )
        ]
        for path in ("fast", "plain")
    )
    print(ours, plain)
    assert all(a <= b for a, b in zip(ours, plain, strict=True))


def changing_passes(policy, blocks):
    """Results of passes of two padded lengths, each with other tokens, weights and strength."""
    for turn in range(10):
        for parameter in adapters.trainable(policy.model).values():
            parameter.data *= 1.05
        groups = [make_group(40 + turn, 1, 30 - turn, 7), make_group(9, 70 + 200 * (turn > 4))]
        removal = Removal(blocks, make_removal(2).basis, 1 - turn / 10) if blocks else None
        with torch.no_grad():
            unlearned = policy.logprobs(groups, 0.7, twins(removal), alone=True)
        yield unlearned
        yield from scored(policy, removal, groups, alone=True)


@pytest.mark.parametrize("blocks", [[], [0, 2]])
def test_passes_that_may_be_replayed_equal_the_plain_paths(blocks):
    ours, plain = (changing_passes(policy_on(path), blocks) for path in ("fast", "plain"))
    assert all(map(close, ours, plain))


@pytest.mark.skipif(not GPU, reason="needs a GPU")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("blocks", [[], [0, 2]])
def test_a_replay_changes_no_bit(blocks, dtype, monkeypatch):
    results = []
    for captured_at in (2, math.inf):
        monkeypatch.setattr(replay, "_CAPTURED_AT", captured_at)
        policy = policy_on("fast", dtype=dtype)
        results.append(list(changing_passes(policy, blocks)))
        sampler = TorchSampler(policy, ANSWERS)
        for length in range(5, 9):
            written = answers_of(sampler.sample(make_prompts(length, 9), 2, [1]))
            results[-1] += [torch.tensor(answer.logprobs) for answer in written]
        captured = replay.Replays.of(Graphs.of(policy).stepper.layout).captured
        assert (len(captured) >= 3) == (captured_at == 2)
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize(("mib", "kept"), [(1, 24), (200, 2), (900, 1)])
def test_the_latest_captured_passes_are_kept_within_bounds(mib, kept):
    replays = replay.Replays()
    for key in range(30):
        tables = [torch.empty(mib << 20, dtype=torch.uint8, device="meta")]
        replays.captured[key] = types.SimpleNamespace(tables=tables)
        replays._drop_the_oldest()
    assert list(replays.captured) == list(range(30 - kept, 30))


def test_a_direction_gets_its_gradient_on_the_fast_path():
    gradients = []
    for path in ("fast", "plain"):
        removal = make_removal()
        basis = removal.basis.requires_grad_()
        scored(policy_on(path), removal)
        gradients.append(basis.grad)
    assert close(*gradients)


def test_a_whole_model_trains_on_the_fast_path():
    policies = [policy_on(path, "qwen3.5", adapted=False) for path in ("fast", "plain")]
    for policy in policies:
        policy.model.requires_grad_()
    assert all(map(close, *(scored(policy, make_removal()) for policy in policies)))


@torch.no_grad()
def test_no_recurrent_state_passes_between_scored_answers():
    policy = policy_on("fast", "tinker")
    alone = [policy.logprobs([Group(g.prompt, (a,))]) for g in GROUPS for a in g.answers]
    assert close(policy.logprobs(GROUPS), torch.cat(alone))


@pytest.mark.parametrize(
    ("family", "edit", "budget", "batch"),
    [
        ("qwen3", "", 0, 256),
        ("qwen3", "removal", 0, 5),
        ("llama", "addition", 19, 256),
        ("qwen3.5", "", 0, 256),
        ("tinker", "removal", 19, 5),
    ],
)
def test_both_paths_write_the_same_answers(family, edit, budget, batch):
    """In a small batch, answers start at different times in slots that others have used."""
    groups = []
    for path, size in (("fast", batch), ("plain", 256)):
        policy = policy_on(path, family)
        edits = {"removal": make_removal(2), "addition": Addition(1, policy.tensor([0.5] * 32))}
        sampler = TorchSampler(
            policy, ANSWERS.updated({"think_budget": budget, "sample_batch": size})
        )
        groups.append(sampler.sample(make_prompts(30, 6, 3, 1), 7, [1], edits.get(edit)))
        check_rows(edits.get(edit), token_count(groups[-1]), "the test")
    plain = answers_of(groups[1])
    assert {answer.truncated for answer in plain} == {True, False}
    assert any(not all(answer.loss_mask) for answer in plain) == bool(budget)
    assert_same_answers(*groups)


@pytest.mark.parametrize("family", ["qwen3", "tinker"])
def test_the_controls_are_the_same_on_both_paths(family):
    """Several blocks with centres, as in mean ablation, under a ban and with a forced opening."""
    first, second = make_prompts(5, 9)
    prompts, results = [dataclasses.replace(first, opening=(7, 8, 9)), second], []
    for path in ("fast", "plain"):
        policy, bases = policy_on(path, family), [make_removal(rank).basis for rank in (1, 2)]
        removal = Removal([0, 2], bases, 0.8, centre=[[1.5], [1.0, -2.0]])
        sampler = TorchSampler(policy, ANSWERS)
        free = sampler.sample(prompts, 3, [1], removal)
        barred = {answer.tokens[0] for answer in free[1].answers}
        edits = [removal, LogitBias(dict.fromkeys(barred, -math.inf))]
        check_rows(removal, token_count(free), "the test")
        groups = sampler.sample(prompts, 3, [1], edits)
        check_rows(edits, token_count(groups), "the test")
        results.append((free + groups, scored(policy, edits)))
        assert not barred & {token for answer in groups[1].answers for token in answer.tokens}
        assert {answer.tokens[:3] for answer in groups[0].answers} == {(7, 8, 9)}
    answers, scores = zip(*results, strict=True)
    assert_same_answers(*answers)
    assert all(map(close, *scores))


@pytest.mark.parametrize("family", ["qwen3", "tinker"])
def test_kept_graphs_follow_the_adapter_and_the_removal(family):
    policies, kept = [policy_on(path, family) for path in ("fast", "plain")], []
    frozen = [p.clone() for p in policies[0].model.parameters() if not p.requires_grad]
    first = make_removal()
    for removal in (first, None, dataclasses.replace(first, basis=first.basis.roll(1, 0))):
        groups = []
        for policy in policies:
            for parameter in adapters.trainable(policy.model).values():
                parameter.data *= 1.2
            groups.append(TorchSampler(policy, ANSWERS).sample(make_prompts(5, 9), 2, [1], removal))
            check_rows(removal, token_count(groups[-1]), "the test")
        assert_same_answers(*groups)
        kept.append(Graphs.of(policies[0]))
    assert kept[0] is kept[-1] and len(kept[0].steps) == 2
    now = (p for p in policies[0].model.parameters() if not p.requires_grad)
    assert all(map(torch.equal, frozen, now))


@pytest.mark.parametrize("family", ["qwen3", "tinker"])
def test_cells_that_share_a_batch_get_the_answers_that_they_would_alone(family):
    settings, prompts = ANSWERS.updated({"sample_batch": 4}), make_prompts(5, 9)
    cells = [Request(prompts, 3, [key], edit) for edit in (None, make_removal()) for key in "ab"]
    ours, alone = (
        list(sample_together(TorchSampler(policy_on(path, family), settings), cells))
        for path in ("fast", "plain")
    )
    for pair in zip(ours, alone, strict=True):
        assert_same_answers(*pair)
    assert alone[0] != alone[1] and alone[0] != alone[2]


def test_adapters_that_are_added_after_sampling_are_used():
    groups = []
    for path in ("fast", "plain"):
        sampler = TorchSampler(policy := policy_on(path, adapted=False), SETTINGS)
        groups.append(sampler.sample(make_prompts(5), 2, [1]))
        for seed in (0, 1):
            policy.remove_adapter()
            policy.add_adapter(SETTINGS, seed)
            policy.fast = path == "fast"
            for parameter in adapters.trainable(policy.model).values():
                parameter.data += 0.05
            groups[-1] += sampler.sample(make_prompts(5), 2, [1])
    assert_same_answers(*groups)
    assert groups[0][0] != groups[0][1] != groups[0][2]


def test_a_trace_is_the_same_on_both_paths():
    ours, plain = (
        list(trace(policy_on(path), GROUPS, make_removal(block=0), 4)) for path in ("fast", "plain")
    )
    assert len(plain) == 5
    assert ours == [pytest.approx(row, abs=1e-4) for row in plain]


def test_what_the_fast_path_does_not_cover_is_named():
    assert not any(gpu.obstacle(policy_on("plain", name).model) for name in MODELS)
    assert "gemma2" in gpu.obstacle(base_model("gemma2"))
    config = peft.LoraConfig(target_modules=["v_proj"], use_dora=True)
    assert "v_proj" in gpu.obstacle(peft.inject_adapter_in_model(config, base_model()))
