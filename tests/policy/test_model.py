import pytest
import torch
from helpers import (
    BLOCKS,
    FAMILIES,
    WIDTH,
    close,
    make_group,
    make_policy,
    make_removal,
    stock_logprobs,
    take_gradient,
)
from hypothesis import given
from hypothesis import strategies as st

from offtarget import OfftargetError
from offtarget.policy import Removal
from offtarget.policy.edits.edit import check_rows
from offtarget.policy.groups import answers_of, split, token_count

GROUPS = [make_group(1, 3, 1), make_group(3, 2, 7, 1), make_group(30, 5, 9)]


@pytest.mark.parametrize("layout", ["default", "rows", "checkpointed"])
@pytest.mark.parametrize("family", FAMILIES)
def test_padding_sharing_and_checkpointing_change_no_value_or_gradient(family, layout):
    policy, removal = make_policy(family), make_removal(rank=2, strength=0.8)
    assert policy.shares_prompts == (family != "qwen3_5_text")
    plain = stock_logprobs(policy.model, GROUPS, 0.7, removal)
    plain.sum().backward()
    plain_gradient = take_gradient(policy)

    policy.shares_prompts &= layout != "rows"
    policy.gradient_checkpointing = layout == "checkpointed"
    ours = policy.logprobs(GROUPS, 0.7, removal)
    ours.sum().backward()
    assert close(ours, plain, 1e-5)
    assert close(take_gradient(policy), plain_gradient)
    assert check_rows(removal, token_count(GROUPS), "a test") == 28
    assert not close(policy.logprobs(GROUPS, 0.7), plain, 1e-3)


@pytest.mark.parametrize("checkpointing", ["ours", "transformers"])
def test_two_masks_before_one_backward_under_checkpointing(checkpointing):
    policy, removal = make_policy(), make_removal()
    policy.shares_prompts = False

    def gradient():
        first, second = (policy.logprobs([make_group(n, 12 - n)], 1, removal) for n in (3, 8))
        (first.sum() + second.sum()).backward()
        check_rows(removal, 9 + 4, "a test")
        return take_gradient(policy)

    plain = gradient()
    if checkpointing == "ours":
        policy.gradient_checkpointing = True
    else:
        policy.model.train().gradient_checkpointing_enable({"use_reentrant": False})
    calls = []
    policy.blocks[1].self_attn.register_forward_hook(lambda *_: calls.append(1))
    assert close(gradient(), plain)
    assert len(calls) == 4


def test_the_next_block_gets_no_component_from_the_last_prompt_token_on():
    policy, removal, seen = make_policy(), make_removal(), []
    policy.blocks[2].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
    for edit in (None, removal):
        policy.logprobs([make_group(5, 4)], 1, edit)
    off, on = seen
    assert torch.equal(on[:4], off[:4])
    assert (on[4:] @ removal.basis).abs().max() < 1e-5 < (off[4:] @ removal.basis).abs().min()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: make_removal(block=BLOCKS), "out of range"),
        (lambda: make_removal(block=-1), "out of range"),
        (lambda: Removal(0, torch.eye(WIDTH + 1, 1)), "width 33"),
        (lambda: Removal(0, torch.zeros(WIDTH, 1)), "orthonormal"),
        (lambda: Removal(0, torch.full([WIDTH, 1], torch.nan)), "orthonormal"),
    ],
)
def test_an_unfit_removal_is_refused(make, message):
    with pytest.raises(OfftargetError, match=message):
        make_policy().logprobs(GROUPS, 1, make())


@given(sizes=st.lists(st.integers(0, 6), max_size=5), size=st.integers(1, 7))
def test_splitting_keeps_every_answer_in_order_with_its_prompt(sizes, size):
    groups = [make_group(index + 1, *range(1, count + 1)) for index, count in enumerate(sizes)]
    batches = list(split(groups, size))
    assert all(0 < len(answers_of(batch)) <= size for batch in batches)
    pairs = [(g.prompt, a) for batch in batches for g in batch for a in g.answers]
    assert pairs == [(g.prompt, a) for g in groups for a in g.answers]
