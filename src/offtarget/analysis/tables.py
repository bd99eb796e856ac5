"""Reading result tables, whoever last saved them."""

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
# Columns that hold names, where "null" or "1" is a name like any other.
_NAMES = ("arm", "versus", "measure", "behaviour", "direction", "description", "check")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+(?:[eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?")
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


def read_frame(
    path: Path,
    key: Sequence[str] = (),
    numbers: Sequence[str] = (),
    texts: Sequence[str] = (),
    columns: Sequence[str] = (),
) -> pd.DataFrame:
    """Any result table but one of counts. A row that was cut off is an error, as it is there.

    No two rows may have the same `key`, and each needs a finite value of all the `numbers`.
    The cells of `texts` stay text. These, and any other `columns` that a user has named, keep
    their names as they are given here.
    """
    found = list(inputs.read_table(path, key, exact=[*numbers, *texts, *columns]))
    if not found:
        raise OfftargetError(f"{path} has a header but no rows")
    places, cells = zip(*found, strict=True)
    written = pd.DataFrame(cells).drop(columns="", errors="ignore")
    as_text = {*_NAMES, *texts} - {*numbers, *columns}
    names = [name for name in written if name in as_text]
    others = written.columns.difference(names, sort=False)
    decimal_comma = _has_decimal_commas(path, written[others])
    table = written[names].map(inputs.unguarded).replace("", None)
    for name in others:
        table[name] = _typed(written[name], decimal_comma)

    for name in numbers:
        if name not in table:
            raise OfftargetError(f"{path}: no header names the column {name}")
        plain = written[name].map(lambda cell: _plain_number(cell, decimal_comma))
        table[name] = pd.to_numeric(plain, errors="coerce")
        _refuse_first(places, ~(table[name].abs() < math.inf), f"{name} must be a finite number")
    for name in key:
        _refuse_first(places, table[name].isna(), f"{name} is empty")
    if "removal" in key:
        table["removal"] = table["removal"].str.lower()
        _refuse_first(places, ~table["removal"].isin(["off", "on"]), "removal must be off or on")
    if key:
        repeated = table.duplicated(list(key))
        _refuse_first(places, repeated, f"an earlier line has the same {', '.join(key)}")
    return table[written.columns]


def _has_decimal_commas(path: Path, cells: pd.DataFrame) -> bool:
    """Whether 1,125 is a little over one. It is if another number can be read in no other way, or
    if the cells are parted by semicolons and no number has a point."""
    distinct = set(cells.to_numpy().ravel())
    with_comma = [cell for cell in distinct if _DECIMAL_COMMA.fullmatch(cell)]
    if not all(map(_THOUSANDS.fullmatch, with_comma)):
        return True
    if not with_comma or any(re.fullmatch(r"-?[\d,]+\.\d+", cell) for cell in distinct):
        return False
    return ";" in inputs.read_text_lines(path)[-1]


def _plain_number(cell: str, decimal_comma: bool) -> str:
    """A number as Python writes it. Any other cell stays as it is."""
    if "," not in cell:
        return cell
    if decimal_comma:
        return cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell
    return cell.replace(",", "") if _THOUSANDS.fullmatch(cell) else cell


def _typed(cells: pd.Series, decimal_comma: bool) -> pd.Series:
    """A column as numbers, as true and false, or else as text."""
    plain = cells.map(lambda cell: inputs.unguarded(_plain_number(cell, decimal_comma)))
    content = io.StringIO(plain.to_csv(index=False))
    return pd.read_csv(content, skip_blank_lines=False).iloc[:, 0]


def _refuse_first(places: Sequence[str], faulty: pd.Series, fault: str) -> None:
    if faulty.any():
        raise OfftargetError(f"{places[int(faulty.argmax())]}: {fault}")


def last_step(table: pd.DataFrame) -> pd.DataFrame:
    """Each run's rows at its last evaluated step. Runs of two parts may share an arm and a seed."""
    run = list(table.columns.intersection(["part", "arm", "seed"]))
    return table[table["step"] == table.groupby(run)["step"].transform("max")]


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
