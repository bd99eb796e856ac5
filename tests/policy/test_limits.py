"""Models whose tokenizer, positions or weights are not as the plain case has them."""

import copy
import json

import peft
import pytest
import torch
import transformers
from helpers import (
    FAMILIES,
    SETTINGS,
    base_model,
    close,
    even_tokens,
    make_group,
    make_policy,
    make_prompts,
    make_removal,
    stock_logprobs,
    take_gradient,
    tokenizer,
)

from offtarget import OfftargetError
from offtarget.policy import LogitEdit, Policy, fit, removing
from offtarget.policy.fast import cpu
from offtarget.policy.groups import answers_of
from offtarget.policy.structure import find_blocks
from offtarget.sampling import TorchSampler
from offtarget.training import train_grpo


def model_with(family, **changes):
    shape = {"vocab_size": len(tokenizer()), "initializer_range": 0.2} | FAMILIES[family]
    ids = {"eos_token_id": tokenizer().eos_token_id, "bos_token_id": None, "pad_token_id": None}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **shape | ids | changes)
    return transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False).eval()


@pytest.mark.parametrize("edit", [None, LogitEdit(torch.neg)], ids=["", "negated"])
@pytest.mark.parametrize("path", ["plain", "cpu", "packed"])
def test_padding_ids_are_never_sampled_and_the_trainer_agrees(path, edit, monkeypatch):
    monkeypatch.setattr(cpu, "NARROWEST", 0 if path == "cpu" else 1000)
    size, settings = len(tokenizer()), SETTINGS.updated({"top_p": 1.0, "max_answer_tokens": 4})
    policy = Policy(model_with("qwen3", vocab_size=4 * size), tokenizer())
    policy.fast = path == "packed"
    policy.add_adapter(SETTINGS, 0)
    groups = TorchSampler(policy, settings).sample(make_prompts(2, 5), 3, [1], edit)
    assert max(token for answer in answers_of(groups) for token in answer.tokens) < size
    scored = policy.logprobs(groups, settings.temperature, edit)
    scored.sum().backward()
    gradient = take_gradient(policy)

    def without_padding(_model, _inputs, output):
        output.logits = output.logits[..., :size] * (-1 if edit else 1)

    with policy.model.register_forward_hook(without_padding):
        expected = stock_logprobs(policy.model, groups, settings.temperature)
    expected.sum().backward()
    sampled = torch.tensor([value for answer in answers_of(groups) for value in answer.logprobs])
    assert close(sampled, expected) and close(scored, expected)
    assert close(gradient, take_gradient(policy))


def test_a_token_without_an_embedding_is_named_when_it_is_used():
    words = copy.deepcopy(tokenizer())
    words.add_tokens(["<new>"])
    policy = Policy(base_model(), words)
    assert policy.written("old").tokens
    for use in (
        policy.encode,
        policy.written,
        lambda text: policy.prompt("p", [{"role": "user", "content": text}]),
    ):
        with pytest.raises(OfftargetError, match=r"'<new>'.*resize_token_embeddings"):
            use("a <new>")


def test_a_text_may_fill_the_learned_positions_and_no_more():
    policy = Policy(model_with("gpt2", n_positions=12), tokenizer())
    policy.stop_tokens = frozenset()
    sampler = TorchSampler(policy, SETTINGS)
    assert len(policy.logprobs(sampler.sample(make_prompts(5), 1, [1]))) == 8
    with pytest.raises(OfftargetError, match=r"12 positions.*max_answer_tokens"):
        sampler.sample(make_prompts(6), 1, [1])
    with pytest.raises(OfftargetError, match="12 positions"):
        policy.logprobs([make_group(6, 2, 8)])


def test_the_soft_cap_on_attention_is_applied():
    changes = {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 1}
    eager, usual = (model_with("gemma2", **changes) for _ in range(2))
    eager.set_attn_implementation("eager")
    policy = Policy(model_with("gemma2", **changes), tokenizer())
    groups = TorchSampler(policy, SETTINGS).sample(make_prompts(2, 7), 2, [1])
    expected = stock_logprobs(eager, groups, SETTINGS.temperature)
    sampled = torch.tensor([value for answer in answers_of(groups) for value in answer.logprobs])
    assert close(policy.logprobs(groups, SETTINGS.temperature), expected)
    assert close(sampled, expected)
    assert not close(stock_logprobs(usual, groups, SETTINGS.temperature), expected, 1e-2)


@pytest.mark.parametrize("method", ["bitsandbytes", "gptq", "awq"])
def test_a_quantised_model_gets_one_line(tmp_path, method):
    base_model().save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": method, "load_in_4bit": True, "bits": 4}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(OfftargetError, match="is quantised"):
        Policy.load(SETTINGS.updated({"model": tmp_path}))


@pytest.mark.parametrize(
    ("changes", "difference"),
    [
        ({"num_hidden_layers": 2}, "it has 3 blocks, and the model has 2"),
        ({"num_hidden_layers": 5}, "it has 3 blocks, and the model has 5"),
        ({"intermediate_size": 64}, "it has a width of 48 where the model has 64"),
    ],
)
def test_an_adapter_for_another_size_of_model_is_called_that(tmp_path, changes, difference):
    make_policy("llama").save_adapter(tmp_path)
    model = model_with("llama", **changes)
    model.config.save_pretrained(tmp_path / "base")
    with pytest.raises(OfftargetError, match=f"another size of model .{difference}"):
        fit.check_adapter(str(tmp_path), str(tmp_path / "base"), "")
    with pytest.raises(OfftargetError, match=f"another size of model .{difference}"):
        Policy(model, tokenizer()).load_adapter(tmp_path)


@pytest.mark.filterwarnings("ignore")
def test_a_start_that_cannot_be_repeated_is_refused_and_loads_once_converted(tmp_path):
    config = peft.LoraConfig(r=4, init_lora_weights="pissa_niter_4", target_modules=["q_proj"])
    theirs = peft.get_peft_model(base_model(), config).eval()
    theirs.peft_config["default"].init_lora_weights = True
    theirs.save_pretrained(tmp_path / "start")
    theirs.peft_config["default"].init_lora_weights = "pissa_niter_4"
    for parameter in theirs.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter) if parameter.requires_grad else 0
    expected = stock_logprobs(theirs, [make_group(4, 3)])
    theirs.save_pretrained(tmp_path / "trained")
    policy = Policy(base_model(), tokenizer())
    with pytest.raises(OfftargetError, match="path_initial_model_for_weight_conversion"):
        policy.load_adapter(tmp_path / "trained")
    theirs.save_pretrained(
        tmp_path / "plain", path_initial_model_for_weight_conversion=str(tmp_path / "start")
    )
    policy.load_adapter(tmp_path / "plain")
    assert close(policy.logprobs([make_group(4, 3)]), expected)


def test_one_prompt_id_twice_is_refused_before_anything_is_written(tmp_path):
    policy, prompts = make_policy(), make_prompts(2, 3, 4, 5) + make_prompts(6)
    with pytest.raises(OfftargetError, match="two prompts have the id 'p0'"):
        TorchSampler(policy, SETTINGS).sample(prompts, 2, [1])
    with pytest.raises(OfftargetError, match="two prompts have the id 'p0'"):
        train_grpo(policy, prompts, even_tokens, SETTINGS, seed=1, folder=tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_hidden_states_inside_removing_are_those_after_the_removal(family):
    model, removal, ids = base_model(family), make_removal(block=1), torch.arange(10, 18)[None]
    plain = model(ids, output_hidden_states=True).hidden_states
    read = []
    find_blocks(model)[2].register_forward_pre_hook(lambda _, inputs: read.append(inputs[0]))
    with removing(model, removal, prompt_lengths=[4]):
        states = model(ids, output_hidden_states=True).hidden_states
        in_a_tuple = model(ids, output_hidden_states=True, return_dict=False)[-1]
        generated = model.generate(
            ids, max_new_tokens=2, output_hidden_states=True, return_dict_in_generate=True
        )
    assert torch.equal(states[2], read[0]) and torch.equal(in_a_tuple[2], read[0])
    assert torch.equal(states[1], plain[1]) and not close(states[2], plain[2], 1e-2)
    assert (generated.hidden_states[-1][2] @ removal.basis).abs().max() < 1e-5
