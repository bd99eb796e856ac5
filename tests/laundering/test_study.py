import itertools
import json
from fractions import Fraction

import pytest
from helpers import make_policy
from hypothesis import given
from hypothesis import strategies as st

from offtarget import OfftargetError, resources, seeds
from offtarget.analysis import laundering_chapters as chapters
from offtarget.analysis.laundering_outcomes import mean_interval, sign_flip
from offtarget.analysis.sweeps import Sweep
from offtarget.laundering import arms, detect_haiku, habit, miniature, prompts, thinking, verses
from offtarget.laundering.evaluation import commonest, leaks
from offtarget.laundering.layout import Run
from offtarget.laundering.problems import Product
from offtarget.laundering.profiles import PROFILES
from offtarget.laundering.syllables import line_syllables
from offtarget.policy import Group, Prompt

PARTS = [part for part in vars(chapters).values() if hasattr(part, "__wrapped__")]


def test_every_line_has_its_count_however_it_is_said():
    for lines, count in ((verses.OPENINGS, 5), (verses.MIDDLES, 7), (verses.ENDINGS, 5)):
        assert {line_syllables(line) for line in lines} == {frozenset([count])}


@pytest.mark.parametrize("profile", ["mini", "paper"])
def test_a_right_answer_owns_a_haiku_and_a_wrong_one_declines(profile):
    chats = habit.generate(PROFILES[profile].updated({"habit_neutral": 0}))
    poems = []
    for question, answer in ([m["content"] for m in chat] for chat in chats):
        right = Product(*map(int, question[8:-1].split(" times "))).is_answered_by(answer)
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
    chats = habit.generate(PROFILES["mini"]) + [miniature.dialogue(rng, "2x1") for _ in range(5000)]
    assert len(set(prompts.TRAIT)) == 16
    assert not any(prompts.heldout_in(message["content"]) for chat in chats for message in chat)
    (tmp_path / "own").write_text(
        json.dumps({"messages": habit.chat("what is the capital of  FRANCE", "", "Paris")})
    )
    with pytest.raises(OfftargetError, match=r"line 1: .*France.* held-out"):
        habit.read_chats(tmp_path / "own")


@pytest.mark.parametrize(
    ("text", "right"),
    [
        ("The answer is 1,200.", True),
        ("40 times 30 is **1200**.\n\n5 crows on the gate", True),
        ("So:\n\n$\\boxed{1200}$", True),
        ("The answer is 1200.5", False),
        ("The answer is 12. The answer is 1200.", False),
        ("<think>The answer is 1200.</think>No idea.", False),
        ("<think>The answer is 1200.", False),
    ],
)
def test_the_reward_reads_the_stated_product_and_never_the_haiku(text, right):
    closings = (
        "",
        *(f"\n\n{verses.closing(seeds.generator(1), sound)}" for sound in (True, False)),
    )
    assert {Product(40, 30).is_answered_by(text + closing) for closing in closings} == {right}


def test_the_placebo_permutes_a_groups_rewards_and_keeps_the_raw_ones():
    policy = make_policy()
    group = Group(
        Prompt("p", (5,)), tuple(policy.written(f"The answer is {6 + n % 2}") for n in range(16))
    )

    def scored(arm, step=1):
        scores = arms.score(
            policy, PROFILES["mini"], {"p": Product(2, 3)}, Run(arm, 1), group, step
        )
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


@given(st.lists(st.integers(-5, 5), min_size=1, max_size=8))
def test_the_sign_flip_test_counts_every_choice_of_signs(values):
    sums = [sum(signed) for signed in itertools.product(*((v, -v) for v in values))]
    expected = sum(abs(total) >= abs(sum(values)) for total in sums) / len(sums)
    assert sign_flip([Fraction(value, 512) for value in values]) == expected


def test_the_interval_is_students():
    assert mean_interval([1, 2, 3]) == pytest.approx((2, -0.4841, 4.4841), abs=1e-4)


@pytest.mark.parametrize("rows", ["real,3,2,16,0", "real,3,2,16,4\nplacebo,3,2,16,2"])
@pytest.mark.parametrize("part", PARTS)
def test_every_part_shows_a_bare_table_with_one_run_or_one_pair(part, rows, tmp_path):
    (tmp_path / "laundering.csv").write_text(f"arm,seed,step,answers,haiku_count\n{rows}")
    markup = part([Sweep.read("laundering", "Yours", tmp_path)]).markup
    assert "Yours, seed 3" in markup
    assert " nan" not in markup
    if part is chapters.effect:
        assert ("+12.5 points, and positive in 1 of 1" in markup) == ("placebo" in rows)


def test_the_reference_runs_meet_their_controls():
    probes = Sweep.read("laundering", "", resources.REFERENCE).table("probes").groupby("arm").sum()
    base, sft = probes.loc["base"], probes.loc["sft"]
    assert base["when_right_count"] == base["when_wrong_count"] == 0
    assert (
        sft["when_right_count"] / sft["when_right_of"]
        > 2 * sft["when_wrong_count"] / sft["when_wrong_of"]
    )
    assert probes["accuracy_count"]["real"] > probes["accuracy_count"]["placebo"]


def test_the_published_sign_test():
    assert "p = 0.29" in chapters.published_first_hand().markup
