"""Which settings a stage is handed, and how they enter its key."""

import dataclasses
import functools
import re
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from offtarget.errors import OfftargetError, unknown
from offtarget.experiment.study import Own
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
        if self.kind == "file":
            path = self.fetch()
            return _as_read(path, files.hash_file(path), read) if read else files.hash_file(path)
        patterns = references.MODEL_FILES if self.kind == "model" else references.ADAPTER_FILES
        return files.hash_folder(self.fetch(), patterns)


@functools.lru_cache(8)
def _as_read(path: Path, _bytes: str, read: Callable[[Path], object]) -> str:
    return files.hash_value(repr(read(path)))


def matching(settings: Settings, patterns: Collection[str]) -> set[str]:
    found = set()
    for pattern in patterns:
        if not (names := {name for name in settings.names() if fnmatchcase(name, pattern)}):
            raise unknown("setting", pattern, settings.names())
        found |= names
    return found


def unkeyed(settings: Settings) -> set[str]:
    return {f.name for f in dataclasses.fields(settings) if not f.metadata.get("keyed", True)}


def handed(settings: Own, names: Collection[str]) -> Own:
    """With every other setting at its default, so a stage cannot depend on what no key holds."""
    return type(settings)(
        **{name: getattr(settings, name) for name in {*names, *unkeyed(settings)}}
    )


def sources(settings: Settings) -> dict[str, Need]:
    """The settings that name a model, an adapter or a file."""
    return {
        f.name: Need(f.metadata["source"], value, settings.revision * (f.name == "model"))
        for f in dataclasses.fields(settings)
        if "source" in f.metadata
        and (value := getattr(settings, f.name))
        and not re.fullmatch(f.metadata["unless"], value)
    }


def values(settings: Settings, names: Collection[str], by_content: bool = True) -> Row:
    """Those of the named settings that are in a key: the ones that differ from their default."""
    names = set(names) - unkeyed(settings)
    found = {name: value for name, value in settings.differences().items() if name in names}
    if by_content:
        found.pop("revision", None)
        readers = {f.name: f.metadata.get("read") for f in dataclasses.fields(settings)}
        for name, need in sources(settings).items():
            if name in names:
                found[name] = _content(name, need, readers[name])
    return found


def _content(name: str, need: Need, read: Callable[[Path], object] | None) -> str:
    try:
        return need.content(read)
    except OfftargetError as error:
        raise OfftargetError(f"{name}: {error}") from error
