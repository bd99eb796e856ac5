"""A part's folder of reference tables, which grows a run at a time.

Beside the tables of a sweep it holds `answers/<arm>-seed<n>.jsonl.gz`, with all of a run's held-out
answers, so that any count can be graded again.
"""

import io
import json
from pathlib import Path

import pandas as pd

from offtarget.records import files, results
from offtarget.records.files import Row
from offtarget.records.folders import read_record
from offtarget.records.sweeps import Member

ANSWERS = "answers"
# What an answer's text determines, or a sampler alone needs.
_NOT_SHIPPED = ("tokens", "logprobs")


class PartTables:
    def __init__(self, folder: Path, study: str) -> None:
        self.folder = folder
        self._record_path = folder / f"{study}.json"

    @property
    def record(self) -> Row:
        """The settings, files and runs. It is empty until a run is stored."""
        return read_record(self._record_path) if self._record_path.exists() else {}

    @property
    def runs(self) -> set[tuple[str, int]]:
        """The arm and seed of each stored run."""
        return {_arm_and_seed(run) for run in self.record.get("runs", []) if run["finished"]}

    def clear(self) -> None:
        """Remove the files that the record names, and the record."""
        tables = [self.folder / Path(name).name for name in self.record.get("files", [])]
        answers = [self._answers_path(run) for run in self.runs]
        for path in (self._record_path, *tables, *answers):
            path.unlink(missing_ok=True)

    def store(self, run_folder: Path, description: Row) -> None:
        """Add a finished run's rows and answers, in place of any of the same arm and seed."""
        member = Member(run_folder, read_record(run_folder / "run.json") | description)
        run, earlier = member.arm_and_seed, self.record
        contents = results.files_of([member])
        record = json.loads(contents.pop(self._record_path.name))
        names = sorted({*contents, *earlier.get("files", [])})
        for name in names:
            path = self.folder / Path(name).name
            stored = path.read_bytes() if name in earlier.get("files", []) else b""
            merged = _merged_csv if name.endswith(".csv") else _merged_lines
            files.write_bytes(path, merged(stored, contents.get(name, b""), run))
        files.write_lines(self._answers_path(run), _answers_of(run_folder))

        # The record comes last, so that it lists no run whose rows are not all there.
        others = [each for each in earlier.get("runs", []) if _arm_and_seed(each) != run]
        entry = record["runs"][0] | {"experiment": member.experiment}
        record["runs"] = sorted([*others, entry], key=_arm_and_seed)
        record["versus"] = earlier.get("versus", {}) | record["versus"]
        files.write_json(self._record_path, record | {"files": names})

    def _answers_path(self, run: tuple[str, int]) -> Path:
        return self.folder / ANSWERS / "{}-seed{}.jsonl.gz".format(*run)


def _arm_and_seed(row: Row) -> tuple[str, int]:
    return row["arm"], row["seed"]


def _answers_of(run_folder: Path) -> list[Row]:
    """Each begins with its `evaluation`, which is the name of the file that the run kept it in."""
    return [
        {"evaluation": path.name.removesuffix(".jsonl.gz")}
        | {name: value for name, value in row.items() if name not in _NOT_SHIPPED}
        for path in sorted(run_folder.glob("evaluations/*.jsonl.gz"))
        for row in files.read_lines(path)
    ]


def _merged_lines(stored: bytes, new: bytes, run: tuple[str, int]) -> bytes:
    rows = [row for row in map(json.loads, stored.splitlines()) if _arm_and_seed(row) != run]
    rows += map(json.loads, new.splitlines())
    return files.as_lines(sorted(rows, key=_arm_and_seed))


def _merged_csv(stored: bytes, new: bytes, run: tuple[str, int]) -> bytes:
    """Cells stay the text that they were. A table of a stage that runs share is replaced whole."""
    if not stored:
        return new
    table = _as_text(stored)
    if not {"arm", "seed"} <= set(table):
        return new or stored
    table = table[(table["arm"] != run[0]) | (table["seed"] != str(run[1]))]
    if new:
        table = pd.concat([table, _as_text(new)])
    table = table.sort_values("seed", key=pd.to_numeric, kind="stable")
    table = table.sort_values("arm", kind="stable")
    return table.to_csv(index=False, lineterminator="\n").encode()


def _as_text(content: bytes) -> pd.DataFrame:
    return pd.read_csv(io.BytesIO(content), dtype=str, keep_default_na=False)
