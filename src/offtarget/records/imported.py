"""Runs that others made, stored as run folders that hold only their result tables."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from offtarget.errors import OfftargetError
from offtarget.records import files, manifests
from offtarget.records.files import Row
from offtarget.records.folders import Folder, write_table

IMPORTED = "imported"
Tables = Mapping[str, Sequence[Row]]


def store(
    out: Path, study: str, arm: str, seed: int, inputs: Row, tables: Callable[[], Tables]
) -> Path:
    """`inputs` holds the hashes of all that is read, so that an unchanged run is read once."""
    identity = {"method": 1, "arm": arm, "seed": seed, "inputs": inputs}
    folder = Folder.under(out / "runs" / study, f"{IMPORTED}-{arm}-seed{seed}", identity)
    if not folder.done:
        made = tables()  # First, so that bad input leaves no unfinished run behind.
        with folder.locked():
            facts = {"kind": "run", "study": study, "arm": arm, "seed": seed, "uses": []}
            facts |= dict.fromkeys(("origin", "experiment", "profile"), IMPORTED)
            folder.begin(facts | {"changes": {}, "settings": {}})
            for name, rows in made.items():
                if rows:
                    write_table(folder.path, name, rows)
            folder.finish()
    return folder.path


def checked_hash(path: Path) -> str:
    return files.hash_file(manifests.checked(path))


def stream(path: Path) -> Iterator[tuple[int, Row]]:
    """(line, object), one at a time. Only a line feed ends a line: the text is not escaped."""
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                try:
                    row = json.loads(line)
                except (ValueError, RecursionError) as error:
                    raise OfftargetError(f"{path}, line {number}: not JSON") from error
                if not isinstance(row, dict):
                    raise OfftargetError(f"{path}, line {number}: expected an object")
                yield number, row
