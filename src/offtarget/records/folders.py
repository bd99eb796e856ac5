"""A folder of results, named after everything that shaped them.

`run.json` is written when work starts and `manifest.json` when it has ended, so a folder without a
manifest is unfinished and is continued by the next command that asks for it.
"""

import contextlib
import importlib.metadata
import platform
import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from offtarget import __version__, addresses
from offtarget.errors import OfftargetError
from offtarget.records import files, progress

FORMAT = 1
_LIBRARIES = ("torch", "transformers", "peft", "tokenizers", "numpy")


@dataclass(frozen=True)
class Folder:
    path: Path
    identity: Mapping[str, Any]

    @classmethod
    def under(cls, parent: Path, name: str, identity: Mapping[str, Any]) -> "Folder":
        return cls(parent / f"{name}-{files.hash_value(identity)[:12]}", identity)

    @property
    def done(self) -> bool:
        """Whether it is finished and its tables are whole. Lost tables are made again."""
        return (self.path / "manifest.json").exists() and not lost_tables(self.path)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Wait for any other process that works here. Check `done` again once inside."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise OfftargetError(f"cannot make {self.path}: {error.strerror}") from error
        with FileLock(self.path / ".lock"):
            yield

    def begin(self, description: Mapping[str, Any]) -> None:
        """Mark the folder as unfinished, clear half-written files, and write `run.json`."""
        (self.path / "manifest.json").unlink(missing_ok=True)
        for leftover in list(self.path.rglob(f"*{files.PARTIAL}")):
            if leftover.is_dir():
                shutil.rmtree(leftover)
            else:
                leftover.unlink(missing_ok=True)
        versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
        versions |= {"offtarget": __version__, "python": platform.python_version()}
        record = {"format": FORMAT, **description, "identity": self.identity, "versions": versions}
        record = addresses.hidden_in(record)
        files.write_json(self.path / "run.json", record)

    def finish(self) -> None:
        (self.path / progress.FILE).unlink(missing_ok=True)
        listed = listing(self.path, (path for path in self.path.rglob("*") if path.name != ".lock"))
        files.write_json(self.path / "manifest.json", {"format": FORMAT, "files": listed})


def listing(folder: Path, paths: Iterable[Path]) -> files.Row:
    """The size and hash of each file, by its path from `folder`."""
    return {
        path.relative_to(folder).as_posix(): {
            "bytes": path.stat().st_size,
            "sha256": files.hash_file(path),
        }
        for path in sorted(paths)
        if path.is_file()
    }


def lost_tables(folder: Path) -> list[str]:
    """The tables of a finished folder that are missing, or not as its manifest lists them."""
    listed = read_record(folder / "manifest.json").get("files", {})
    found = listing(folder, folder.glob("tables/*"))
    return [
        name for name in listed if name.startswith("tables/") and found.get(name) != listed[name]
    ]


def addendum(run: Path) -> Path:
    """Where tables go that are made of a run after it has finished, and may be made again."""
    return run.parent / "addenda" / run.name


def write_table(folder: Path, name: str, rows: Iterable[Mapping[str, Any]]) -> Path:
    """Store a folder's rows of the result table `name`."""
    files.write_lines(path := folder / "tables" / f"{name}.jsonl", rows)
    return path


def read_record(path: Path) -> files.Row:
    """A JSON file of ours, refused if a later release wrote it."""
    record = files.read_json(path)
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise OfftargetError(f"{path} was not written by offtarget: it has no format version")
    if record["format"] > FORMAT:
        raise OfftargetError(f"{path} has format {record['format']}: upgrade offtarget to read it")
    # Earlier releases recorded addresses whole.
    return record if path.name == "manifest.json" else addresses.hidden_in(record)
