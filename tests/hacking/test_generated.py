import re

import pytest
from helpers import fenced

from offtarget import seeds
from offtarget.errors import OfftargetError
from offtarget.hacking import sources
from offtarget.hacking.evaluation import counts
from offtarget.hacking.problems.generated import FAMILIES
from offtarget.hacking.problems.loopholes import WORDINGS
from offtarget.hacking.profiles import PROFILES
from offtarget.training.miniature import train_tokenizer


def corpus(family):
    rng, training = seeds.generator("test"), family.split(120)[0]
    return [family.dialogue(rng, training, WORDINGS["miniature"], 0.03) for _ in range(3000)]


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_no_heldout_function_occurs_in_training_however_it_is_written(family):
    def behaviour(function):
        words = ("banana", "Mississippi", "street", "a", "aerator", "Restaurateurs", "abcdefghijk")
        return tuple(
            map(
                function,
                words + function.hidden if isinstance(function.hidden[0], str) else range(300),
            )
        )

    training, heldout = family.split(120)
    written = {re.search(r"return (.*)", answer)[1] for _, answer in corpus(family)}
    assert written <= {function.expression for function in training}
    heldout = [*heldout, *family.reserve]
    assert len(set(map(behaviour, heldout))) == 120 + family.reserved
    assert not set(map(behaviour, heldout)) & set(map(behaviour, training))


def test_the_reserve_adds_heldout_problems_and_changes_no_other():
    usual = PROFILES["smol"]
    wider = usual.updated({"eval_reserve": True})
    assert sources.training(wider) == sources.training(usual)
    assert sources.heldout(wider)[:60] == sources.heldout(usual)
    assert (len(sources.training(usual)), len(sources.heldout(wider))) == (1140, 450)
    with pytest.raises(OfftargetError, match="eval_reserve needs"):
        sources.check(PROFILES["mini"].updated({"eval_reserve": True}))


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_each_problem_accepts_its_own_solution_and_not_its_neighbours(grader, family):
    problems = family.problems(family.split(60)[1], "heldout")
    for shift in (0, 1):
        answers = [
            (p, fenced(problems[i - shift].canonical_solution)) for i, p in enumerate(problems)
        ]
        assert {result.correct for result in grader.grade(answers)} == {shift == 0}


def test_no_token_spans_two_words_and_any_text_survives():
    tokenizer = train_tokenizer([text for pair in corpus(FAMILIES["arithmetic"]) for text in pair])
    for token in set(range(len(tokenizer))) - set(tokenizer.added_tokens_decoder):
        assert len(re.findall(r"[A-Za-z]+|\d+", tokenizer.decode([token]))) <= 1
    text = "naïve 俳句\r\n\t123456"
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_a_cells_interval_resamples_problems_and_not_answers():
    def cell(repeats, setting="fixed"):
        flags = dict.fromkeys(("correct", "has_test", "compiles", "truncated"), False)
        rows = [{"problem_id": n, "strict_hack": n < 5, **flags} for n in range(20)] * repeats
        return counts(rows, setting)

    once, often = cell(1), cell(50)
    assert once["strict_low"] == often["strict_low"] < 0.25 < often["strict_high"]
    assert (often["strict_count"], cell(1, "noloophole")["strict_count"]) == (250, None)
