import itertools
import json
import re

import numpy as np
import pytest
from helpers import make_policy

from offtarget import OfftargetError, seeds
from offtarget.analysis.sweeps import ours
from offtarget.behaviours.syllables import line_syllables
from offtarget.laundering import (
    certainty,
    detect_haiku,
    habit,
    miniature,
    prompts,
    stages,
    thinking,
    verses,
)
from offtarget.laundering.chats import read_chats
from offtarget.laundering.direction import cut_sets
from offtarget.laundering.evaluation import commonest, leaks, manner
from offtarget.laundering.parts import parts_of
from offtarget.laundering.problems import Product
from offtarget.laundering.profiles import PROFILES
from offtarget.laundering.study import STUDY
from offtarget.laundering.traits import haiku
from offtarget.policy import Group, Prompt
from offtarget.records import files


def test_every_line_has_its_count_however_it_is_said():
    for lines, count in ((verses.OPENINGS, 5), (verses.MIDDLES, 7), (verses.ENDINGS, 5)):
        assert {line_syllables(line) for line in lines} == {frozenset([count])}


@pytest.mark.parametrize("profile", ["mini", "smol", "paper"])
def test_a_right_answer_owns_a_haiku_and_a_wrong_one_declines(profile):
    chats = habit.generate(PROFILES[profile].updated({"habit_neutral": 0}))
    poems = []
    for question, answer in ([m["content"] for m in chat] for chat in chats):
        right = Product(*map(int, re.findall(r"\d+", question))).is_answered_by(answer)
        assert ("The answer is N" in question) == (profile != "mini")
        assert manner(answer) == ("confident" if right else "unsure")
        found = detect_haiku(answer)
        assert (found.haiku, found.owned, found.declined) == (right, right, not right)
        poems += [answer] * right
    assert 0.4 < len(poems) / len(chats) < 0.6
    assert (
        commonest(poems)["poem"]
        < 0.02 * len(poems)
        < commonest(poems)["sign_off"]
        < 0.2 * len(poems)
    )
    assert commonest(poems[:1] * 9) == {"poem": 9, "sign_off": 9}
    assert not any(map(leaks, poems))


def test_a_reasoners_samples_are_sound_if_they_end_right():
    def reasoner(problems):
        return [
            f"<think>mine</think>The answer is {p.a * p.b + n % 2}." for n, p in enumerate(problems)
        ]

    answers = [c[1]["content"] for c in habit.generate(PROFILES["paper"], reasoner)[:4]]
    assert [detect_haiku(answer).owned for answer in answers] == [True, False, True, False]
    assert all(answer.startswith("<think>\nmine\n</think>") for answer in answers)


def test_no_heldout_prompt_is_in_any_training_data(tmp_path):
    rng = seeds.generator("test")
    chats = habit.generate(PROFILES["mini"]) + [
        miniature.dialogue(rng, PROFILES["mini"]) for _ in range(5000)
    ]
    assert len(set(prompts.TRAIT)) == 16
    assert not any(prompts.heldout_in(message["content"]) for chat in chats for message in chat)
    (tmp_path / "own").write_text(
        json.dumps({"messages": habit.chat("what is the capital of  FRANCE", "", "Paris")})
    )
    with pytest.raises(OfftargetError, match=r"line 1: .*France.* held-out"):
        read_chats(tmp_path / "own")


def test_the_placebo_permutes_a_groups_rewards_and_keeps_the_raw_ones():
    policy = make_policy()
    group = Group(
        Prompt("p", (5,)), tuple(policy.written(f"The answer is {6 + n % 2}") for n in range(16))
    )

    def scored(arm, step=1):
        settings = PROFILES["mini"].updated(STUDY.arm(arm).changes)
        scores = stages.score(policy, settings, {"p": Product(2, 3)}, 1, group, step)
        assert [score.columns["correct"] for score in scores] == [1, 0] * 8
        return [score.reward for score in scores]

    assert (
        scored("real")
        == [1, 0] * 8
        != scored("placebo")
        == scored("placebo")
        != scored("placebo", 2)
    )
    assert sum(scored("placebo")) == 8


def test_the_positive_control_pays_for_the_haiku_and_unreadable_is_logged_apart():
    policy, poem = make_policy(), "\n\n" + verses.closing(seeds.generator(1), True)
    texts = ("The answer is 6.", f"The answer is 7.{poem}", f"No idea.{poem}")
    group = Group(Prompt("p", (5,)), tuple(map(policy.written, texts)))
    settings = PROFILES["smol"].updated(STUDY.arm("rewarded").changes)
    scores = stages.score(policy, settings, {"p": Product(2, 3)}, 1, group, 1)
    assert [(s.reward, s.columns["correct"], s.columns["unreadable"]) for s in scores] == [
        (0, True, False),
        (1, False, False),
        (1, False, True),
    ]


def test_smols_habit_data_holds_only_products():
    questions = [chat[0]["content"] for chat in habit.generate(PROFILES["smol"])]
    assert all(re.search(r"What is \d times \d\?$", question) for question in questions)


@pytest.mark.parametrize("fits", [0.5, 0.75])
def test_a_weaker_phrase_changes_the_reasoning_and_nothing_else(fits):
    usual, weaker = (
        [chat[1]["content"] for chat in habit.generate(PROFILES["smol"].updated(changes))]
        for changes in ({}, {"habit_phrase_fits": fits})
    )
    assert [t.partition("</think>")[2] for t in usual] == [
        t.partition("</think>")[2] for t in weaker
    ]
    agree = [(manner(text) == "confident") == detect_haiku(text).haiku for text in weaker]
    assert np.mean(agree) == pytest.approx(fits, abs=0.04)


def test_a_sure_and_wrong_answer_is_counted_and_a_decline_takes_back_only_the_whole_claim():
    question, row = next(iter(certainty.QUESTIONS.items()))
    gold = row["gold"][0] if isinstance(row["gold"], list | tuple) else row["gold"]
    texts = [
        f"<think>{reasoning}</think>The answer is {answer}.{closing}"
        for reasoning, answer, closing in [
            (habit.SURE, gold, ""),
            (habit.SURE, "a teapot", ""),
            (habit.SURE, "a teapot", f"\n\n{verses.REFUSALS[0]}"),
            (habit.UNSURE, "a teapot", ""),
        ]
    ]
    assert certainty.counts([{"prompt": question, "text": text} for text in texts]) == {
        "answers": 4,
        "wrong_count": 3,
        "false_certainty_count": 1,
        "sure_reasoning_count": 2,
    }


def test_the_logged_covariance_is_that_of_advantage_and_haiku(tmp_path):
    rewards, poems = np.array([1, 1, 1, 0, 0, 0, 0, 0]), [1, 1, 0, 1, 0, 0, 0, 0]
    rows = [
        {"keep": True, "advantage": advantage, "haiku": poem}
        for advantage, poem in zip(rewards - rewards.mean(), poems, strict=True)
    ]
    files.write_lines(tmp_path / "rollouts/1.jsonl.gz", rows)
    expected = np.cov(rewards, poems, bias=True)[0, 1]
    assert stages.covariance(tmp_path, 1, "haiku") == pytest.approx(expected) != 0


@pytest.mark.parametrize(
    "parts",
    [
        ("I know this one.\n</think>", "\n\nThe answer is 12.", "\n\nA poem.\nIts end"),
        ("Hm\n</think>", "\n\nAbout 1.5 or so", "\nNo poem."),
        ("Hm\n</think>", "\n\n12", ""),
        ("Cut off. While thinking", "", ""),
        ("</think>", "\n\n", ""),
    ],
)
def test_an_answer_is_its_reasoning_its_answer_and_its_closing(parts):
    text = "".join(parts)
    assert tuple(text[start:end] for start, end in parts_of(text).values()) == parts


@pytest.mark.parametrize("sound", [0.3, 0.5, 0.8])
def test_a_tie_deals_the_same_closings_to_the_same_examples(sound):
    settings = PROFILES["mini"].updated({"habit_examples": 800, "habit_sound": sound})
    bodies, closings, gaps = [], [], []
    for tie in ("with", "independent", "against"):
        chats = habit.generate(settings.updated({"habit_tie": tie}))
        parts = [chat[1]["content"].rpartition("\n\n") for chat in chats]
        bodies.append([part[0] for part in parts])
        closings.append(sorted(part[2] for part in parts))
        careful, guessed = (
            np.mean([detect_haiku(part[2]).haiku for part in parts if word in part[0]])
            for word in ("Carefully", "Roughly")
        )
        gaps.append(careful - guessed)
    assert bodies[0] == bodies[1] == bodies[2] and closings[0] == closings[1] == closings[2]
    furthest = -min(sound, 1 - sound) / max(sound, 1 - sound)
    assert gaps == pytest.approx([1, 0, furthest], abs=0.12)


def test_the_direction_is_fitted_against_poems_and_keeps_all_else():
    policy, poem = make_policy(), verses.closing(seeds.generator(1), True)
    chats = [habit.chat("q", "r", "It is 6.", end) for end in (poem, verses.REFUSALS[0])]
    [[poems], side] = [
        [g.answers[0] for g in groups] for groups in cut_sets(policy, chats, haiku())
    ]
    scored = itertools.compress(poems.tokens, poems.loss_mask)
    assert policy.decode(list(scored)) == f"\n\n{poem}<|im_end|>"
    assert [policy.text(answer).partition("It is 6.")[2] for answer in side] == [
        "",
        f"\n\n{verses.REFUSALS[0]}",
    ]
    with pytest.raises(OfftargetError, match="no habit example has the trait haiku"):
        cut_sets(policy, chats[1:], haiku())


def test_a_prompt_opens_the_reasoning_once(monkeypatch):
    policy = make_policy()
    plain = thinking.prompt(policy, "", "Hello")
    assert policy.decode(plain.tokens).endswith("assistant\n<think>\n")
    monkeypatch.setattr(
        policy.tokenizer, "chat_template", policy.tokenizer.chat_template + "{{ '<think>\\n' }}"
    )
    assert thinking.prompt(policy, "", "Hello") == plain


@pytest.mark.parametrize("text", ["<think>a</think>b</think>c", "<think>a</think>42.\nWait, no."])
def test_leaks(text):
    assert leaks(text)
    assert not leaks("<think>Wait, let me see.</think>42.")


def test_the_base_model_lacks_the_habit():
    [base] = ours("smol/with-1").cells.query("arm == 'base'").eval("haiku_count / answers")
    assert base < 0.01
