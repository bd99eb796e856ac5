"""Users' files, as editors and spreadsheets save them. Each row keeps its place for messages."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from offtarget.errors import OfftargetError, unknown
from offtarget.records.files import Row

MAX_BYTES = 1 << 30
_ROLES = ("system", "developer", "user", "assistant", "tool")
_BLANK = re.compile(r"\s*")


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            too_large = path.stat().st_size > MAX_BYTES
            content = b"" if too_large else file.read(MAX_BYTES + 1)
    except OSError as error:
        raise OfftargetError(f"cannot read {path}: {error.strerror}") from error
    if too_large or len(content) > MAX_BYTES:
        raise OfftargetError(f"{path} is larger than 1 GiB: split it")
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return re.sub(r"\r\n?", "\n", content.decode("utf-16" if wide else "utf-8-sig"))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise OfftargetError(f"{path}, line {line}: not UTF-8; save the file as UTF-8") from error


def read_objects(path: Path, required: Sequence[str]) -> Iterator[tuple[str, Row]]:
    """Each object of a JSON Lines file or a JSON array, as (place, object)."""
    return (_checked(place, value, required) for place, value in read_values(path))


def read_values(path: Path) -> Iterator[tuple[str, Any]]:
    """Likewise, with field names as they are written."""
    text, decoder = read_text(path), json.JSONDecoder()
    end, line, counted = 0, 1, 0
    while (start := _BLANK.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        place = f"{path}, line {line}"
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            at = error.lineno if text[start] == "[" else line
            raise OfftargetError(f"{path}, line {at}: not JSON ({error.msg})") from error
        except (RecursionError, ValueError) as error:
            raise OfftargetError(f"{place}: nested too deeply, or a number too long") from error
        if isinstance(value, list):
            yield from ((f"{path}, item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield place, value


def _checked(place: str, value: Any, required: Sequence[str]) -> tuple[str, Row]:
    if not isinstance(value, dict):
        raise OfftargetError(f"{place}: expected an object with {', '.join(required)}")
    row = {_field_name(name): item for name, item in value.items()}
    for name in required:
        if row.get(name) is None:
            raise OfftargetError(f"{place}: the field {name!r} is missing")
    return place, row


def read_table(path: Path, required: Sequence[str]) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row of a CSV file below the first line that names the `required` columns."""
    text = read_text(path)
    missing = list(required)
    for delimiter in ",;\t|":
        rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            for cells in rows:
                header = [_field_name(cell) for cell in cells]
                missing = min(missing, [name for name in required if name not in header], key=len)
                if not missing or rows.line_num > 20:
                    break
            if missing:
                continue
            for name in required:
                if header.count(name) > 1:
                    raise OfftargetError(f"{path}: the column {name!r} occurs twice")
            for cells in rows:
                values = [cell.strip() for cell in cells]
                place = f"{path}, line {rows.line_num}"
                if any(values[len(header) :]):
                    raise OfftargetError(f"{place}: more cells than the header has columns")
                if any(values):
                    yield place, dict(zip(header, values + [""] * len(header), strict=False))
            return
        except csv.Error as error:
            raise OfftargetError(f"{path}, line {rows.line_num}: not CSV ({error})") from error
    raise OfftargetError(f"{path}: no header names the column(s) {', '.join(missing)}")


def _field_name(name: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name.strip())
    return re.sub(r"[\s_-]+", "_", spaced).lower()


def text_field(place: str, row: Row, name: str) -> str:
    if not isinstance(row[name], str):
        raise OfftargetError(f"{place}: {name!r} must be text")
    return row[name]


def id_field(place: str, row: Row, name: str) -> str:
    """An id as text, so that 7, 7.0 and "7" are one problem."""
    value = row[name]
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) not in (int, str):
        raise OfftargetError(f"{place}: {name!r} must be a whole number or text")
    return str(value).strip()


def _role(place: str, message: Row) -> str:
    # A chat template would silently drop, or write out, a role that it does not know.
    if (role := text_field(place, message, "role").strip().lower()) not in _ROLES:
        raise OfftargetError(f"{place}: {unknown('role', role, _ROLES)}")
    return role


def chat_field(place: str, row: Row, name: str) -> list[dict[str, str]]:
    messages = row[name]
    if isinstance(messages, list) and messages:
        checked = [_checked(place, message, ("role", "content"))[1] for message in messages]
        return [
            {"role": _role(place, m), "content": text_field(place, m, "content")} for m in checked
        ]
    raise OfftargetError(f"{place}: {name!r} must be a list of chat messages (role, content)")
