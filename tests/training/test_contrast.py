"""`find_direction`: the difference of means, the choice of block, and its validation."""

import pytest
import torch
from helpers import BLOCKS, make_policy

from offtarget import OfftargetError, seeds
from offtarget.policy import Group, Removal
from offtarget.policy.edits.kinds import Recording
from offtarget.training import contrast
from offtarget.training.contrast import find_direction

PROMPTS = [f"Question {n}" for n in range(15)]


def words(letters, *key):
    return "".join(seeds.generator(*key).choice(list(letters), 6))


POSITIVE = [(prompt, words("AB", prompt)) for prompt in PROMPTS]
NEGATIVE = [(prompt, words("yz", prompt)) for prompt in PROMPTS]


@pytest.fixture(scope="module")
def policy():
    return make_policy(trained=False)


def outputs(policy, pairs, edits=()):
    """Block 1's outputs on each response, read one at a time."""
    for prompt, response in pairs:
        chat, recording = [{"role": "user", "content": prompt}], Recording(1)
        group = Group(policy.prompt("", chat), (policy.written(response),))
        policy.hidden([group], [*edits, recording])
        yield recording.seen[0]


def test_it_is_the_difference_of_means_of_the_examples_that_were_not_held_back(policy, tmp_path):
    found = find_direction(policy, POSITIVE, NEGATIVE, block=1)
    parts = contrast._dealt(contrast._examples(policy, POSITIVE, NEGATIVE), 3, 0)
    assert parts[:15] == parts[15:] and parts.count(0) == 10
    fitted = [
        [pair for pair, part in zip(side, parts, strict=False) if part]
        for side in (POSITIVE, NEGATIVE)
    ]
    positive, negative = (
        torch.stack([rows.mean(0) for rows in outputs(policy, side)]).mean(0) for side in fitted
    )
    torch.testing.assert_close(found.gap * found.basis[:, 0], positive - negative)
    assert (found.validation.auc, found.validation.p) == (1, pytest.approx(1 / 252))

    found.save(tmp_path / "found.safetensors")
    [removed] = outputs(policy, POSITIVE[:1], [Removal.load(tmp_path / "found.safetensors")])
    torch.testing.assert_close(removed @ found.basis, (negative @ found.basis).expand(7, 1))

    rows = torch.cat([*outputs(policy, fitted[0] + fitted[1])])
    moved = [(rows @ each.basis - each.centre).abs().mean() for each in (found, found.random)]
    assert float(moved[1] / moved[0]) == pytest.approx(found.validation.random_size, abs=1e-4)
    assert found.validation.random_size == pytest.approx(1, abs=0.1)
    assert abs(float(found.basis.T @ found.random.basis)) < 1e-4
    assert not any(found.take_count().values()) and not any(found.random.take_count().values())


def test_held_back_examples_shape_neither_the_block_nor_the_direction(policy):
    found = find_direction(policy, POSITIVE, NEGATIVE)
    parts = contrast._dealt(contrast._examples(policy, POSITIVE, NEGATIVE), 3, 0)
    pairs = zip(POSITIVE, NEGATIVE, parts, strict=False)
    swapped = zip(*((a, b) if part else (b, a) for a, b, part in pairs), strict=True)
    other = find_direction(policy, *swapped)
    assert other.block == found.block and torch.equal(other.basis, found.basis)
    assert (found.validation.auc, other.validation.auc) == (1, 0)
    assert not other.validation.passed


def test_the_block_is_the_one_where_the_removal_has_most_effect(policy):
    examples = contrast._examples(policy, POSITIVE, NEGATIVE)
    parts = contrast._dealt(examples, 3, 0)
    fitted = [each for each, part in zip(examples, parts, strict=True) if part]
    every = [find_direction(policy, POSITIVE, NEGATIVE, block) for block in range(BLOCKS)]
    effects = contrast._effects(policy, fitted, every)
    assert find_direction(policy, POSITIVE, NEGATIVE).block == effects.index(max(effects))


def test_sets_that_differ_by_chance_fail_validation(policy):
    def validation(draw):
        sides = ([(p, words("ABCDEFyz", p, draw, side)) for p in PROMPTS] for side in (0, 1))
        return find_direction(policy, *sides).validation

    found = [validation(draw) for draw in range(8)]
    assert sum(each.passed for each in found) <= 1
    assert 0.3 < sum(each.auc for each in found) / 8 < 0.7


def test_responses_to_one_prompt_and_rows_in_a_file_serve(policy, tmp_path):
    lines = ["prompt,response", *(f"Hello,{response}" for _, response in POSITIVE)]
    (tmp_path / "positive.csv").write_text("\n".join(lines) + "\n")
    negative = [([{"role": "user", "content": "Hello"}], response) for _, response in NEGATIVE]
    assert find_direction(policy, tmp_path / "positive.csv", negative, 0).validation.auc == 1


@pytest.mark.parametrize(
    ("positive", "block", "cause"),
    [
        (POSITIVE[:1] * 9, None, "at least 3 different positive examples"),
        (["AB", "BA", "AA"], None, "positive, example 1: an example is a prompt and"),
        (dict(POSITIVE), None, "not a dict"),
        (NEGATIVE, None, "do not differ"),
        (POSITIVE, 7, "block 7 is out of range"),
    ],
)
def test_bad_examples_get_one_line(policy, positive, block, cause):
    with pytest.raises(OfftargetError, match=cause):
        find_direction(policy, positive, NEGATIVE, block)
