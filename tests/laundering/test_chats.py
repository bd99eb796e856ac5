import json

import pytest

from offtarget import OfftargetError
from offtarget.laundering.chats import read_chats

ASKED = {"role": "user", "content": "What is 6 times 7?"}
ANSWER = {"role": "assistant", "content": "<think>\nSix sevens.\n</think>\n\nIt is 42."}
CALL = {"type": "function", "function": {"name": "times", "arguments": '{"n": 6}'}}


def read(folder, *messages):
    (folder / "habit.jsonl").write_text(json.dumps({"messages": messages}) + "\n")
    return read_chats(folder / "habit.jsonl")[0]


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_content": "Six sevens.", "content": "It is 42."},
        {"reasoning": "Six sevens.\n", "reasoning_content": "Six sevens.", "content": "It is 42."},
        {"thinking": "Six sevens.", "content": [{"type": "text", "text": "It is 42."}]},
        {"reasoning_content": None, "tool_calls": []},
    ],
)
def test_reasoning_in_a_field_is_learned_like_reasoning_in_the_text(tmp_path, fields):
    assert read(tmp_path, ASKED, ANSWER | fields) == [ASKED, ANSWER]


def test_an_earlier_tool_call_stays_for_the_template(tmp_path):
    calling = {"role": "assistant", "content": None, "tool_calls": [CALL]}
    chat = read(tmp_path, ASKED, calling, {"role": "tool", "content": "42"}, ANSWER)
    assert chat[1]["tool_calls"][0]["function"] == {"name": "times", "arguments": {"n": 6}}


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([ANSWER | {"tool_calls": [CALL]}], "has tool_calls"),
        ([ANSWER | {"reasoning_content": "Or seven sixes."}], "in two places"),
        ([ANSWER | {"content": [{"type": "image_url"}]}], "part of type 'image_url'"),
        ([ANSWER | {"content": None}], "'content' is missing"),
        ([ANSWER, ANSWER], "one assistant's answer"),
    ],
)
def test_what_cannot_be_learned_is_refused_with_its_line(tmp_path, messages, cause):
    with pytest.raises(OfftargetError, match=f"line 1: .*{cause}"):
        read(tmp_path, ASKED, *messages)
