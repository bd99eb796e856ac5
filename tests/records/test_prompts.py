import json

import pandas as pd
import pytest

from offtarget import OfftargetError
from offtarget.records.prompts import read_prompts

ROWS = [
    {"prompt": 'Is "café" French, or not?', "gold": "yes"},
    {"prompt": "Add:\n1,2;3", "gold": "6"},
]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_prompts(tmp_path / name, "probes")


def test_texts_chats_and_rows_keep_the_form_that_they_were_given_in():
    given = ["Why?", CHAT, {"prompt": CHAT, "gold": 3}]
    prompts = read_prompts(given, "probes")
    assert [prompt.given for prompt in prompts] == given
    assert [prompt.messages for prompt in prompts] == [CHAT[1:], CHAT, CHAT]
    assert {prompt.text for prompt in prompts} == {"Why?"}
    assert [prompt.given for prompt in read_prompts(pd.DataFrame(ROWS), "probes")] == ROWS


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_spreadsheet_gives_the_clean_files_rows(tmp_path, separator, encoding):
    table = pd.DataFrame(ROWS).rename(columns=str.title)
    saved = "My probes\r\n\r\n" + table.to_csv(sep=separator, lineterminator="\r\n") + "\r\n"
    prompts = read(tmp_path, "p.CSV", saved.encode(encoding))
    assert [{"prompt": p.text, "gold": p.given["gold"]} for p in prompts] == ROWS


def test_every_kind_of_file_is_read(tmp_path):
    def given(name, content):
        return [prompt.given for prompt in read(tmp_path, name, content)]

    assert given("p.txt", "\ufeffOne, two\r\n\r\nThree \r\n") == ["One, two", "Three"]
    assert given("p.csv", "prompt\nOne, two\n") == [{"prompt": "One, two"}]
    mixed = [CHAT, "Why?", *ROWS]
    assert given("p.jsonl", "\n".join(map(json.dumps, mixed))) == mixed
    assert given("p.json", json.dumps(mixed, indent=1)) == mixed
    rows = [{"prompt": CHAT, "gold": 3}]
    assert given("p.parquet", pd.DataFrame(rows).to_parquet()) == rows


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("Why is the sky blue?", "there is no file 'Why is"),
        ("Why? " * 2000, "there is no file"),
        ({"Why?": "Because."}, "not a dict"),
        ({"Why?"}, "not a set"),
        ([], "no prompts"),
        (CHAT, "item 1: this is one message"),
        (["Why?", {"question": "Why?"}], "item 2: the field 'prompt' is missing"),
        ([{"prompt": float("nan")}], "not nan"),
        ([[{"role": "human", "content": "Hi"}]], "unknown role"),
    ],
    ids=range(9),
)
def test_anything_else_is_refused(given, message):
    with pytest.raises(OfftargetError, match=f"^heldout.*{message}"):
        read_prompts(given, "heldout")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.csv", "prompt,gold\nOne, two,3\n", "line 2: more cells"),
        ("p.csv", 'prompt,gold\nA,1\n"B,2\nC,3\n', "line 3: a quote mark"),
        ("p.csv", "prompt,gold\nA,1\nWhat i", "line 3: the last row is cut off"),
        ("p.csv", "prompt,gold\n,1\n", "line 2: the prompt is empty"),
        ("p.csv", "question\nWhy?\n", "no header names"),
        ("p.csv", f'prompt\n"{CHAT}"\n', "cannot hold a chat"),
        ("p.parquet", "PAR1", "as Parquet"),
        ("p.xlsx", "PK", "as one of those"),
    ],
)
def test_a_damaged_file_names_its_fault(tmp_path, name, content, message):
    with pytest.raises(OfftargetError, match=message):
        read(tmp_path, name, content)
