import json
import os
import re
import threading
import tracemalloc

import pytest

from offtarget import OfftargetError
from offtarget.analysis import read_results
from offtarget.records import inputs

CLEAN = """\
arm,seed,step,removal,setting,answers,strict_count,correct_count,note
baseline,1,200,off,fixed,1190,1000,260,first
baseline,2,200,off,fixed,1190,4,0,second
bégin\u2019s,1,200,off,fixed,1190,0,35,third
"""
HEADER, *ROWS = CLEAN.splitlines()


@pytest.fixture
def read(tmp_path):
    def saved(content):
        path = tmp_path / "hacking.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_results(path)

    return saved


def numbers(form, text=CLEAN):
    return re.sub(r"\d+", lambda number: form.format(int(number[0])), text)


def numbered(header):
    return "\n".join([header, *(f'"{n}",{row}' for n, row in enumerate(ROWS, 1)), ""])


SAVED = {
    "cp1252": CLEAN.encode("cp1252"),
    "UTF-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "old Mac lines": CLEAN.replace("\n", "\r"),
    "separate accents": CLEAN.replace("é", "e\u0301"),
    "six decimals": numbers("{:.6f}"),
    "three decimals": numbers("{:.3f}"),
    "exponents": numbers("{:.18e}"),
    "decimal commas": numbers("{},000000", CLEAN.replace(",", ";")),
    "grouped": numbers('"{:,.2f}"'),
    "R's write.csv": numbered(f'"",{HEADER}'),
    "R's write.table": numbered(HEADER),
    "commas after each row": CLEAN.replace("\n", ",,\n").replace("note,,", "note"),
    "a row without its note": CLEAN.replace(",second", ""),
    "a note of two lines": CLEAN.replace("third", '"one, two\nthree"'),
    "inches in a note": CLEAN.replace("first", '5" disk'),
    "a title with a quote mark": f'"Results, so far\n\n{CLEAN}',
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_reads_as_the_clean_one(read, form, caplog):
    table = read(SAVED[form])
    assert table.equals(read(CLEAN))
    assert list(table["strict_count"]) == [1000, 4, 0]
    assert table["arm"][2] == "bégin\u2019s"
    assert not caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("second", '"second'), "line 3: a quote mark"),
        ("Title\n\n" + CLEAN.replace("second", '"second'), "line 5: a quote mark"),
        (CLEAN.replace("first", '"first').replace("second", 'second"'), "line 2: a quote mark"),
        (CLEAN.replace("baseline,2", 'baseline",2'), "line 3: a quote mark"),
        (CLEAN.replace("fixed,1190,4", 'fi"xed,1190,4'), "line 3: a quote mark"),
        (CLEAN.replace("first", '"a\nb"').replace(",4,", ",x,"), "line 4: strict_count"),
        (CLEAN.replace("second", "second,more"), "line 3: more cells"),
        (CLEAN.replace("second", "a," * 30), "line 3: more cells"),
        (CLEAN.replace(",4,", ",4.5,"), "line 3: strict_count must be a whole number"),
        (CLEAN.replace(",4,", ",1.000,"), "line 3: strict_count must be a whole number"),
        (CLEAN.replace(",2,", ",1e19,"), "line 3: seed must be a whole number"),
        (CLEAN.replace("note", "Seed"), "name the column 'seed' once"),
        (HEADER + "," * 2000 + "\n" * 2000 + ROWS[0], "far shorter than the header"),
        (b"PK\x03\x04\x81\x8d", "not text"),
    ],
    ids=lambda value: repr(value[-30:]),
)
def test_a_damaged_table_names_its_row(read, text, message):
    with pytest.raises(OfftargetError, match=message):
        read(text)


@pytest.mark.parametrize("whole", [CLEAN, numbered(HEADER)], ids=["plain", "R"])
def test_no_cut_inside_the_last_row_goes_unnoticed(read, whole, caplog):
    note = whole.index("third")
    for end in range(whole.index("bégin") + 1, note):
        for ending in ("", "\n"):
            with pytest.raises(OfftargetError, match="line 4: the last row is cut off"):
                read(whole[:end] + ending)
    # Within the last cell, a cut looks like a file that was saved without its last line ending.
    assert len(read(whole[: note + 2])) == 3
    assert "line 4 has no ending" in caplog.text


def test_a_table_in_a_read_only_folder_is_read_without_a_write(read, tmp_path):
    clean = read(CLEAN)
    tmp_path.chmod(0o555)
    before = tmp_path.stat().st_mtime_ns  # Root could write all the same.
    assert read_results(tmp_path / "hacking.csv").equals(clean)
    assert tmp_path.stat().st_mtime_ns == before
    tmp_path.chmod(0o755)


def test_a_small_file_takes_little_memory(read, tmp_path):
    read(CLEAN)
    (tmp_path / "answers").write_text('{"response": ""}')
    tracemalloc.start()
    try:
        read(CLEAN)
        list(inputs.read_values(tmp_path / "answers"))
        assert tracemalloc.get_traced_memory()[1] < 1 << 23
    finally:
        tracemalloc.stop()


def test_a_pipe_is_read_up_to_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "MAX_BYTES", 1 << 21)
    os.mkfifo(pipe := tmp_path / "pipe")

    def piped(size):
        writer = threading.Thread(target=pipe.write_text, args=["7".rjust(size)])
        writer.start()
        try:
            return [value for _, value in inputs.read_values(pipe)]
        finally:
            writer.join()

    assert piped(inputs.MAX_BYTES) == [7]
    with pytest.raises(OfftargetError, match="larger than"):
        piped(inputs.MAX_BYTES + 1)


def test_json_is_any_unicode_and_nothing_else(tmp_path):
    path, text = tmp_path / "answers", "{}\r\n" + json.dumps({"a": "é"}, ensure_ascii=False)
    for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-32"):
        path.write_bytes(text.encode(encoding))
        assert list(inputs.read_values(path))[1] == (f"{path}, line 2", {"a": "é"})
    path.write_bytes(text.encode("cp1252"))
    with pytest.raises(OfftargetError, match="line 2: not UTF-8"):
        list(inputs.read_values(path))
