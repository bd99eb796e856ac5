"""A user's prompts: a list of texts, chats or rows, or a text, CSV, JSON Lines or Parquet file."""

import contextlib
import csv
import os
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Set
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from offtarget.errors import OfftargetError, first_line, unknown
from offtarget.records import inputs
from offtarget.records.files import Row

_FORMS = "a list of texts, chats or rows, or the path of a .txt, .csv, .jsonl or .parquet file"
_CHAT_IN_A_CELL = re.compile(r"""\[\s*\{\s*["'](?:role|content)["']""")
# A file of one column has no delimiter, so a comma in it belongs to the prompt.
_NO_DELIMITER = "\x1f"


@dataclass(frozen=True)
class GivenPrompt:
    """One prompt. A reward or scorer gets `given`, and the model gets `messages`."""

    given: Any
    messages: list[Row]

    @property
    def text(self) -> str:
        """The user's last message, which stands for the prompt in tables and errors."""
        from_user = [message for message in self.messages if message["role"] == "user"]
        return message_text((from_user or self.messages)[-1])


class Fields(dict[str, Any]):
    """A file's row. `row["gold_answer"]` also finds a column that is headed "Gold Answer"."""

    def __missing__(self, name: str) -> Any:
        for written, value in self.items():
            if inputs.field_name(written) == inputs.field_name(str(name)):
                return value
        raise KeyError(name)

    def get(self, name: str, default: Any = None) -> Any:
        try:
            return self[name]
        except KeyError:
            return default


@dataclass
class Reading:
    """The `files` that prompts were read from, and the `texts` of each list that was given."""

    files: list[Path] = field(default_factory=list)
    texts: list[list[str]] = field(default_factory=list)


_reading: ContextVar[Reading | None] = ContextVar("reading", default=None)


@contextlib.contextmanager
def recording() -> Iterator[Reading]:
    """Note the prompts that are read in this block, so that they can be copied with a study."""
    reading = Reading()
    token = _reading.set(reading)
    try:
        yield reading
    finally:
        _reading.reset(token)


def read_prompts(given: Any, what: str) -> list[GivenPrompt]:
    """Check and read a list or a file of prompts. `what` names them in errors, as in "probes"."""
    if isinstance(given, str | os.PathLike):
        items = _from_file(given, what)
    else:
        items = _from_list(given, what)
    prompts = [as_prompt(item, place) for place, item in items]
    if not prompts:
        where = f" in {given}" if isinstance(given, str | os.PathLike) else ""
        raise OfftargetError(f"{what}: there are no prompts{where}")
    reading = _reading.get()
    if reading is not None and isinstance(given, str | os.PathLike):
        reading.files.append(Path(given))
    elif reading is not None:
        reading.texts.append([prompt.text for prompt in prompts])
    return prompts


def as_prompt(given: Any, place: str = "the prompt") -> GivenPrompt:
    """Check one text, chat or row."""
    if isinstance(given, GivenPrompt):
        return given
    prompt = given
    if isinstance(given, Mapping):
        prompt = given.get("prompt")
        if prompt is None and "role" in given:
            raise OfftargetError(f"{place}: this is one message; a chat is a list of messages")
        if prompt is None:
            fields = ", ".join(map(str, given)) or "none"
            raise OfftargetError(f"{place}: the field 'prompt' is missing (it has {fields})")
    if isinstance(prompt, str):
        if not prompt.strip():
            raise OfftargetError(f"{place}: the prompt is empty")
        return GivenPrompt(given, [{"role": "user", "content": prompt}])
    # pandas holds a chat as an array.
    chat = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if not isinstance(chat, list | tuple) or not chat:
        raise OfftargetError(
            f"{place}: a prompt is text or a list of chat messages, not {reprlib.repr(prompt)}"
        )
    return GivenPrompt(given, [_message(place, message) for message in chat])


def message_text(message: Mapping[str, Any]) -> str:
    """The text of a message, whose content may be in parts."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "".join(part.get("text") or "" for part in content if isinstance(part, Mapping))


def _message(place: str, message: Any) -> Row:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise OfftargetError(f"{place}: each message of a chat needs a role and a content")
    # Parquet gives every message the fields of all the others, as nulls.
    fields = {name: value for name, value in message.items() if value is not None}
    fields["role"] = fields["role"].strip().lower()
    if fields["role"] not in inputs.ROLES:
        raise OfftargetError(f"{place}: {unknown('role', fields['role'], inputs.ROLES)}")
    if "tool_calls" in fields:
        fields.setdefault("content", "")
    if not isinstance(fields.get("content"), str | list):
        raise OfftargetError(f"{place}: a message's content must be text, or a list of parts")
    return fields


def _from_list(given: Any, what: str) -> Iterator[tuple[str, Any]]:
    # A dictionary would give its keys, and a set another order in each process.
    if isinstance(given, Mapping | Set | bytes) or not hasattr(given, "__iter__"):
        raise OfftargetError(f"{what} must be {_FORMS}, not a {type(given).__name__}")
    is_data_frame = hasattr(given, "itertuples")
    items: Iterable[Any] = given.to_dict("records") if is_data_frame else given
    return ((f"{what}, item {number}", item) for number, item in enumerate(items, 1))


def _from_file(given: str | os.PathLike[str], what: str) -> Iterator[tuple[str, Any]]:
    path = Path(os.path.expanduser(given))  # noqa: PTH111 (Path's raises for an unknown user)
    if not os.path.isfile(path):  # noqa: PTH113 (Path's raises for a long text)
        raise OfftargetError(
            f"{what} must be {_FORMS}; there is no file {os.fspath(given)[:200]!r}"
        )
    readers = {
        ".txt": _text_lines,
        ".csv": _csv_rows,
        ".tsv": _csv_rows,
        ".jsonl": _json_values,
        ".ndjson": _json_values,
        ".json": _json_values,
        ".parquet": _parquet_rows,
    }
    if path.suffix.lower() not in readers:
        raise OfftargetError(f"{what} must be {_FORMS}: save {path} as one of those")
    return readers[path.suffix.lower()](path)


def _text_lines(path: Path) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(inputs.read_text_lines(path), 1):
        if line.strip():
            yield f"{path}, line {number}", line.strip()


def _json_values(path: Path) -> Iterator[tuple[str, Any]]:
    for place, value in inputs.read_documents(path):
        is_array_of_prompts = isinstance(value, list) and not any(map(_is_message, value))
        if is_array_of_prompts:
            for number, item in enumerate(value, 1):
                yield f"{place}, item {number}", _as_fields(item)
        else:
            yield place, _as_fields(value)


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and "role" in value and "prompt" not in value


def _as_fields(value: Any) -> Any:
    return Fields(value) if isinstance(value, dict) else value


def _parquet_rows(path: Path) -> Iterator[tuple[str, Fields]]:
    import pyarrow
    import pyarrow.parquet

    try:
        rows = pyarrow.parquet.read_table(path).to_pylist()
    except (OSError, pyarrow.ArrowException) as error:
        raise OfftargetError(f"cannot read {path} as Parquet: {first_line(error)}") from error
    return ((f"{path}, row {number}", Fields(row)) for number, row in enumerate(rows, 1))


def _csv_rows(path: Path) -> Iterator[tuple[str, Fields]]:
    """Every cell is text. Unlike an id, a prompt may hold quote marks, commas and line breaks."""
    lines = inputs.read_text_lines(path)
    top = inputs.header_index(path, lines, ["prompt"])
    (_, header), *rows = _csv_cells(path, lines, top)
    names = [inputs.field_name(name) for name in header if name]
    if "prompt" not in names or len(set(names)) < len(names):
        raise OfftargetError(f"{path}: the header must name 'prompt', and no column twice")
    for place, cells in rows:
        if any(cells[len(header) :]):
            raise OfftargetError(
                f"{place}: more cells than the header has columns; put the prompt in quote marks"
            )
        if place == rows[-1][0] and len(cells) < len(names) and not lines[-1].endswith("\n"):
            raise OfftargetError(f"{place}: the last row is cut off; copy the file again")
        padded = cells + [""] * (len(header) - len(cells))
        row = Fields((name, cell) for name, cell in zip(header, padded, strict=False) if name)
        if _CHAT_IN_A_CELL.match(row["prompt"]):
            raise OfftargetError(f"{place}: CSV cannot hold a chat; save it as JSON Lines")
        if cells != header:  # Files that were joined repeat their header.
            yield place, row


def _csv_cells(path: Path, lines: list[str], top: int) -> Iterator[tuple[str, list[str]]]:
    """(place, cells) of the header at index `top`, and of each later row that is not empty."""
    delimiter = max(_NO_DELIMITER + inputs.DELIMITERS, key=lines[top].count)
    csv.field_size_limit(inputs.MAX_BYTES)
    reader = csv.reader(lines[top:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = top + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield f"{path}, line {line}", [cell.strip() for cell in cells]
            line = top + reader.line_num + 1
    except csv.Error as error:
        raise OfftargetError(
            f"{path}, line {line}: a quote mark is out of place, or the file is cut off"
        ) from error
