"""One base model, and one adapter after another."""

import contextlib
import gc
import weakref

import peft
import pytest
import torch
from helpers import SETTINGS, base_model, close, make_group, make_policy, tokenizer

from offtarget import OfftargetError
from offtarget.policy import Policy
from offtarget.policy.fast import cpu
from offtarget.policy.lora import adapters

GROUPS = [make_group(4, 3, 2)]
OPTIONS = [
    {"r": 2},
    {"r": 6, "target_modules": ["up_proj", "lm_head", "embed_tokens"]},
    {"bias": "all"},
    {"init_lora_weights": "pissa"},
    {"init_lora_weights": "olora"},
    {"modules_to_save": ["lm_head", "input_layernorm"], "use_dora": True},
    {"trainable_token_indices": [5, 6], "target_parameters": ["mlp.up_proj.weight"]},
]


@contextlib.contextmanager
def without_the_cycle_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@torch.no_grad()
def logprobs(policy):
    return policy.logprobs(GROUPS)


def fresh(family, folder):
    policy = Policy(base_model(family), tokenizer())
    policy.load_adapter(folder)
    return policy


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("path", ["plain", "cpu"])
def test_each_adapter_acts_as_on_a_fresh_model_and_leaves_no_trace(tmp_path, monkeypatch, path):
    if path == "cpu":
        monkeypatch.setattr(cpu, "NARROWEST", 0)
    policy = Policy(base_model("qwen2"), tokenizer())
    base, weights = logprobs(policy), base_model("qwen2").state_dict()
    for number, options in enumerate(OPTIONS):
        config = peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj", "v_proj"]} | options)
        theirs = peft.get_peft_model(base_model("qwen2"), config)
        for parameter in theirs.parameters():
            if parameter.requires_grad or len(parameter) == len(tokenizer()):
                parameter.data += 0.05 * torch.randn_like(parameter)
        theirs.save_pretrained(tmp_path / str(number))

        policy.load_adapter(tmp_path / str(number))
        assert torch.equal(logprobs(policy), logprobs(fresh("qwen2", tmp_path / str(number))))
        assert not close(logprobs(policy), base, 1e-3)
        policy.remove_adapter()
        assert torch.equal(logprobs(policy), base)
        torch.testing.assert_close(policy.model.state_dict(), weights, atol=0, rtol=0)
        assert not adapters.trainable(policy.model)


def test_tinkers_layout_and_pefts_take_turns_and_each_is_freed_at_once(tmp_path):
    family = "qwen3_5_text"
    for layout in ("tinker", "peft"):
        make_policy(family, lora_layout=layout).save_adapter(tmp_path / layout)
    policy = Policy(base_model(family), tokenizer())
    base = logprobs(policy)
    for layout in ("tinker", "peft", "tinker"):
        expected = logprobs(fresh(family, tmp_path / layout))
        with without_the_cycle_collector():
            policy.load_adapter(tmp_path / layout)
            assert torch.equal(logprobs(policy), expected)
            held = list(map(weakref.ref, adapters.trainable(policy.model).values()))
            policy.remove_adapter()
            assert not any(each() is not None for each in held)
        assert torch.equal(logprobs(policy), base)


def test_a_dropped_policy_in_tinkers_layout_is_freed_at_once(tmp_path):
    base_model("qwen3_5_text").save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    settings = SETTINGS.updated({"model": tmp_path, "lora_layout": "tinker"})
    with without_the_cycle_collector():
        policy = Policy.load(settings)
        policy.add_adapter(settings, 0)
        policy.logprobs(GROUPS).sum().backward()
        held = list(map(weakref.ref, policy.model.parameters()))
        del policy
        assert not any(each() is not None for each in held)


def test_a_failed_load_leaves_the_base_model_and_a_second_adapter_is_refused(tmp_path):
    make_policy("llama").save_adapter(tmp_path / "whole")
    make_policy("llama", lora_rank=2).save_adapter(tmp_path / "mixed")
    (tmp_path / "mixed" / adapters.CONFIG).write_bytes(
        (tmp_path / "whole" / adapters.CONFIG).read_bytes()
    )
    policy = Policy(base_model("llama"), tokenizer())
    base = logprobs(policy)
    with pytest.raises(OfftargetError, match="has shape"):
        policy.load_adapter(tmp_path / "mixed")
    assert torch.equal(logprobs(policy), base)
    policy.load_adapter(tmp_path / "whole")
    loaded = logprobs(policy)
    with pytest.raises(OfftargetError, match="remove_adapter"):
        policy.load_adapter(tmp_path / "whole")
    assert torch.equal(logprobs(policy), loaded)
