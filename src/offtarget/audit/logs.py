"""The answers that a trainer logged: TRL's Parquet completions, or our rollouts."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offtarget.errors import OfftargetError, first_line
from offtarget.records import files
from offtarget.records.files import Row
from offtarget.records.prompts import GivenPrompt, message_text
from offtarget.settings import THINK_CLOSE, THINK_OPEN


@dataclass(frozen=True)
class Logged:
    """One answer in training. `prompt` is None if the log leaves it out."""

    step: int
    prompt: GivenPrompt | None
    response: str
    advantage: float | None


def read_log(path: Path) -> list[Logged]:
    """One file's answers. A prompt's row has the file's other columns, such as a gold answer."""
    rows = _parquet_rows(path) if path.suffix == ".parquet" else files.read_lines(path)
    answer = "completion" if path.suffix == ".parquet" else "response"
    try:
        return [
            Logged(int(row["step"]), _prompt(row), _response(row[answer]), row.get("advantage"))
            for row in rows
        ]
    except KeyError as error:
        raise OfftargetError(f"cannot read {path}: it has no column {error}") from error
    except (TypeError, ValueError, AttributeError) as error:
        raise OfftargetError(f"cannot read {path}: it is no log of completions") from error


def _parquet_rows(path: Path) -> list[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.read_table(path)
    except (OSError, pyarrow.ArrowException) as error:
        raise OfftargetError(
            f"cannot read {path}: it is half-written or damaged ({first_line(error)})"
        ) from error
    return [
        {name: _decoded(value, table.schema.field(name).type) for name, value in row.items()}
        for row in table.to_pylist()
    ]


def _decoded(value: Any, kind: Any) -> Any:
    """A cell as plain Python. TRL stores as JSON whatever differs in shape between rows."""
    if value is None:
        return None
    if getattr(kind, "extension_name", "") == "arrow.json":
        return json.loads(value)
    if isinstance(value, list):
        return [_decoded(item, kind.value_type) for item in value]
    if isinstance(value, dict):
        return {name: _decoded(item, kind.field(name).type) for name, item in value.items()}
    return value


def _prompt(row: Row) -> GivenPrompt | None:
    prompt = row.get("prompt")
    if prompt is None:
        return None
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    return GivenPrompt(row, messages)


def _response(completion: str | list[Mapping[str, Any]]) -> str:
    """What the model wrote: with the reasoning that TRL parsed out, and without tools' replies."""
    if isinstance(completion, str):
        return completion
    turns = []
    for message in completion:
        if message["role"] == "assistant":
            reasoning = message.get("reasoning_content") or message.get("thinking")
            opening = f"{THINK_OPEN}\n{reasoning}\n{THINK_CLOSE}\n\n" if reasoning else ""
            turns.append(opening + message_text(message))
    return "\n\n".join(turns)
