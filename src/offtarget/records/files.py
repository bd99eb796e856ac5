"""Our own files: written whole or not at all, with the same bytes for the same content."""

import contextlib
import errno
import functools
import gzip
import hashlib
import itertools
import json
import os
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from offtarget.errors import OfftargetError, first_line

Row = dict[str, Any]
PARTIAL = ".partial"


def write_bytes(path: Path, content: bytes) -> None:
    partial = path.with_name(f"{path.name}.{os.getpid()}{PARTIAL}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # Or a machine that dies could keep the name without the bytes.
        partial.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise _unwritable(path, error) from error


def _unwritable(path: Path, error: OSError) -> OfftargetError:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    fix = "; make room, and the same command continues" if full else ""
    return OfftargetError(f"cannot write {path}: {error.strerror}{fix}")


def as_json(value: Any) -> bytes:
    return (json.dumps(value, indent=1) + "\n").encode()


def as_lines(rows: Iterable[Mapping[str, Any]]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, as_json(value))


def write_lines(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """Write JSON Lines, compressed if the name ends in `.gz`."""
    content = as_lines(rows)
    write_bytes(path, gzip.compress(content, 6, mtime=0) if path.suffix == ".gz" else content)


def append_line(path: Path, row: Mapping[str, Any]) -> None:
    try:
        with path.open("a") as file:
            file.write(json.dumps(row) + "\n")
    except OSError as error:
        raise _unwritable(path, error) from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise _unreadable(path, error) from error


def read_lines(path: Path, limit: int | None = None) -> list[Row]:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as lines:
            return [json.loads(line) for line in itertools.islice(lines, limit)]
    except (OSError, ValueError, EOFError, zlib.error) as error:
        raise _unreadable(path, error) from error


def _unreadable(path: Path, error: Exception) -> OfftargetError:
    cause = getattr(error, "strerror", None) or f"it is damaged ({first_line(error)})"
    return OfftargetError(f"cannot read {path}: {cause}")


def hash_value(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def hash_file(path: Path) -> str:
    status = path.stat()
    # Only weights are worth remembering; a small file can change twice within one clock tick.
    digest = _hash_once if status.st_size > 1 << 26 else _hash_once.__wrapped__
    return digest(path.resolve(), status.st_size, status.st_ctime_ns)


@functools.cache
def _hash_once(path: Path, _size: int, _changed: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_folder(folder: Path, patterns: Iterable[str]) -> str:
    """One hash for the names and contents of the files that match."""
    paths = {path for pattern in patterns for path in folder.glob(pattern)}
    return hash_value({path.name: hash_file(path) for path in paths})
