"""How settings enter a stage's key: each by its value, and a model or a file by its content."""

import dataclasses
import functools
import re
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from offtarget.errors import OfftargetError, unknown
from offtarget.identity import is_users
from offtarget.records import files, references
from offtarget.records.files import Row
from offtarget.settings import Settings


class Need(NamedTuple):
    """Something that may have to be downloaded."""

    kind: references.Kind
    reference: str
    revision: str = ""

    def fetch(self) -> Path:
        if self.kind == "model":
            return references.model_folder(self.reference, self.revision)
        find = references.pinned_file if self.kind == "file" else references.adapter_folder
        return find(self.reference)

    def content(self, read: Callable[[Path], object] | None = None) -> str:
        """A hash of its files, or of what `read` makes of a file, however that was saved."""
        if self.kind == "file":
            path = self.fetch()
            return _as_read(path, files.hash_file(path), read) if read else files.hash_file(path)
        patterns = references.MODEL_FILES if self.kind == "model" else references.ADAPTER_FILES
        return files.hash_folder(self.fetch(), patterns)


@functools.lru_cache(8)
def _as_read(path: Path, _bytes: str, read: Callable[[Path], object]) -> str:
    return files.hash_value(repr(read(path)))


def matching(settings: Settings, patterns: Collection[str]) -> set[str]:
    """The names of the settings that the patterns match. Each must match one."""
    found = set()
    for pattern in patterns:
        names = {name for name in settings.names() if fnmatchcase(name, pattern)}
        if not names:
            raise unknown("setting", pattern, settings.names())
        found |= names
    return found


def sources(settings: Settings) -> dict[str, Need]:
    """The settings that name a model, an adapter or a file."""
    found = {}
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name) if "source" in field.metadata else ""
        if value and not re.fullmatch(field.metadata["unless"], value):
            revision = settings.revision if field.name == "model" else ""
            found[field.name] = Need(field.metadata["source"], value, revision)
    return found


def values(settings: Settings, names: Collection[str], by_content: bool = True) -> Row:
    """The named settings as a key holds them, without those that only lay out the work."""
    found = {name: value for name, value in settings.identity().items() if name in names}
    if by_content:
        found.pop("revision", None)
        readers = {f.name: f.metadata.get("read") for f in dataclasses.fields(settings)}
        for name, need in sources(settings).items():
            if name in found:
                found[name] = _content(name, need, readers[name])
    return found


def _content(name: str, need: Need, read: Callable[[Path], object] | None) -> str:
    try:
        return need.content(read)
    except OfftargetError as error:
        raise OfftargetError(f"{name}: {error}") from error


def users_members(settings: Settings) -> dict[str, object]:
    """The methods, properties and constants that a user's subclass adds to its settings."""
    return {
        name: member
        for kind in reversed(type(settings).__mro__)
        if is_users(kind)
        for name, member in vars(kind).items()
        if name not in settings.names() and not name.startswith("__")
    }
