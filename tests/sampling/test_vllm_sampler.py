"""Those marked `vllm` need a real engine: run `pytest -m vllm` where it is installed."""

import ctypes
import importlib.metadata
import importlib.util
import types

import peft
import pytest
import torch
import transformers
from helpers import SETTINGS, base_model, close, even_tokens, make_prompts, tokenizer, tokens
from hypothesis import given
from hypothesis import strategies as st

from offtarget import OfftargetError, machine
from offtarget.interventions import Bias, Remove, Steer, binding
from offtarget.policy import LogitEdit, Policy, Prompt, Removal, StreamEdit, loading
from offtarget.policy.edits.edit import check_rows
from offtarget.policy.edits.kinds import Addition
from offtarget.policy.groups import answers_of, token_count
from offtarget.policy.lora import adapters, fusing
from offtarget.sampling import TorchSampler, make_sampler, vllm_memory
from offtarget.sampling.vllm_edits import Affine, by_block
from offtarget.sampling.vllm_engine import Engine, Spec
from offtarget.training import train_grpo

WIDTH, GPU = 128, torch.cuda.is_available()
# On a GPU, vLLM's LoRA needs bf16.
GAP = 0.2 if GPU else 1e-4
_SHAPE = {"hidden_size": WIDTH, "num_hidden_layers": 3, "intermediate_size": 128}
_SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 1024}
QWEN3 = _SHAPE | {"model_type": "qwen3", "head_dim": 32, "initializer_range": 0.1}
QWEN3_5 = _SHAPE | {
    "model_type": "qwen3_5_text",
    "head_dim": 128,
    "initializer_range": 0.05,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
PROMPTS = make_prompts(1, 5, 40, 300)


def needs(*packages):
    absent = [name for name in packages if not importlib.util.find_spec(name)]
    skip = pytest.mark.skipif(bool(absent), reason=f"needs {' and '.join(absent)}")
    return lambda test: pytest.mark.vllm(skip(test))


def saved(folder, shape, **changes):
    ids = {"eos_token_id": tokenizer().eos_token_id, "vocab_size": len(tokenizer())}
    config = transformers.AutoConfig.for_model(**shape, **ids, tie_word_embeddings=True)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    usual = {"model": folder, "sampler": "vllm", "max_prompt_tokens": 400, "max_answer_tokens": 40}
    return SETTINGS.updated(
        usual | ({"device": "cuda", "dtype": "bfloat16"} if GPU else {}) | changes
    )


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    yield saved(tmp_path_factory.mktemp("qwen3"), QWEN3)
    Engine.stop()


def adapted(settings, only="", size=0.05):
    policy = Policy.load(settings)
    policy.add_adapter(settings, 0)
    torch.manual_seed(1)
    for name, parameter in adapters.trainable(policy.model).items():
        if "lora_B" in name and any(f".{part}" in name for part in only.split(",")):
            parameter.data.normal_(0, size)
    return policy


def removal(strength=1.0):
    random = torch.randn(WIDTH, 2, generator=torch.manual_seed(2))
    return Removal(1, torch.linalg.qr(random).Q, strength)


def sampled_logprobs(groups):
    return torch.tensor([value for answer in answers_of(groups) for value in answer.logprobs])


def gap(policy, settings, edit, prompts=PROMPTS):
    """The largest disagreement with the trainer, and the answers."""
    groups = make_sampler(policy, settings).sample(prompts, 3, [1], edit)
    check_rows(edit, token_count(groups), "the test")
    with torch.no_grad():
        scored = policy.logprobs(groups, settings.temperature, edit).cpu()
    check_rows(edit, token_count(groups), "the test")
    largest = float((sampled_logprobs(groups) - scored).abs().max())
    print(f"largest gap {largest:.1e} over {len(scored)} tokens")
    return largest, groups


@needs("vllm")
@pytest.mark.parametrize("edit", [None, removal(), Addition(1, torch.ones(WIDTH))], ids=type)
@pytest.mark.parametrize("budget", [0, 6])
def test_vllm_matches_the_trainer_before_and_after_a_refresh(settings, edit, budget):
    policy, settings = adapted(settings), settings.updated({"think_budget": budget})
    before, first = gap(policy, settings, edit)
    for parameter in adapters.trainable(policy.model).values():
        parameter.data *= 1.02
    after, second = gap(policy, settings, edit)
    assert max(before, after) < GAP
    assert first != second
    assert any(not all(answer.loss_mask) for answer in answers_of(first)) == bool(budget)


@needs("vllm")
@pytest.mark.skipif(GPU, reason="in bf16, rounding changes tokens")
def test_both_samplers_write_the_same_answers_and_strength_zero_changes_nothing(settings):
    policy = adapted(settings)
    ours, plain = make_sampler(policy, settings), TorchSampler(policy, settings)
    first, second = (answers_of(s.sample(PROMPTS, 2, [3], removal())) for s in (ours, plain))
    assert [answer.tokens for answer in first] == [answer.tokens for answer in second]
    assert ours.sample(PROMPTS, 2, [3], removal(0)) == ours.sample(PROMPTS, 2, [3])


@needs("vllm")
def test_interventions_at_several_blocks_and_at_the_logits_match_the_trainer(settings):
    policy, direction = adapted(settings), torch.randn(WIDTH, generator=torch.manual_seed(3))
    interventions = [
        Steer(Removal([0, 1], direction), 2.0),
        Remove(Removal([1, 2], removal().basis, centre=torch.tensor([1.0, -1.0])), 0.5),
        Remove(Removal(1, direction), 0.5),
        Bias(["a", "b"], [-torch.inf, 3.0]),
    ]
    edits = [*binding.edits_of(interventions, policy), LogitEdit(lambda logits: 0.9 * logits)]
    largest, groups = gap(policy, settings, edits)
    text = "".join(map(policy.text, answers_of(groups)))
    assert largest < GAP and text.count("b") > 10
    assert not any(policy.encode("a")[0] in answer.tokens for answer in answers_of(groups))
    engine = Engine.current
    for fewer in (None, edits[:1], edits[-2:]):
        assert gap(policy, settings, fewer, PROMPTS[:2])[0] < GAP
    assert Engine.current is engine


@needs("vllm")
def test_the_prefix_cache_never_lends_an_edited_position_to_a_longer_prompt(settings):
    # The first ends with a cache block, whatever its size.
    prompts = [Prompt(str(length), tokens(300, 0)[:length]) for length in (256, 300)]
    policy = adapted(settings)
    for edit in (removal(), None, removal(2)):
        assert gap(policy, settings, edit, prompts)[0] < GAP


@needs("vllm")
def test_a_mask_that_starts_one_position_late_is_caught_twice(settings, monkeypatch):
    policy, edit = adapted(settings), removal()
    sampler = make_sampler(policy, settings)
    sampler.sample(PROMPTS, 1, [1], removal())
    late = "offtarget.sampling.vllm_worker.first_edited"
    monkeypatch.setattr(late, lambda draft: len(draft.prompt.tokens))
    groups = sampler.sample(PROMPTS, 3, [1], edit)
    with pytest.raises(OfftargetError, match=r"edited \d+ rows"):
        check_rows(edit, token_count(groups), "the test")
    scored = policy.logprobs(groups, settings.temperature, edit).detach().cpu()
    print(f"largest gap {(largest := (sampled_logprobs(groups) - scored).abs().max()):.1e}")
    assert largest > 1e-2


@needs("vllm")
def test_the_proof_names_an_adapter_or_a_removal_that_does_not_act(settings, monkeypatch):
    policy, served = adapted(settings), fusing.served
    sampler = make_sampler(policy, settings)
    sampler.sample(PROMPTS, 1, [1], removal())
    monkeypatch.setattr(Engine.current, "proven", set())
    monkeypatch.setattr(
        fusing, "served", lambda model: {k: v for k, v in served(model).items() if "k_p" not in k}
    )
    with pytest.raises(OfftargetError, match="does not apply a LoRA on k_proj"):
        sampler.sample(PROMPTS, 1, [1])
    Engine.current.proven.clear()
    monkeypatch.setattr(Affine, "change", lambda _, stream: 0 * stream)
    with pytest.raises(OfftargetError, match="does not apply an edit at block"):
        sampler.sample(PROMPTS, 1, [1])


@needs("vllm")
def test_grpo_refreshes_the_adapter_and_leaves_the_engines_base_weights_alone(settings, tmp_path):
    def base_weights():
        [model] = Engine.current._llm.collective_rpc(lambda worker: worker.get_model())
        return torch.cat([parameter.flatten() for parameter in model.parameters()])

    policy, settings = adapted(settings), settings.updated({"steps": 200, "max_answer_tokens": 2})
    settings = settings.updated(
        {"answers_per_prompt": 2, "prompts_per_step": 1, "checkpoint_every": 200}
    )
    gap(policy, settings, removal())
    before = base_weights()
    metrics = train_grpo(
        policy, PROMPTS[:2], even_tokens, settings, seed=1, folder=tmp_path, removal=removal()
    )
    assert max(row["logprob_gap"] for row in metrics) < GAP
    assert metrics[-1]["kl"] > 1e-3
    assert torch.equal(base_weights(), before)


@needs("vllm")
@pytest.mark.parametrize(
    "changes",
    [
        {"enforce_eager": False},
        {"num_gpu_blocks_override": 8, "block_size": 64, "max_num_batched_tokens": 96}
        | {"max_num_seqs": 12, "enable_chunked_prefill": True},
    ],
    ids=["compiled", "chunked and preempted"],
)
def test_the_removal_and_its_count_hold_however_the_engine_runs(settings, monkeypatch, changes):
    options = Spec.options
    monkeypatch.setattr(Spec, "options", lambda spec: options(spec) | changes)
    Engine.stop()
    try:
        prompts = make_prompts(60, 61, 62, 63, 200)
        assert gap(adapted(settings), settings, removal(), prompts)[0] < GAP
        assert bool(Engine.current._hook._repeated) == ("block_size" in changes)
    finally:
        Engine.stop()


@needs("vllm", "torchvision")
@pytest.mark.parametrize("only", ["unembed_tokens", "in_proj_q,in_proj_k,in_proj_v"])
def test_a_qwen3_5_adapter_moves_logprobs_as_in_peft(tmp_path, only):
    settings = saved(tmp_path, QWEN3_5, dtype="bfloat16", lora_layout="tinker", think_budget=6)
    policy = adapted(settings, only, size=0.5)
    groups = make_sampler(policy, settings).sample(PROMPTS[1:], 3, [1], removal())
    exact = settings.updated({"dtype": "float32"})
    with torch.no_grad():
        moved, unmoved = (
            each.logprobs(groups, settings.temperature, removal()).cpu()
            for each in (adapted(exact, only, size=0.5), Policy.load(exact))
        )
    error, effect = ((x - moved).abs().mean() for x in (sampled_logprobs(groups), unmoved))
    print(f"mean gap {error:.3f} beside an effect of {effect:.3f}")
    assert error < effect / 5


@pytest.mark.parametrize(("found", "cause"), [("0.35.0", "vLLM 0.35.0 is not"), (None, "extra")])
def test_an_absent_or_unsupported_vllm_is_refused_by_name(monkeypatch, found, cause):
    def version(name):
        if found:
            return found
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "version", version)
    with pytest.raises(OfftargetError, match=cause):
        machine.check_vllm()


def test_what_vllm_cannot_run_is_refused_before_it_starts(tmp_path):
    settings = saved(tmp_path, QWEN3, device="cpu")
    policy = adapted(settings)

    class Doubled(Addition):
        def change(self, rows, place):
            return rows + 2 * self.vector

    for edit in (StreamEdit(1, torch.tanh), Doubled(1, torch.ones(WIDTH))):
        with pytest.raises(OfftargetError, match=f"vLLM cannot run a {type(edit).__name__}"):
            make_sampler(policy, settings).sample(PROMPTS, 1, [1], [removal(), edit])
    on_gpu = settings.updated({"device": "cuda", "dtype": "float32"})
    with pytest.raises(OfftargetError, match="set dtype=bfloat16"):
        make_sampler(policy, on_gpu).sample(PROMPTS, 1, [1])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"init_lora_weights": "pissa"}, "changes the base weights"),
        ({"init_lora_weights": "olora"}, "changes the base weights"),
        ({"use_dora": True}, "no part of a plain LoRA"),
        ({"modules_to_save": ["model.norm"]}, "no part of a plain LoRA"),
    ],
)
def test_an_adapter_that_is_more_than_vllm_would_apply_is_refused(tmp_path, options, cause):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], **options)
    peft.get_peft_model(base_model(), config).save_pretrained(tmp_path)
    policy = Policy(base_model(), tokenizer())
    policy.load_adapter(tmp_path)
    with pytest.raises(OfftargetError, match=f"{cause}.*set sampler=torch"):
        fusing.served(policy.model)


@given(st.lists(st.sampled_from(["removal", "centred", "addition"]), min_size=1, max_size=4))
def test_a_blocks_one_map_does_what_its_edits_do_in_turn(kinds):
    torch.manual_seed(0)
    make = {
        "removal": lambda: Removal([0, 1], torch.randn(6, 2), 0.7),
        "centred": lambda: Removal(1, torch.randn(6, 1), 1.5, centre=torch.randn(1)),
        "addition": lambda: Addition(1, torch.randn(6)),
    }
    edits, stream = [make[kind]() for kind in kinds], torch.randn(5, 6)
    expected = stream
    for edit in edits:
        expected = edit.change(expected, 1)
    maps = by_block(edits, 6)
    assert set(maps) == ({0, 1} if "removal" in kinds else {1})
    assert close(stream + maps[1].change(stream), expected)


def test_the_default_share_holds_a_4b_model_on_a_small_card_and_a_misfit_names_our_setting():
    shape = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36}
    config = transformers.Qwen3Config(**shape, num_key_value_heads=8, tie_word_embeddings=True)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    needed, weights = vllm_memory.needed_bytes(model.requires_grad_(False), 3072), 8_044_936_192
    small, enough, large = (vllm_memory.Card((n << 30) - weights, n << 30) for n in (16, 24, 80))
    share = vllm_memory.default_share(needed, enough)
    assert weights + (3 << 30) < share * enough.total < enough.free - (3 << 30)
    assert vllm_memory.default_share(needed, large) == 0.35
    assert "raise vllm_memory" in vllm_memory.advice(0.35, needed, enough)
    assert "lower vllm_memory" in vllm_memory.advice(0.9, needed, enough)
    assert "holds the model only once" in vllm_memory.advice(0.7, needed, small)


def test_a_driver_that_is_too_old_is_named(monkeypatch):
    driver = types.SimpleNamespace(cuDriverGetVersion=lambda to: setattr(to._obj, "value", 12080))
    monkeypatch.setattr(ctypes, "CDLL", lambda _: driver)
    loading.check_driver(12, "vLLM")
    with pytest.raises(OfftargetError, match=r"built for CUDA 13.*only CUDA 12"):
        loading.check_driver(13, "vLLM")
