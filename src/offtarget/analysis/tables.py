"""Reading a study's main result table, whoever last saved it."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import pandas as pd

from offtarget.errors import OfftargetError
from offtarget.records import inputs
from offtarget.records.files import Row

_INTERVAL = ("strict_low", "strict_high")


def read_cells(
    path: Path,
    key: Sequence[str],
    outcome: str,
    optional: Sequence[str],
    needs_outcome: Callable[[Row], bool],
) -> pd.DataFrame:
    """One row for each value of `key`, with `answers`, the `outcome` and `optional` counts."""
    cells: dict[tuple[object, ...], Row] = {}
    counts = (outcome, *optional)
    for place, text in inputs.read_table(path, (*key, "answers", outcome)):
        row: Row = {name: text[name].lower() for name in key}
        numbers = ["seed", "step", "answers", *(n for n in counts if not _empty(text.get(n)))]
        row |= {name: _whole(place, name, text[name]) for name in numbers}
        row |= {n: pd.to_numeric(text[n], errors="coerce") for n in _INTERVAL if n in text}
        for name in (*key, outcome) if needs_outcome(row) else key:
            if row.get(name, "") == "":
                raise OfftargetError(f"{place}: {name} is empty")
        if row.get("removal", "off") not in ("off", "on"):
            raise OfftargetError(f"{place}: removal must be off or on, not {row['removal']!r}")
        if not row["answers"] or any(row.get(name, 0) > row["answers"] for name in counts):
            raise OfftargetError(f"{place}: answers must be at least 1, and at least each count")
        if cells.setdefault(tuple(row[name] for name in key), row) is not row:
            raise OfftargetError(f"{place}: an earlier line has the same {', '.join(key)}")
    if not cells:
        raise OfftargetError(f"{path} has a header but no rows")
    return pd.DataFrame(list(cells.values())).reindex(
        columns=[*key, "answers", *counts, *_INTERVAL]
    )


def last_step(table: pd.DataFrame) -> pd.DataFrame:
    """Each run's rows at its last evaluated step."""
    return table[table["step"] == table.groupby(["arm", "seed"])["step"].transform("max")]


def _empty(text: str | None) -> bool:
    return (text or "").lower() in ("", "-", "na", "n/a", "nan", "null", "none")


def _whole(place: str, name: str, text: str) -> int:
    # A spreadsheet may write 1190 as 1,190 or 1190.0. 1.000 could be either, and is refused.
    if not (match := re.fullmatch(r"(\d{1,18}|\d{1,3}(?:[,\s']\d{3}){1,5})(?:[.,]00?)?", text)):
        raise OfftargetError(f"{place}: {name} must be a whole number, not {text[:40]!r}")
    return int(re.sub(r"\D", "", match[1]))
