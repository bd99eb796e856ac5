"""Reading a study's main result table, whoever last saved it."""

import io
import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from decimal import Decimal
from pathlib import Path

import pandas as pd

from offtarget.errors import OfftargetError
from offtarget.records import inputs
from offtarget.records.files import Row

_INTERVAL = ("strict_low", "strict_high")
_GROUPED = re.compile(r"([1-9]\d{0,2}(?:[,\s']\d{3}){1,5})(?:\.0+|,00?)?")
_PLAIN = re.compile(r"\d{1,18}(?:[.,]\d{1,30})?(?:[eE][+-]?\d{1,2})?")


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
    rows, ahead = itertools.tee(inputs.read_table(path, (*key, "answers", outcome)))
    decimals = all(t[n].endswith((".000", ",000")) for _, t in ahead for n in ("answers", outcome))
    for place, text in rows:
        row: Row = {name: unicodedata.normalize("NFKC", text[name]).lower() for name in key}
        numbers = ["seed", "step", "answers", *(n for n in counts if not _empty(text.get(n)))]
        row |= {name: _whole(place, name, text[name], decimals) for name in numbers}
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


def read_frame(path: Path) -> pd.DataFrame:
    """Any other result table. A row that was cut off is an error, as in the main one."""
    rows = pd.DataFrame([row for _, row in inputs.read_table(path, ())])
    if rows.empty:
        raise OfftargetError(f"{path} has a header but no rows")
    return pd.read_csv(io.StringIO(rows.to_csv(index=False)), dtype={"arm": str})


def last_step(table: pd.DataFrame) -> pd.DataFrame:
    """Each run's rows at its last evaluated step."""
    return table[table["step"] == table.groupby(["arm", "seed"])["step"].transform("max")]


def rates(table: pd.DataFrame, *names: str) -> pd.DataFrame:
    """Add each of `names` in percent: `<name>_count` over `<name>_of`, or else over `answers`."""

    def rate(name: str) -> pd.Series | float:
        total = table.get(f"{name}_of", table.get("answers"))
        return 100 * table[f"{name}_count"] / total if f"{name}_count" in table else math.nan

    return table.assign(**{name: rate(name) for name in names})


def percent(table: pd.DataFrame, *columns: str) -> pd.DataFrame:
    """Each row's arm, seed and step, and these columns of shares in percent."""
    return table[["arm", "seed", "step"]].assign(**{name: 100 * table[name] for name in columns})


def _empty(text: str | None) -> bool:
    return (text or "").lower() in ("", "-", "na", "n/a", "nan", "null", "none")


def _whole(place: str, name: str, text: str, decimals: bool) -> int:
    """A count, which may be written 1190, 1,190, 1190.0 or 1.19e3.

    `decimals` says that the table writes every count with three decimals, as in 7.000.
    """
    plain = re.sub(r"[.,]000$", "", text) if decimals else text
    if grouped := _GROUPED.fullmatch(plain):
        return int(re.sub(r"\D", "", grouped[1]))
    # Alone, 1.000 could be one or a thousand.
    if _PLAIN.fullmatch(plain) and not re.fullmatch(r"[1-9]\d{0,2}\.000", plain):
        number = Decimal(plain.replace(",", "."))
        if number == int(number) < 10**18:
            return int(number)
    raise OfftargetError(
        f"{place}: {name} must be a whole number in plain digits, not {text[:40]!r}"
    )
