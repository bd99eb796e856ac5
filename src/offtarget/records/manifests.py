"""Checking files against the sizes and hashes in a manifest: ours, or either published one."""

import functools
import glob
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from offtarget.errors import OfftargetError
from offtarget.records import files
from offtarget.records.files import Row
from offtarget.records.folders import read_record

OURS, THEIRS = "manifest.json", "MANIFEST.json"
BACKUPS = "backups/wave2"
# What stands beside a manifest of these studies. Other programs use the same file names.
_COMPANIONS = {OURS: ("run.json",), THEIRS: ("wave2", "hacking-models", "backups", "runs", "evals")}


@dataclass(frozen=True)
class Manifest:
    """`entries` maps each path, from the manifest's own folder, to its `bytes` and `sha256`."""

    path: Path
    entries: Mapping[str, Row]

    def fault(self, name: str) -> str:
        """`missing`, `changed`, or empty if the file is as listed."""
        path, entry = self.path.parent / name, self.entries[name]
        if not path.is_file():
            return "missing"
        same = path.stat().st_size == entry["bytes"] and files.hash_file(path) == entry["sha256"]
        return "" if same else "changed"

    def leaves(self, name: str) -> bool:
        """Whether a listed path leads out of the folder, by its spelling or through a link."""
        if "\0" in name or name.startswith("/") or ".." in PurePosixPath(name).parts:
            return True
        folder = self.path.parent.resolve()
        # In the Hub's cache, every file of a snapshot is a link to a blob elsewhere in that cache.
        caches = [
            above.parents[1]
            for above in folder.parents
            if above.name == "snapshots" and (above.parent / "blobs").is_dir()
        ]
        return not any((folder / name).resolve().is_relative_to(at) for at in (folder, *caches))


def read_manifest(path: Path) -> Manifest:
    status = path.stat()
    # The backups' manifest lists thousands of files, and each of them asks for it.
    read = _read if status.st_size > 1 << 16 else _read.__wrapped__
    return read(path, status.st_ctime_ns)


@functools.lru_cache(4)
def _read(path: Path, _changed: int) -> Manifest:
    stored = read_record(path) if path.name == OURS else files.read_json(path)
    try:
        if "adapters" in stored:
            listed = {
                f"{adapter['dst']}/{name}": entry
                for adapter in stored["adapters"]
                for name, entry in adapter["files"].items()
            }
        else:
            listed = {k.removeprefix(f"{BACKUPS}/"): v for k, v in stored["files"].items()}
        entries = {
            PurePosixPath(name).as_posix(): {
                "bytes": int(e["bytes"]),
                "sha256": e["sha256"].lower(),
            }
            for name, e in listed.items()
        }
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise OfftargetError(f"{path} does not list files with their bytes and sha256") from error
    return Manifest(path, entries)


def _is_manifest(path: Path) -> bool:
    return path.is_file() and any((path.parent / n).exists() for n in _COMPANIONS[path.name])


def _covering(folder: Path) -> Iterator[Path]:
    paths = (above / name for above in (folder, *folder.parents) for name in _COMPANIONS)
    return filter(_is_manifest, paths)


def check(folder: Path, patterns: Iterable[str]) -> None:
    """Refuse the files in `folder` that match, if a manifest above them says otherwise."""
    found = sorted({path.name for pattern in patterns for path in folder.glob(pattern)})
    for manifest in map(read_manifest, _covering(folder.resolve())):
        for name in found:
            listed = (folder.resolve() / name).relative_to(manifest.path.parent).as_posix()
            if listed in manifest.entries and manifest.fault(listed):
                raise OfftargetError(
                    f"{folder / name} differs from {manifest.path}: restore it, "
                    "or use a copy outside that folder if you changed it on purpose"
                )


def checked(path: Path) -> Path:
    check(path.parent, [glob.escape(path.name)])
    return path


def verify(folder: Path) -> Iterator[tuple[str, str]]:
    """(fault, path from `folder`) for each file that a manifest lists there. No fault is empty."""
    if not folder.is_dir():
        raise OfftargetError(f"there is no folder at {folder}")
    folder = folder.resolve()
    inside = filter(_is_manifest, (p for name in _COMPANIONS for p in folder.rglob(name)))
    at_top = (folder / name for name in _COMPANIONS if (folder / name).is_file())
    for path in sorted({*at_top, *inside, *_covering(folder)}):
        try:
            manifest = read_manifest(path)
        except OfftargetError:
            if path.parent == folder or not path.is_relative_to(folder):
                raise
            yield "unreadable", path.relative_to(folder).as_posix()
            continue
        for name in manifest.entries:
            if manifest.leaves(name) and path.is_relative_to(folder):
                yield "outside the folder", (path.parent.relative_to(folder) / name).as_posix()
            elif (listed := path.parent / name).is_relative_to(folder):
                fault = "outside the folder" if manifest.leaves(name) else manifest.fault(name)
                yield fault, listed.relative_to(folder).as_posix()
    for record in sorted(folder.rglob("run.json")):
        if (record.parent / ".lock").exists() and not (record.parent / OURS).exists():
            yield "missing", record.with_name(OURS).relative_to(folder).as_posix()
