"""Forced openings, on each of the three decoding loops."""

import dataclasses

import pytest
import torch
from helpers import SETTINGS, make_policy, make_prompts, make_removal

from offtarget.policy.edits.edit import check_rows
from offtarget.policy.fast import cpu
from offtarget.policy.groups import answers_of, token_count
from offtarget.sampling import TorchSampler


@pytest.fixture(params=["plain", "cpu", "packed"])
def policy(request, monkeypatch):
    monkeypatch.setattr(cpu, "NARROWEST", 0)
    policy = make_policy()
    policy.fast_path, policy.fast = request.param == "cpu", request.param == "packed"
    return policy


def agrees(policy, groups, removal=None):
    sampled = torch.tensor([value for answer in answers_of(groups) for value in answer.logprobs])
    with torch.no_grad():
        return torch.allclose(sampled, policy.logprobs(groups, 0.7, removal), atol=2e-4)


def test_an_opening_is_forced_under_the_removal_and_gets_no_gradient(policy):
    first, second = make_prompts(3, 9)
    prompts, removal = [dataclasses.replace(first, opening=(7, 8, 9)), second], make_removal()
    groups = TorchSampler(policy, SETTINGS).sample(prompts, 3, [1], removal)
    check_rows(removal, token_count(groups), "sampling")
    assert {(a.tokens[:3], a.loss_mask[:4]) for a in groups[0].answers} == {
        ((7, 8, 9), (False, False, False, True))
    }
    assert all(all(answer.loss_mask) for answer in groups[1].answers)
    assert agrees(policy, groups, removal)
