import json
import shutil

import peft
import pytest
import torch
import transformers
from helpers import FAMILIES, SETTINGS, base_model, even_tokens, make_prompts, tokenizer
from safetensors.torch import load_file, save_file

from offtarget import OfftargetError
from offtarget.cli import main
from offtarget.policy import Policy, fit
from offtarget.policy.lora.fusing import fuse
from offtarget.training import train_grpo

RANK, ALPHA = 4, 10
IDS = torch.tensor([[5, 60, 7, 80, 9]])
PREFIX, WEIGHTS = "base_model.model.model.", "adapter_model.safetensors"


def export(folder, config, rank=RANK, only=""):
    """An adapter as Tinker lays it out, with shapes worked out from the configuration alone."""
    width, inner = config.hidden_size, config.intermediate_size
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    values = config.linear_num_value_heads * config.linear_value_head_dim
    heads, shared = (
        n * config.head_dim for n in (config.num_attention_heads, config.num_key_value_heads)
    )
    mixers = {
        "linear_attention": {
            **{f"linear_attn.in_proj_{x}": (keys, width) for x in "qk"},
            **{f"linear_attn.in_proj_{x}": (values, width) for x in "vz"},
            "linear_attn.out_proj": (width, values),
        },
        "full_attention": {
            **{f"self_attn.{x}_proj": (shared, width) for x in "kv"},
            "self_attn.q_proj": (2 * heads, width),
            "self_attn.o_proj": (width, heads),
        },
    }
    mlp = {
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    shapes = {"unembed_tokens": (config.vocab_size, width)}
    for index, kind in enumerate(config.layer_types):
        shapes |= {f"layers.{index}.{name}": shape for name, shape in (mixers[kind] | mlp).items()}
    torch.manual_seed(0)
    tensors = {
        f"{PREFIX}{name}.lora_{side}.weight": 0.05 * torch.randn(shape)
        for name, (outputs, inputs) in shapes.items()
        for side, shape in (("A", (rank, inputs)), ("B", (outputs, rank)))
        if only in name
    }
    folder.mkdir()
    save_file(tensors, folder / WEIGHTS)
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": ALPHA, "target_modules": "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return tensors


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A multimodal checkpoint as the Hub has it: nested text weights, and no head."""
    folder = tmp_path_factory.mktemp("base")
    text = FAMILIES["qwen3_5_text"] | {"vocab_size": len(tokenizer()), "linear_value_head_dim": 12}
    text |= {"tie_word_embeddings": True, "eos_token_id": 2, "initializer_range": 0.2}
    vision = {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "out_hidden_size": 32,
    }
    config = transformers.Qwen3_5Config(
        text_config=text, vision_config=vision, tie_word_embeddings=True
    )
    torch.manual_seed(0)
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    names = load_file(folder / "model.safetensors").keys()
    assert {name.split(".")[1] for name in names} == {"language_model", "visual"}
    return folder


def load(base, adapter=None):
    policy = Policy.load(SETTINGS.updated({"model": base}))
    if adapter:
        policy.load_adapter(adapter)
    return policy


def added_by_hand(base, tensors):
    model = transformers.Qwen3_5ForConditionalGeneration.from_pretrained(base).requires_grad_(False)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone(), requires_grad=False)
    for name in (name.removesuffix(".lora_A.weight") for name in tensors if "lora_A" in name):
        update = ALPHA / RANK * tensors[f"{name}.lora_B.weight"] @ tensors[f"{name}.lora_A.weight"]
        path, start = name.removeprefix(PREFIX), 0
        if path.endswith(("in_proj_q", "in_proj_k", "in_proj_v")):
            path, start = path[:-1] + "qkv", 16 * "qkv".index(path[-1])
        module = (
            model.lm_head if "unembed" in path else model.model.language_model.get_submodule(path)
        )
        module.weight[start : start + len(update)] += update
    return model


@pytest.mark.parametrize("only", ["", "unembed", "in_proj_k", "mlp"])
def test_split_fused_and_by_hand_agree_and_the_embeddings_stay(base, tmp_path, only):
    untouched = load(base)
    tensors = export(tmp_path / "tinker", untouched.config, only=only)
    command = f"fuse {tmp_path}/tinker {tmp_path}/fused --base {base} --text-base {tmp_path}/text"
    assert main(command.split()) == 0
    text = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "text")
    assert not any(
        "language_model" in n or "visual" in n
        for n in load_file(tmp_path / "text/model.safetensors")
    )

    expected = added_by_hand(base, tensors)(IDS).logits
    assert (untouched.model(IDS).logits - expected).abs().max() > 1e-2
    for model in (
        load(base, tmp_path / "tinker").model,
        load(base, tmp_path / "fused").model,
        peft.PeftModel.from_pretrained(text, tmp_path / "fused"),
    ):
        torch.testing.assert_close(model(IDS).logits, expected, atol=1e-4, rtol=0)
        assert torch.equal(
            model.get_input_embeddings()(IDS), untouched.model.get_input_embeddings()(IDS)
        )
    config = json.loads((tmp_path / "fused/adapter_config.json").read_text())
    assert config["lora_alpha"] / config["r"] == ALPHA / RANK
    assert not (config["rank_pattern"] or config["alpha_pattern"])


def whole_model(base):
    return transformers.Qwen3_5ForConditionalGeneration.from_pretrained(base)


def test_without_a_text_base_the_fused_adapter_fits_the_whole_model(base, tmp_path):
    tensors = export(tmp_path / "tinker", load(base).config)
    fuse(str(tmp_path / "tinker"), tmp_path / "fused", str(base))
    stock = peft.PeftModel.from_pretrained(whole_model(base), tmp_path / "fused")
    held = peft.get_peft_model_state_dict(stock, save_embedding_layers=False)
    assert held.keys() == load_file(tmp_path / "fused" / WEIGHTS).keys()
    for model in (stock, load(base, tmp_path / "fused").model):
        expected = added_by_hand(base, tensors)(IDS).logits
        torch.testing.assert_close(model(IDS).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["q_proj", "in_proj_qkv", "lm_head"], "layers_to_transform": [0, 1]},
        {
            "target_modules": r".*language_model.*\.(up|down)_proj",
            "exclude_modules": ["model.language_model.layers.1.mlp.up_proj"],
            "rank_pattern": {r"language_model\.layers\.0\.mlp\.up_proj": 2},
            "alpha_pattern": {"model.language_model.layers.2.mlp.down_proj": 3},
            "modules_to_save": ["language_model.norm"],
        },
    ],
    ids=["with the vision tower", "by name", "by pattern"],
)
def test_an_adapter_of_the_whole_model_loads_as_trl_saves_it(base, tmp_path, options):
    theirs = peft.get_peft_model(whole_model(base), peft.LoraConfig(r=RANK, **options))
    for parameter in theirs.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter) if parameter.requires_grad else 0
    theirs.save_pretrained(tmp_path / "theirs")
    fit.check_adapter(str(tmp_path / "theirs"), str(base), "")
    policy = load(base, tmp_path / "theirs")
    policy.save_adapter(tmp_path / "ours")
    for each in (policy, load(base, tmp_path / "ours")):
        torch.testing.assert_close(each.model(IDS).logits, theirs(IDS).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("head", ["model.language_model.embed_tokens", "lm_head"])
def test_an_adapter_loads_as_tinkers_converter_names_it(base, tmp_path, head):
    """tinker-cookbook's `build_lora_adapter` gives the head the first name if it is tied."""
    tensors = export(tmp_path / "tinker", load(base).config)
    converted = {
        name.replace("model.layers", "model.language_model.layers").replace(
            "model.unembed_tokens", head
        ): tensor
        for name, tensor in tensors.items()
    }
    kinds = sorted({name.split(".")[-3] for name in converted})
    peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=kinds).save_pretrained(tmp_path / "c")
    save_file(converted, tmp_path / "c" / WEIGHTS)
    exported = load(base, tmp_path / "tinker").model(IDS).logits
    assert torch.equal(load(base, tmp_path / "c").model(IDS).logits, exported)


@pytest.mark.parametrize("fresh", [False, True])
def test_training_writes_the_layout_back(base, tmp_path, fresh):
    policy = load(base)
    tensors = export(tmp_path / "tinker", policy.config)
    if fresh:
        policy.add_adapter(SETTINGS.updated({"lora_layout": "tinker"}), 0)
    else:
        policy.load_adapter(tmp_path / "tinker")
    metrics = train_grpo(policy, make_prompts(3, 9), even_tokens, SETTINGS, seed=1, folder=tmp_path)
    assert max(row["logprob_gap"] for row in metrics) < 1e-4

    start, end = (load_file(tmp_path / f"checkpoints/step_{n}" / WEIGHTS) for n in (0, 3))
    assert {k: v.shape for k, v in end.items()} == {k: v.shape for k, v in tensors.items()}
    assert not any(torch.equal(start[name], end[name]) for name in end)
    assert fresh or all(torch.equal(start[name], tensors[name]) for name in end)
    again = load(base, tmp_path / "checkpoints/step_3")
    assert torch.equal(again.model(IDS).logits, policy.model(IDS).logits)


@pytest.mark.parametrize(
    ("dropped", "added"),
    [
        ("layers.0.linear_attn.in_proj_k.lora_B.weight", None),
        ("unembed_tokens.lora_A.weight", None),
        (None, "layers.0.linear_attn.in_proj_a.lora_A.weight"),
        (None, "layers.9.mlp.up_proj.lora_A.weight"),
        ("layers.2.mlp.up_proj.lora_A.weight", "layers.2.mlp.upper.lora_A.weight"),
    ],
)
def test_a_missing_extra_or_renamed_tensor_is_named(base, tmp_path, dropped, added):
    tensors = export(tmp_path / "tinker", load(base).config)
    tensors.pop(f"{PREFIX}{dropped}", None)
    save_file(
        tensors | ({PREFIX + added: torch.zeros(RANK, 32)} if added else {}),
        tmp_path / "tinker" / WEIGHTS,
    )
    message = ".*".join(filter(None, (dropped, added)))
    with pytest.raises(OfftargetError, match=message):
        load(base, tmp_path / "tinker")
    with pytest.raises(OfftargetError, match=message):
        fuse(str(tmp_path / "tinker"), tmp_path / "fused", str(base))
    assert not (tmp_path / "fused").exists()


def test_fusing_overwrites_nothing_and_refuses_a_stock_adapter(tmp_path):
    policy = Policy(base_model("qwen3_5_text"), tokenizer())
    policy.add_adapter(SETTINGS, 0)
    policy.save_adapter(tmp_path / "stock")
    base = tmp_path / "base"
    policy.config.save_pretrained(base)
    for out, message in (("stock", "not empty"), ("new", "not in Tinker's layout")):
        with pytest.raises(OfftargetError, match=message):
            fuse(str(tmp_path / "stock"), tmp_path / out, str(base))


def test_an_export_at_the_4b_models_full_shape_fuses(outside_data, tmp_path):
    shutil.copy(outside_data / "qwen3.5-4b.json", tmp_path / "config.json")
    config = transformers.AutoConfig.from_pretrained(tmp_path).text_config
    tensors = export(tmp_path / "tinker", config, rank=32)
    assert (len(tensors), sum(t.numel() for t in tensors.values())) == (498, 72_908_800)
    fuse(str(tmp_path / "tinker"), tmp_path / "fused", str(tmp_path))
    fused = load_file(tmp_path / "fused" / WEIGHTS)

    def update(source, part):
        nested = "language_model." if source is fused else ""
        name = f"{PREFIX}{nested}layers.0.linear_attn.in_proj_{part}"
        return source[f"{name}.lora_B.weight"] @ source[f"{name}.lora_A.weight"]

    assert len(fused) == 498 - 24 * 4
    torch.testing.assert_close(update(fused, "qkv"), torch.cat([update(tensors, x) for x in "qkv"]))
    shutil.rmtree(tmp_path)  # Over a gigabyte, which pytest would keep.
