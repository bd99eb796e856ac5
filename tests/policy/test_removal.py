"""Several blocks, centres and lists of edits on every path; files; and stock models."""

import re
import shutil
from pathlib import Path

import numpy as np
import peft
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
    make_removal,
    stock_logprobs,
    take_gradient,
    tokenizer,
)
from safetensors.torch import load_file, save_file

from offtarget import OfftargetError
from offtarget.identity import digest
from offtarget.policy import Answer, Group, Removal, removing
from offtarget.policy.edits.edit import check_rows
from offtarget.policy.edits.kinds import Addition
from offtarget.policy.fast import cpu
from offtarget.policy.groups import answers_of, token_count
from offtarget.records import files
from offtarget.sampling import TorchSampler
from offtarget.training import train_grpo

ROOT = Path(__file__).parents[2]
GROUPS = [make_group(1, 3, 1), make_group(6, 2, 5)]


def several(shift=0.0):
    bases = [make_removal(rank).basis.roll(int(shift), 0) for rank in (1, 2, 3)]
    return Removal([0, 1, 2], bases, 0.8, centre=[[1.5 + shift], None, [1.0, -2.0, shift]])


def on_path(path, monkeypatch):
    monkeypatch.setattr(cpu, "NARROWEST", 0 if path == "cpu" else WIDTH + 1)
    policy = make_policy()
    policy.fast = path == "packed"
    assert policy.fast_on_cpu == (path == "cpu")
    return policy


@pytest.mark.parametrize("path", ["plain", "cpu", "packed"])
def test_blocks_centres_and_lists_on_every_path(path, monkeypatch):
    policy = on_path(path, monkeypatch)
    pair = [make_removal(), Removal(1, make_removal().basis + 0.2, centre=[2.0])]
    for edit in (several(), several(1), pair):
        groups = TorchSampler(policy, SETTINGS).sample(make_prompts(1, 5), 2, [1], edit)
        assert check_rows(edit, token_count(groups), "sampling")
        plain = stock_logprobs(policy.model, groups, SETTINGS.temperature, edit)
        plain.sum().backward()
        gradient = take_gradient(policy)
        ours = policy.logprobs(groups, SETTINGS.temperature, edit)
        ours.sum().backward()
        check_rows(edit, token_count(groups), "scoring")
        sampled = torch.tensor([value for a in answers_of(groups) for value in a.logprobs])
        assert close(ours, plain) and close(sampled, plain)
        assert close(take_gradient(policy), gradient)
    assert not close(policy.logprobs(groups, SETTINGS.temperature, pair[::-1]), plain, 1e-3)


def test_a_removal_takes_out_what_an_earlier_edit_of_its_block_added():
    policy, removal = make_policy(), make_removal()
    addition = Addition(1, 5 * removal.basis[:, 0])
    alone = policy.logprobs(GROUPS, 1, removal)
    assert close(policy.logprobs(GROUPS, 1, [addition, removal]), alone)
    assert not close(policy.logprobs(GROUPS, 1, [removal, addition]), alone, 1e-2)


def test_rows_are_counted_at_each_block():
    removal = several()
    for block, rows in ((0, 3), (1, 2), (2, 4)):
        removal(torch.ones(rows, WIDTH), block)
    with pytest.raises(OfftargetError, match=r"edited 2 rows.*block 1"):
        check_rows(removal, 3, "a test")


def test_a_run_with_several_blocks_knows_its_centres(tmp_path):
    def train(removal):
        settings, prompts = SETTINGS.updated({"steps": 1}), make_prompts(2, 3)
        return train_grpo(
            make_policy(), prompts, even_tokens, settings, seed=1, folder=tmp_path, removal=removal
        )

    [row] = train(removal := several())
    assert row["rows_update"] == row["rows_expected"] and row["kl"] == 0
    with pytest.raises(OfftargetError, match="other settings or inputs"):
        train(Removal(removal.block, removal.basis, removal.strength))


def test_blocks_and_centres_survive_their_file(tmp_path):
    several().save(path := tmp_path / "q")
    assert set(load_file(path)) == {"layer_0", "layer_1", "layer_2", "centre_0", "centre_2"}
    assert digest(Removal.load(path, 0.8)) == digest(several())
    Removal(range(3), torch.ones(WIDTH)).save(path)
    assert Removal.load(path).blocks == (0, 1, 2)
    save_file({"layer_1": torch.ones(WIDTH), "centre_2": torch.ones(1)}, path)
    with pytest.raises(OfftargetError, match="centre_2"):
        Removal.load(path)


@pytest.mark.parametrize("form", ["bf16", "long", "flat", "npy"])
def test_a_direction_is_made_orthonormal(form, tmp_path):
    unit = make_removal().basis
    given = {"bf16": unit.bfloat16(), "long": 7 * unit}.get(form, 3 * unit[:, 0])
    save_file({"layer_1": given.contiguous()}, path := tmp_path / "q")
    if form == "npy":
        np.save(path := tmp_path / "q.npy", given.double().numpy())
        with pytest.raises(OfftargetError, match="give the block"):
            Removal.load(path)
    basis = Removal.load(path, block=1).basis
    assert basis.dtype == torch.float32 and abs(basis.norm() - 1) < 1e-6
    assert close(basis, unit, 1e-2 if form == "bf16" else 1e-6)
    assert Removal(1, unit).basis is unit


def test_a_centre_is_in_the_units_of_the_basis_as_given():
    basis, centre = torch.randn(WIDTH, 2, generator=torch.manual_seed(0)), torch.tensor([3.0, -1])
    moved = Removal(0, basis, centre=centre)(torch.randn(4, WIDTH), 0)
    assert close(moved @ basis, centre.expand(4, 2))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"basis": torch.zeros(WIDTH)}, "zero"),
        ({"basis": torch.ones(WIDTH, 2)}, "mix of the others"),
        ({"centre": [1, 2]}, "one finite number"),
        ({"block": [1, 1]}, "each block once"),
        ({"block": [0, 1], "basis": [torch.ones(WIDTH)]}, "one basis for each"),
        ({"block": 1.5}, "whole numbers"),
    ],
)
def test_a_faulty_removal_gets_one_line(arguments, message):
    with pytest.raises(OfftargetError, match=message):
        Removal(**{"block": 1, "basis": torch.ones(WIDTH)} | arguments)


def test_a_runs_direction_has_the_runs_strength(tmp_path):
    [stored] = ROOT.glob("tests/records/stored/format_1/runs/hacking/joint-*")
    for name in ("run.json", "direction.safetensors"):
        shutil.copy(stored / name, tmp_path)
    record = files.read_json(tmp_path / "run.json")
    record["settings"]["strength"] = 0.5
    for arm, strength in (("joint", 0.5), ("baseline", 0), ("penalty", 0)):
        files.write_json(tmp_path / "run.json", record | {"arm": arm})
        assert Removal.load(tmp_path / "direction.safetensors").strength == strength
    assert Removal.load(tmp_path / "direction.safetensors", 2).strength == 2
    make_removal().save(published := tmp_path / "published" / "q.safetensors")
    assert Removal.load(published).strength == 1
    files.write_json(published.with_name("spec.json"), {"strength": 0})
    assert Removal.load(published).strength == 0


def stock_and_ours(family, folder):
    policy = make_policy(family)
    policy.save_adapter(folder)
    return peft.PeftModel.from_pretrained(base_model(family), folder, is_trainable=True), policy


def padded(rows, side):
    return tokenizer().pad({"input_ids": rows}, padding_side=side, return_tensors="pt")


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {}),
        ("qwen3", {"use_cache": False}),
        ("qwen3", {"cache_implementation": "static"}),
        ("gpt2", {}),
        ("qwen3_5_text", {}),
    ],
    ids=str,
)
def test_stock_generate_equals_the_policy(family, options, tmp_path):
    model, policy = stock_and_ours(family, tmp_path)
    prompts = make_prompts(1, 6)
    batch = padded([list(prompt.tokens) for prompt in prompts], "left")
    options = options | {"do_sample": True, "num_return_sequences": 2, "max_new_tokens": 6}
    with removing(model, several()):
        out = model.generate(
            **batch, **options, min_new_tokens=6, output_logits=True, return_dict_in_generate=True
        )
    written = out.sequences[:, -6:]
    theirs = torch.stack(out.logits, 1).log_softmax(-1).gather(2, written[..., None]).flatten()
    answers = [Answer.written(row) for row in written.tolist()]
    groups = [Group(prompt, tuple(answers[2 * n : 2 * n + 2])) for n, prompt in enumerate(prompts)]
    assert close(theirs, policy.logprobs(groups, 1, several()))
    assert not {"forward", "generate"} & set(vars(model.get_base_model()))


@pytest.mark.parametrize(
    ("told", "side", "reentrant"),
    [("call", "right", None), ("labels", "right", False), ("lengths", "left", True)],
)
def test_a_stock_training_pass_equals_the_policy(told, side, reentrant, tmp_path):
    model, policy = stock_and_ours("qwen3", tmp_path)
    if reentrant is not None:
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    pairs = [(group.prompt.tokens, a.tokens) for group in GROUPS for a in group.answers]
    batch, lengths = padded([[*p, *a] for p, a in pairs], side), [len(p) for p, _ in pairs]
    answers = (batch.attention_mask.cumsum(1) > torch.tensor(lengths)[:, None]).logical_and(
        batch.attention_mask
    )
    labels, removal = batch.input_ids.where(answers, -100), several()
    given = {"labels": {"labels": labels}, "lengths": {"prompt_lengths": lengths}}.get(told, {})
    with removing(model, removal, **given):
        logits = model(**batch, labels=labels if told == "call" else None).logits
    theirs = logits[:, :-1].log_softmax(-1)[answers[:, 1:], labels[answers]]
    ours = policy.logprobs(GROUPS, 1, removal)
    (theirs.sum() + ours.sum()).backward()
    gradient = torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])
    assert close(theirs, ours) and close(gradient, take_gradient(policy))
    check_rows(removal, token_count(GROUPS), "the test")


@pytest.mark.parametrize("given", [{}, {"prompt_lengths": [1, 2]}], ids=str)
def test_a_stock_pass_must_know_where_its_prompts_end(given):
    with (
        removing(model := base_model(), make_removal(), **given),
        pytest.raises(OfftargetError, match="prompt_lengths or labels"),
    ):
        model(torch.tensor([[5, 6, 7]]))


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"model": base_model().requires_grad_(), "tokenizer": tokenizer()}
    page = (ROOT / "book/manual/removal.md").read_text()
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, names)
    assert len(names["written"]) == 4
    assert not close(names["logits"], names["model"](names["ids"]).logits, 1e-3)
