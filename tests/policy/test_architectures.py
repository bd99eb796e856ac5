"""Tiny random models of many families, and PEFT's options, against the stock libraries."""

import re
from pathlib import Path

import peft
import pytest
import torch
import transformers
from helpers import (
    SETTINGS,
    WIDTH,
    base_model,
    close,
    even_tokens,
    make_prompts,
    make_removal,
    stock_logprobs,
    tokenizer,
)
from safetensors.torch import save_file

from offtarget import OfftargetError
from offtarget.policy import Policy, fit
from offtarget.policy.edits.edit import check_rows
from offtarget.policy.fast import cpu
from offtarget.policy.groups import answers_of, token_count
from offtarget.policy.lora import adapters
from offtarget.sampling import TorchSampler
from offtarget.training import train_grpo

SHORT = SETTINGS.updated({"max_answer_tokens": 4, "steps": 1})
SHAPE = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}
GATED = {"intermediate_size": 48, "num_key_value_heads": 1, "head_dim": 16}
WINDOW = GATED | {"sliding_window": 4}
ROUTED = GATED | {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
LOCAL, NAMED = ROUTED | {"num_local_experts": 3}, ROUTED | {"num_experts": 3}
LINEAR = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
LINEAR |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 4}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
LONGROPE |= {"original_max_position_embeddings": 8, "rope_theta": 1e4, "factor": 4.0}
VISION = SHAPE | {"intermediate_size": 16, "image_size": 8, "patch_size": 4}
WORKING = {
    **dict.fromkeys(["gpt2", "falcon", "bloom", "mamba", "falcon_mamba"], {}),  # noqa: RUF024
    **dict.fromkeys(["llama", "qwen2", "qwen3", "gemma", "olmo2", "cohere", "phi", "phi3"], GATED),
    **dict.fromkeys(["gpt_neox", "smollm3", "starcoder2", "glm4"], GATED),
    **dict.fromkeys(["mistral", "gemma2", "gemma3_text"], WINDOW),
    **dict.fromkeys(["mixtral", "granitemoe", "phimoe", "gpt_oss"], LOCAL),
    **dict.fromkeys(["qwen3_moe", "olmoe"], NAMED),
    "qwen2_moe": NAMED | {"shared_expert_intermediate_size": 16},
    "llama4_text": LOCAL | {"intermediate_size_mlp": 48, "attention_chunk_size": 4},
    "granite": GATED | {"logits_scaling": 2.0},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": WIDTH},
    "gemma3": WINDOW,
    "qwen3_5_text": GATED | LINEAR,
    "lfm2": GATED | {"layer_types": ["conv", "full_attention"]},
    "falcon_h1": GATED | MAMBA | {"mamba_d_ssm": 64, "lm_head_multiplier": 0.5},
    "nemotron_h": GATED
    | {"layers_block_type": ["mamba", "attention"], "mamba_num_heads": 4, "mamba_head_dim": 16}
    | {"ssm_state_size": 4, "n_groups": 1, "chunk_size": 4},
}
REFUSED = {
    "recurrent_gemma": GATED | {"num_hidden_layers": 3},
    "gemma3n_text": WINDOW
    | {"vocab_size_per_layer_input": 300, "hidden_size_per_layer_input": 8, "laurel_rank": 4}
    | {"num_kv_shared_layers": 0, "layer_types": ["sliding_attention", "full_attention"]},
}
OPTIONS = {
    "use_dora": {"use_dora": True},
    "use_rslora": {"use_rslora": True},
    "rank_pattern": {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"q_proj": 3}},
    "layers_to_transform": {"layers_to_transform": [1]},
    "lora_dropout": {"lora_dropout": 0.5},
    "lora_bias": {"lora_bias": True},
    "bias": {"bias": "all"},
    "modules_to_save": {"modules_to_save": ["lm_head", "embed_tokens", "input_layernorm"]},
    "trainable_token_indices": {"trainable_token_indices": list(range(3, 200))},
    "lm_head": {"target_modules": ["q_proj", "lm_head"]},
    "embed_tokens": {"target_modules": ["q_proj", "embed_tokens"]},
    "target_parameters": {"target_parameters": ["mlp.up_proj.weight"]},
    "init_lora_weights": {"init_lora_weights": "pissa"},
}
REFUSED_OPTIONS = {"alora_invocation_tokens": [5, 6], "layer_replication": [(0, 2), (1, 2)]}


def tiny(family, **changes):
    ids = {"eos_token_id": tokenizer().eos_token_id, "bos_token_id": None, "pad_token_id": None}
    shape = SHAPE | ids | {"vocab_size": len(tokenizer()), "initializer_range": 0.2}
    shape |= (WORKING | REFUSED)[family] | changes
    if family == "gemma3":
        shape = {"text_config": shape, "vision_config": VISION, "mm_tokens_per_image": 1}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **shape)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # At zero, it would hide padding that leaks into a state.
            parameter += 0.1 * torch.randn_like(parameter)
    return model


def shaken(parameters):
    for parameter in parameters:
        parameter.data += 0.05 * torch.randn_like(parameter)


def assert_all_agree(policy, stock):
    for removal in (None, make_removal(block=0)):
        groups = TorchSampler(policy, SHORT).sample(make_prompts(2, 7), 2, [1], removal)
        check_rows(removal, token_count(groups), "sampling")
        scored = policy.logprobs(groups, SHORT.temperature, removal)
        check_rows(removal, token_count(groups), "scoring")
        with torch.no_grad():
            theirs = stock_logprobs(stock, groups, SHORT.temperature, removal)
        sampled = torch.tensor([value for a in answers_of(groups) for value in a.logprobs])
        assert close(scored, theirs) and close(sampled, theirs)
    scored.sum().backward()


@pytest.mark.parametrize("family", WORKING)
def test_sampler_trainer_and_stock_agree(family, tmp_path):
    policy = Policy(tiny(family), tokenizer())
    policy.add_adapter(SHORT, 0)
    shaken((trained := adapters.trainable(policy.model)).values())
    policy.save_adapter(tmp_path)
    assert_all_agree(policy, peft.PeftModel.from_pretrained(tiny(family), tmp_path))
    assert [name for name, p in trained.items() if p.grad is None or not p.grad.any()] == []
    assert not any(re.search(r"vision|router|\.gate\.", name) for name in trained)
    if "num_experts_per_tok" in WORKING[family]:
        assert sum(".experts." in name for name in trained) == 2 * 2 * 2  # Blocks, stacks, halves.
    (again := Policy(tiny(family), tokenizer())).load_adapter(tmp_path)
    assert all(p.equal(trained[name]) for name, p in adapters.trainable(again.model).items())


@pytest.mark.parametrize("family", ["qwen3_moe", "mamba"])
def test_bf16_trains_with_gradient_checkpointing(family, tmp_path):
    policy = Policy(tiny(family).bfloat16(), tokenizer(), gradient_checkpointing=True)
    policy.add_adapter(SHORT, 0)
    [row] = train_grpo(policy, make_prompts(2, 5), even_tokens, SHORT, seed=1, folder=tmp_path)
    assert row["grad_norm"] > 0


@pytest.mark.parametrize("family", REFUSED)
def test_another_kind_of_model_gets_one_line(family):
    model = tiny(family)
    with pytest.raises(OfftargetError, match=r"not supported .*(one residual stream|its cache)"):
        Policy(model, tokenizer())


@pytest.mark.parametrize(("length", "path"), [(8, ""), (30, ""), (30, "cpu"), (30, "packed")])
def test_longrope_has_the_frequencies_of_the_longest_text(length, path, monkeypatch):
    monkeypatch.setattr(cpu, "NARROWEST", 0 if path == "cpu" else WIDTH + 1)
    stock, ours = (tiny("llama", rope_parameters=dict(LONGROPE)) for _ in range(2))
    policy = Policy(ours, tokenizer(), length=length)
    policy.fast = path == "packed"
    policy.add_adapter(SHORT, 0)
    ids = torch.arange(length)[None]
    assert close(ours(ids[:, :5]).logits, stock(ids).logits[:, :5])
    assert_all_agree(policy, ours)


def test_an_adapter_with_a_lora_for_each_expert_matches_peft(tmp_path):
    """As PEFT wrote them while each expert was a module of its own."""
    shapes = {"gate_proj": (WIDTH, 16), "up_proj": (WIDTH, 16), "down_proj": (16, WIDTH)}
    peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=[*shapes]).save_pretrained(tmp_path)
    tensors = {
        f"{adapters.PREFIX}model.layers.{block}.mlp.experts.{expert}.{name}.lora_{half}.weight": t
        for block in range(2)
        for expert in range(3)
        for name, (inputs, outputs) in shapes.items()
        for half, t in (("A", torch.randn(2, inputs) / 9), ("B", torch.randn(outputs, 2) / 9))
    }
    save_file(tensors, tmp_path / adapters.WEIGHTS)
    (policy := Policy(tiny("qwen3_moe"), tokenizer())).load_adapter(tmp_path)
    assert_all_agree(policy, peft.PeftModel.from_pretrained(tiny("qwen3_moe"), tmp_path))


def saved_by_peft(folder, tied=False, **options):
    config = peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj", "v_proj"]} | options)
    config.task_type = "CAUSAL_LM"
    model = peft.get_peft_model(tiny("qwen2", tie_word_embeddings=tied), config)
    shaken(parameter for parameter in model.parameters() if parameter.requires_grad)
    model.save_pretrained(folder)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("option", "tied"),
    [(name, False) for name in OPTIONS]
    + [(name, True) for name in ("modules_to_save", "trainable_token_indices", "lm_head")],
)
def test_pefts_options_load_train_and_go_back(option, tied, tmp_path, monkeypatch):
    def base():
        return tiny("qwen2", tie_word_embeddings=tied)

    monkeypatch.setattr(cpu, "NARROWEST", 0)
    saved_by_peft(tmp_path, tied, **OPTIONS[option])
    base().config.save_pretrained(tmp_path / "base")
    fit.check_adapter(str(tmp_path), str(tmp_path / "base"), "")
    (policy := Policy(base(), tokenizer())).load_adapter(tmp_path)
    assert_all_agree(policy, peft.PeftModel.from_pretrained(base(), tmp_path))
    run, ids = tmp_path / "run", torch.arange(3, 9)[None]
    before = policy.model(ids).logits
    [row] = train_grpo(policy, make_prompts(2, 5), even_tokens, SHORT, seed=1, folder=run)
    back = peft.PeftModel.from_pretrained(base(), run / "checkpoints/step_1")
    assert row["kl"] == 0 and not close(policy.model(ids).logits, before)
    assert close(back(ids).logits, policy.model(ids).logits)


@pytest.mark.parametrize("option", REFUSED_OPTIONS)
def test_an_adapter_that_is_more_than_weights_gets_one_line(option, tmp_path):
    peft.LoraConfig(task_type="CAUSAL_LM", **{option: REFUSED_OPTIONS[option]}).save_pretrained(
        tmp_path
    )
    (tmp_path / adapters.WEIGHTS).touch()
    with pytest.raises(OfftargetError, match=option):
        Policy(base_model(), tokenizer()).load_adapter(tmp_path)


def test_the_manual_lists_what_is_tested():
    page = (Path(__file__).parents[2] / "book/manual/models.md").read_text()
    listed = {"yes": set(), "no": set()}
    for names, works in re.findall(r"^\|[^|]*\|([^|]*)\| (yes|no)\b", page, re.MULTILINE):
        listed[works] |= set(re.findall(r"`(\w+)`", names))
    assert listed == {"yes": {*WORKING, *OPTIONS}, "no": {*REFUSED, *REFUSED_OPTIONS}}
