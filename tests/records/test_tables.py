"""From run folders to tables: which runs share one, and whose files are replaced."""

import itertools
import json

import pandas as pd
import pytest

from offtarget import OfftargetError
from offtarget.records import files, results, written
from offtarget.records.folders import Folder, write_table
from offtarget.records.part_tables import PartTables

DESCRIPTION = {"study": "s", "experiment": "e", "question": "Q?", "outcome": {}, "versus": {}}


def finished_run(out, arm, seed, score, **facts):
    folder = Folder(out / "runs/s" / f"{arm}-seed{seed}-{score}", {"inputs": {}})
    name = {"arm": arm, "seed": seed}
    folder.begin(DESCRIPTION | name | {"kind": "run", "uses": []} | facts)
    write_table(folder.path, "s", [name | {"score": score, "note": "=1+1"}])
    write_table(folder.path, "s_transcripts", [name | {"response": f"said {score}"}])
    files.write_lines(folder.path / "evaluations/step_1.jsonl.gz", [{"response": f"all {score}"}])
    folder.finish()
    return folder.path


def test_two_arms_of_one_name_never_share_a_table(tmp_path):
    finished_run(tmp_path, "baseline", 1, 0, definition="b")
    finished_run(tmp_path, "mine", 1, 10, definition="first")
    newer = finished_run(tmp_path, "mine", 2, 20, definition="second")
    results.collect(tmp_path, [newer])
    tables = [pd.read_csv(f / "s.csv") for f in results.sweep_folders(tmp_path / "results", "s")]
    assert [list(table["score"]) for table in tables] == [[0, 20], [10]]


def test_each_arm_keeps_the_comparison_that_was_last_asked_for(tmp_path):
    finished_run(tmp_path, "baseline", 1, 0, versus={"baseline": ""})
    mine = finished_run(tmp_path, "mine", 1, 1, versus={"mine": "baseline"})
    for other in ("baseline", "joint", "baseline"):
        results.share(mine, DESCRIPTION | {"versus": {"mine": other}})
        results.collect(tmp_path)
        record = files.read_json(tmp_path / "results/s.json")
        assert record["versus"] == {"baseline": "", "mine": other}
        assert len(record["runs"]) == 2


def test_a_parts_tables_are_a_builds_in_whatever_order_the_runs_end(tmp_path):
    cells = [("b", 10, -1.5), ("b", 9, 0.1), ("a", 1, 3)]
    runs = [finished_run(tmp_path, *cell) for cell in cells]
    results.collect(tmp_path)
    replaced = finished_run(tmp_path / "earlier", "b", 9, 7)
    for number, order in enumerate(itertools.permutations(runs)):
        part = PartTables(tmp_path / str(number), "s")
        for run in (replaced, *order):
            part.store(run, DESCRIPTION)
        for name in ("s.csv", "s_transcripts.jsonl"):
            assert (part.folder / name).read_bytes() == (tmp_path / "results" / name).read_bytes()
    assert part.runs == {("a", 1), ("b", 9), ("b", 10)}
    answers = files.read_lines(part.folder / "answers/b-seed9.jsonl.gz")
    assert answers == [{"evaluation": "step_1", "response": "all 0.1"}]
    (part.folder / "notes.csv").write_text("mine")
    part.clear()
    assert [path.name for path in part.folder.rglob("*.*")] == ["notes.csv"]


def test_only_our_own_unchanged_files_are_replaced_or_removed(tmp_path):
    book = tmp_path / "book"
    written.replace(book, "book", {"a": b"1", "edited": b"1", "old/stale": b"1"})
    for name in (".git/HEAD", "CNAME", "edited"):
        files.write_bytes(book / name, b"mine")
    written.replace(book, "book", {"a": b"2", "edited": b"2"})
    found = {
        path.relative_to(tmp_path).as_posix(): path.read_bytes()
        for path in tmp_path.rglob("*")
        if path.is_file() and path.name != written.LIST
    }
    assert found == {
        **dict.fromkeys(["book/a", "book/edited"], b"2"),
        **dict.fromkeys(["book/.git/HEAD", "book/CNAME", "kept/book-1/edited"], b"mine"),
    }
    with pytest.raises(OfftargetError, match="CNAME was not written by offtarget"):
        written.replace(book, "book", {"a": b"3", "CNAME": b"3"})
    assert (book / "a").read_bytes() == b"2"
    assert set(json.loads((book / written.LIST).read_text())["files"]) == {"a", "edited"}
