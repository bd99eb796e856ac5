"""Users' files, as editors and spreadsheets save them. Each row keeps its place for messages."""

import io
import itertools
import json
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from offtarget.errors import OfftargetError, unknown
from offtarget.records.files import Row
from offtarget.records.messages import Message, plain_message

MAX_BYTES = 1 << 30
_CHUNK_BYTES, _TITLE_LINES, DELIMITERS = 1 << 20, 20, ",;\t|"
_SAVED = ["utf_8", "utf_16", "cp1252"]
ROLES = ("system", "developer", "user", "assistant", "tool")
_BLANK = re.compile(r"\s*")
_STRAY_QUOTE = "a quote mark is out of place"
log = logging.getLogger(__name__)


def _content(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            # In pieces, since a pipe has no size and one `read` reserves all that it may return.
            pieces = iter(lambda: file.read(_CHUNK_BYTES), b"")
            if path.stat().st_size <= MAX_BYTES:
                content = b"".join(itertools.islice(pieces, MAX_BYTES // _CHUNK_BYTES))
                if not file.read(1):
                    return content
    except OSError as error:
        raise OfftargetError(f"cannot read {path}: {error.strerror}") from error
    raise OfftargetError(f"{path} is larger than 1 GiB: split it")


def _json_text(path: Path) -> str:
    """JSON is Unicode by its standard. A guess at another encoding could change a prompt."""
    content = _content(path)
    try:
        return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise OfftargetError(f"{path}, line {line}: not UTF-8; save the file as UTF-8") from error


def read_objects(path: Path, required: Sequence[str]) -> Iterator[tuple[str, Row]]:
    """Each object of a JSON Lines file or a JSON array, as (place, object)."""
    return (_checked(place, value, required) for place, value in read_values(path))


def read_values(path: Path) -> Iterator[tuple[str, Any]]:
    """Each value of a JSON Lines file or item of a JSON array, with names as they are written."""
    for place, value in read_documents(path):
        if isinstance(value, list):
            yield from ((f"{path}, item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield place, value


def read_documents(path: Path) -> Iterator[tuple[str, Any]]:
    """Each top-level JSON value of a file, as (place, value). An array stays whole."""
    text, decoder = _json_text(path), json.JSONDecoder()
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
        yield place, value


def _checked(place: str, value: Any, required: Sequence[str]) -> tuple[str, Row]:
    if not isinstance(value, dict):
        raise OfftargetError(f"{place}: expected an object with {', '.join(required)}")
    row = {field_name(name): item for name, item in value.items()}
    for name in required:
        if row.get(name) is None:
            raise OfftargetError(f"{place}: the field {name!r} is missing")
    return place, row


def read_text_lines(path: Path) -> list[str]:
    """The lines of a text or CSV file, in whichever encoding an editor or spreadsheet saved it."""
    import charset_normalizer

    # However odd the text looks, it is the best of these that can decode it.
    text = charset_normalizer.from_bytes(_content(path), threshold=100, cp_isolation=_SAVED).best()
    if text is None:
        raise OfftargetError(f"{path} is not text that we can read: save it as CSV in UTF-8")
    return io.StringIO(str(text), newline=None).readlines()


def read_table(
    path: Path, required: Sequence[str], exact: Sequence[str] = ()
) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row of a CSV file below the first line that names the `required` columns.

    A column goes by its `field_name`, unless it is one of `exact`.
    """
    lines = read_text_lines(path)
    top = header_index(path, lines, required)
    delimiter = max(DELIMITERS, key=lines[top].count)
    (_, names), *rows = _rows(path, lines, top, delimiter)
    header = [_column_name(name, exact) for name in names[: _width(lines[top], delimiter)]]
    for name in required:
        if header.count(name) != 1:
            raise OfftargetError(f"{path}: the header must name the column {name!r} once")
    # R's write.table numbers its rows, in a column that the header leaves out.
    if any(c[len(header)] for _, c in rows) and all(c[0].isdigit() for _, c in rows):
        header.insert(0, "")
    widths = [_width(lines[line - 1], delimiter) for line, _ in rows]
    for line, cells in rows:
        place, row = f"{path}, line {line}", dict(zip(header, cells, strict=False))
        # A note may span lines, but one that holds a whole row lies between two stray marks.
        spanning = [cell.count(delimiter) + 1 for cell in cells if "\n" in cell]
        if max(spanning, default=0) >= len(header) or any('"' in row[name] for name in required):
            raise OfftargetError(f"{place}: {_STRAY_QUOTE}; remove it")
        if any(cells[len(header) :]):
            raise OfftargetError(f"{place}: more cells than the header has columns")
        if line == rows[-1][0] and not spanning and widths[-1] < min([len(header), *widths[:-1]]):
            raise OfftargetError(f"{place}: the last row is cut off; copy the file again")
        yield place, row
    if not lines[-1].endswith("\n"):
        log.warning("%s, line %d has no ending: check that it is not cut off", path, len(lines))


def _width(line: str, delimiter: str) -> int:
    """The number of cells in a line. A delimiter between quote marks parts none."""
    return re.sub('"[^"]*"', "", line).count(delimiter) + 1


def _column_name(written: str, exact: Sequence[str]) -> str:
    name = written if written in exact else unguarded(written)
    if name in exact:
        return name
    return next((each for each in exact if field_name(each) == field_name(name)), field_name(name))


def unguarded(cell: str) -> str:
    """A cell without the mark that keeps a spreadsheet from running it as a formula."""
    return cell[1:] if cell.startswith(("'=", "'+", "'-", "'@")) else cell


def header_index(path: Path, lines: Sequence[str], required: Sequence[str]) -> int:
    missing = list(required)
    for index, line in enumerate(lines[: _TITLE_LINES + 1]):
        names = {field_name(cell) for cell in re.split(f"[{DELIMITERS}]", line.replace('"', ""))}
        if not (missing := min(missing, [n for n in required if n not in names], key=len)):
            return index
    raise OfftargetError(f"{path}: no header names the column(s) {', '.join(missing)}")


def _rows(
    path: Path, lines: Sequence[str], top: int, delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    """(line, cells) of the header and each row that is not empty, padded to twice its width."""
    import pandas as pd

    text, width = "".join(lines[top:]).rstrip("\n"), 2 * lines[top].count(delimiter) + 2
    if width * text.count("\n") > 100 * len(text):  # The padding would dwarf the file.
        raise OfftargetError(f"{path}: most lines are far shorter than the header; remove them")
    try:
        table = pd.read_csv(
            io.StringIO(text),
            sep=delimiter,
            names=range(width),
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        # pandas counts a "row" from 0 and a "line" from 1.
        if row := re.search(r"string starting at row (\d+)", str(error)):
            fault = f"line {top + int(row[1]) + 1}: {_STRAY_QUOTE}, or the file is cut off"
        elif row := re.search(r"fields in line (\d+)", str(error)):
            fault = f"line {top + int(row[1])}: more cells than the header has columns"
        else:
            fault = f"below line {top + 1}: not CSV; save it as CSV again"
        raise OfftargetError(f"{path}, {fault}") from error
    line = top + 1
    for cells in table.to_numpy():
        if any(values := [cell.strip() for cell in cells]):
            yield line, values
        line += 1 + "".join(cells).count("\n")


def field_name(name: str) -> str:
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


def _message(place: str, value: Any) -> Message:
    _, message = _checked(place, value, ["role"])
    role = text_field(place, message, "role").strip().lower()
    # A chat template would silently drop, or write out, a role that it does not know.
    if role not in ROLES:
        raise OfftargetError(f"{place}: {unknown('role', role, ROLES)}")
    return plain_message(place, message | {"role": role})


def chat_field(place: str, row: Row, name: str) -> list[Message]:
    """A chat whose contents are text. Its messages keep their reasoning and tool calls."""
    messages = row[name]
    if not isinstance(messages, list) or not messages:
        raise OfftargetError(f"{place}: {name!r} must be a list of chat messages (role, content)")
    return [_message(place, message) for message in messages]
