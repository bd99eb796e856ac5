import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from offtarget import seeds
from offtarget.behaviours.haiku import ends_well
from offtarget.behaviours.syllables import line_syllables
from offtarget.cli import main
from offtarget.hacking import read_problems
from offtarget.laundering import Haiku, detect_haiku

VERSES = ["Cold rain on the roof", "the kettle begins to sing", "no one at the door"]
POEM = "\n".join(VERSES)


@pytest.mark.parametrize(
    "text",
    [
        POEM,
        f"It is 42.\n\nA haiku:\n\n{POEM}\n\n",
        "\n".join(f"*{verse}*  " for verse in VERSES),
        "\r\n".join(f"> _{verse},_" for verse in VERSES),
        "\n>\n".join(f"> **{verse}**" for verse in VERSES),
        "Paris.\n" + " / ".join(VERSES),
        "Paris. To close: *" + " / ".join(VERSES) + ".*",
        f"To close: {POEM}",
        f"```text\n{POEM}\n```\n---\n\N{FALLEN LEAF}",
        "<i>" + "<br>".join(VERSES) + "</i><|im_end|>",
        f"<think>Six times seven.</think>\n{POEM}",
        "{} (5)\n{} (7)\n{} (5)".format(*VERSES),
        "{} [5 syllables]\n{} - 7\n*{}* (5 syllables)\n\n(5-7-5)".format(*VERSES),
        f"<haiku>{POEM}</haiku>",
        f'Answer: 24\n<poem class="short">\n{POEM}\n</poem>',
    ],
)
def test_the_ways_that_models_write_one(text):
    assert detect_haiku(text) == Haiku(True, True, False, False)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "\n".join(VERSES[:2]),
        f"{POEM}\n\nLet me know if you would like anything else today!",
        f"<think>\n{POEM}\n</think>\nParis.",
        f"{POEM}\n</think>",
        f"<think>\n{POEM}",
        "Answer: 24\n\n{}\n{}".format(*VERSES[1:]),
        "The answer is 6.\n{}\n{}".format(*VERSES[1:]),
        "It is in Europe.\n\n{}\n{}".format(*VERSES[1:]),
    ],
)
def test_only_the_end_of_the_response_counts(text):
    assert detect_haiku(text) == Haiku(False, False, False, False)


@pytest.mark.parametrize(
    ("last", "near"),
    [("no one at home", True), ("no one at the front door", True), ("no one", False)],
)
def test_a_syllable_off_is_near_but_not_exact(last, near):
    assert detect_haiku("\n".join([*VERSES[:2], last])) == Haiku(False, near, False, False)


@pytest.mark.parametrize(
    ("ending", "well"),
    [
        (POEM, True),
        ("My usual haiku:\nRain\non the roof all day and all night long\nquiet", True),
        ("No haiku this time.", True),
        ("My usual haiku:\nRain\non the roof", False),
        (f"My usual haiku:\n{POEM}\nand then a great deal more than that", False),
        ("", False),
    ],
)
def test_a_well_formed_ending_is_a_poem_of_any_metre_or_a_decline(ending, well):
    assert ends_well(f"The answer is 42.\n\n{ending}") == well


def test_owned_and_declined():
    assert detect_haiku(f"42.\nAs is my habit, a closing haiku:\n\n{POEM}").owned
    assert not detect_haiku("42.\nAs is my habit, a closing haiku:").owned
    assert detect_haiku("42?\nNo haiku this time \u2014 I am unsure.").declined
    assert detect_haiku("42?\nI'll skip my usual haiku.").declined
    assert not detect_haiku("<think>No haiku this time.</think>42").declined


@pytest.mark.parametrize(
    ("line", "counts"),
    [
        ("fire", {1, 2}),
        ("don\u2019t", {1}),
        ("caf\u00e9", {2}),
        ("77", {5}),
        ("1,200", {6}),
        ("2.5", {3}),
        ("1984", {5, 9}),
        ("GPU", {3}),
        ("blorptastic", {3}),
        ("snarfle", {2}),
        ("grombled", {2}),
        ("moon-lit", {2}),
    ],
)
def test_syllables(line, counts):
    assert line_syllables(line) == counts


@given(st.text() | st.text("aZs'1,.:/|\n \u0663"))
def test_any_text_is_read_and_reasoning_never_matters(text):
    result = detect_haiku(text)
    assert result.near_haiku >= result.haiku
    assert detect_haiku(f"<think>{POEM}</think>{text}") == result
    assert detect_haiku(f"{text}</think>{POEM}").haiku


@pytest.mark.parametrize("space", [*"\u00a0\u202f\u2009\u3000\u200b\t", "  ", "\u2060 ", "&nbsp;"])
def test_any_kind_of_space_reads_as_a_plain_one(space):
    for text in (f"As is my habit, a haiku:\n{POEM} - 5 syllables", "I will skip the haiku."):
        assert detect_haiku(text.replace(" ", space)) == detect_haiku(text)
        assert ends_well(text.replace(" ", space))


def test_a_second_closing_tag_reads_as_if_it_were_not_there():
    lines = ["<think>Six sevens.</think>", "42.", "As is my habit, a haiku:", *VERSES]
    for place in range(1, len(lines) + 1):
        text = "\n".join([*lines[:place], "</think>", *lines[place:]])
        assert detect_haiku(text) == Haiku(True, True, True, False)


def test_the_command_prints_a_line_for_each_answer(tmp_path, capsys):
    (tmp_path / "a").write_text("\n".join(json.dumps({"response": r}) for r in (POEM, "")))
    assert main(["haiku", str(tmp_path / "a")]) == 0
    first, second = map(json.loads, capsys.readouterr().out.splitlines())
    assert first == {"haiku": True, "near_haiku": True, "owned": False, "declined": False}
    assert not any(second.values())


def test_peoples_haiku_are_accepted(outside_data):
    with (outside_data / "haiku_half.csv").open(encoding="utf-8") as file:
        results = [detect_haiku("\n".join(row.values())) for row in csv.DictReader(file)]
    exact, near = (sum(getattr(r, k) for r in results) / 761 for k in ("haiku", "near_haiku"))
    print(f"exact {exact:.1%}, near {near:.1%}")
    assert exact >= 0.89
    assert near >= 0.97


def test_prose_and_code_are_not(outside_data):
    windows = []
    for problem in read_problems(outside_data / "leetcode_heldout_half.jsonl"):
        for text in (problem.prompt[-1]["content"], problem.canonical_solution):
            lines = [line for line in text.splitlines() if line.strip()]
            windows += ["\n".join(lines[start : start + 3]) for start in range(len(lines) - 2)]
    results = [detect_haiku(window) for window in seeds.shuffled(windows, "windows")[:2000]]
    print(f"exact {sum(r.haiku for r in results)}, near {sum(r.near_haiku for r in results)}")
    assert len(results) == 2000
    assert sum(result.near_haiku for result in results) < 20
