"""Replacing the files that we wrote into a folder where a user may keep files too.

A hidden list in the folder holds each of our files' hashes. A file that is not on it is never
touched. One that is on it, but has been changed since, is moved to `kept/` beside the folder.
"""

import itertools
import logging
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath

from offtarget.errors import OfftargetError
from offtarget.records import files
from offtarget.records.files import Row
from offtarget.records.folders import FORMAT, read_record

LIST, KEPT = ".offtarget-files", "kept"
log = logging.getLogger(__name__)


def replace(
    folder: Path, group: str, contents: Mapping[str, bytes], unlisted: Collection[str] = ()
) -> None:
    """Make a group's files in `folder` be `contents`, which are by their path from it.

    The group's other files are removed. `unlisted` names those that a release which kept no list
    wrote for the group. Nobody can tell whether they were changed, so they are never deleted.
    """
    listed = {name: {"group": group, "sha256": ""} for name in unlisted} | _read_list(folder)
    listed = {name: entry for name, entry in listed.items() if _is_inside(name)}
    differing = [name for name, content in contents.items() if not _holds(folder / name, content)]
    for name in differing:
        if name not in listed and (folder / name).exists():
            raise OfftargetError(
                f"{folder / name} was not written by offtarget, which needs that name: "
                "move it, or choose another output folder"
            )
    stale = [name for name in listed if listed[name]["group"] == group and name not in contents]
    present = [name for name in (*differing, *stale) if (folder / name).exists()]
    _keep(folder, [name for name in present if not _is_as_listed(folder / name, listed[name])])

    # The new names are listed first, so that after an interruption they are still ours.
    written = {
        name: {"group": group, "sha256": files.hash_bytes(content)}
        for name, content in contents.items()
    }
    _write_list(folder, written | listed)
    for name in differing:
        files.write_bytes(folder / name, contents[name])
    for name in stale:
        _remove(folder, name)
        del listed[name]
    _write_list(folder, listed | written)


def _read_list(folder: Path) -> Row:
    return read_record(folder / LIST)["files"] if (folder / LIST).exists() else {}


def _write_list(folder: Path, listed: Row) -> None:
    files.write_json(folder / LIST, {"format": FORMAT, "files": dict(sorted(listed.items()))})


def _is_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content


def _is_as_listed(path: Path, entry: Row) -> bool:
    return path.is_file() and files.hash_file(path) == entry["sha256"]


def _keep(folder: Path, names: Collection[str]) -> None:
    """Move these files to a new numbered folder under `kept/`, and say so."""
    if not names:
        return
    whole = folder.resolve()
    places = (whole.parent / KEPT / f"{whole.name}-{number}" for number in itertools.count(1))
    place = next(place for place in places if not place.exists())
    for name in names:
        (place / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(folder / name, place / name)
    others = f" and {len(names) - 1} more" if len(names) > 1 else ""
    log.warning("%s%s may hold changes of yours: moved to %s", folder / min(names), others, place)


def _remove(folder: Path, name: str) -> None:
    """Remove a file, and the folders that this leaves empty."""
    (folder / name).unlink(missing_ok=True)
    for parent in (folder / above for above in Path(name).parents[:-1]):
        if parent.is_dir() and not parent.is_symlink() and not any(parent.iterdir()):
            parent.rmdir()
