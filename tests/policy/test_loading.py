import peft
import pytest
import torch
from helpers import (
    SETTINGS,
    base_model,
    close,
    make_group,
    make_policy,
    make_removal,
    tokenizer,
    weights,
)
from safetensors.torch import load_file, save_file

from offtarget import OfftargetError
from offtarget.policy import Policy, Removal
from offtarget.policy.lora import adapters

IDS = torch.tensor([[5, 6, 7, 8]])
FAULTS = {
    "missing": lambda tensors, name: tensors.pop(name),
    "renamed": lambda tensors, name: tensors.update({f"x.{name}": tensors.pop(name)}),
    "extra": lambda tensors, name: tensors.update({f"{name}_2": tensors[name].clone()}),
    "misshapen": lambda tensors, name: tensors.update({name: tensors[name][1:].clone()}),
}


def damage(path, fault):
    tensors = load_file(path)
    name = next(name for name in sorted(tensors) if "q_proj" in name)
    FAULTS[fault](tensors, name)
    save_file(tensors, path)
    return name


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_adapters_pass_both_ways_between_us_and_stock_peft(family, tmp_path):
    policy = make_policy(family)
    policy.save_adapter(tmp_path / "ours")
    stock = peft.PeftModel.from_pretrained(base_model(family), tmp_path / "ours")
    assert close(stock(IDS).logits, policy.model(IDS).logits, 1e-6)
    assert not close(base_model(family)(IDS).logits, policy.model(IDS).logits, 1e-2)

    stock.save_pretrained(tmp_path / "theirs")
    loaded = Policy(base_model(family), tokenizer())
    loaded.load_adapter(tmp_path / "theirs")
    assert torch.equal(loaded.model(IDS).logits, policy.model(IDS).logits)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_adapter_tensor_is_named(fault, tmp_path):
    make_policy().save_adapter(tmp_path)
    name = damage(tmp_path / adapters.WEIGHTS, fault)
    with pytest.raises(OfftargetError, match=name):
        Policy(base_model(), tokenizer()).load_adapter(tmp_path)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_base_tensor_is_named(fault, tmp_path):
    base_model().save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    name = damage(tmp_path / "model.safetensors", fault)
    with pytest.raises(OfftargetError, match=name):
        Policy.load(SETTINGS.updated({"model": tmp_path}))


def test_pickled_weights_are_not_read(tmp_path):
    base_model().config.save_pretrained(tmp_path)
    torch.save(base_model().state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(OfftargetError, match="safetensors"):
        Policy.load(SETTINGS.updated({"model": tmp_path}))


def test_a_bf16_model_trains_an_fp32_adapter(tmp_path):
    base_model().save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    policy = Policy.load(SETTINGS.updated({"model": tmp_path, "dtype": "bfloat16"}))
    policy.add_adapter(SETTINGS, 0)
    policy.logprobs([make_group(4, 3, 2)], 1, make_removal()).sum().backward()
    assert {p.grad.dtype for p in adapters.trainable(policy.model).values()} == {torch.float32}


def test_the_lora_start_follows_the_seed():
    first, again, other = (weights(make_policy(trained=False, seed=seed)) for seed in (1, 1, 2))
    assert all(torch.equal(first[name], again[name]) for name in first)
    assert not any(torch.equal(first[name], other[name]) for name in first if "lora_A" in name)


def test_a_direction_in_the_published_layout_loads(tmp_path):
    save_file({"layer_19": torch.eye(2560, 1)}, tmp_path / "q.safetensors")
    removal = Removal.load(tmp_path / "q.safetensors", strength=0.5)
    assert (removal.block, removal.strength, removal.basis.shape) == (19, 0.5, (2560, 1))
    save_file({"q": torch.eye(4, 1)}, tmp_path / "q.safetensors")
    with pytest.raises(OfftargetError, match="layer_<block>"):
        Removal.load(tmp_path / "q.safetensors")
