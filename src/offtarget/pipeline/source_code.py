"""Where a book's reader gets its code: the repository's address, and an archive beside the book."""

import re
import subprocess
import zipfile
from pathlib import Path

from offtarget import resources

ARCHIVE = "offtarget-source.zip"
# Inside an archive, the list of its files. A book built from that archive packs the same ones.
_LIST = ".source-files"
_PROJECT = (
    *("src", "book", "data", "examples", "notebooks", "tests", "_config.yml", "_toc.yml"),
    *("pyproject.toml", "constraints.txt", "environment.yml", "Makefile"),
    *("README.md", "CHANGELOG.md", "LICENSE"),
)
# Such as https://user:token@host/owner/name.git, or git@host:owner/name.git.
_REMOTE = re.compile(
    r"(?:(?:https|ssh)://(?:[^/]*@)?(?P<host>[\w.-]+)/|[\w.-]+@(?P<ssh_host>[\w.-]+):)"
    r"(?P<path>\w[\w./-]*?)(?:\.git)?/?"
)


def _git(*arguments: str) -> str:
    """What git prints, which is nothing if it fails or the project is no clone."""
    if not (resources.ROOT / ".git").exists():
        return ""
    command = ["git", "-C", str(resources.ROOT), *arguments]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""


def address() -> str:
    """The web address of the clone's `origin`, without any login. It is empty if there is none."""
    remote = _REMOTE.fullmatch(_git("config", "--get", "remote.origin.url").strip())
    return f"https://{remote['host'] or remote['ssh_host']}/{remote['path']}" if remote else ""


def project_files() -> dict[str, Path]:
    """The project's files, by their names in the archive.

    A book may be published, so these never include a file that a user merely keeps beside ours.
    There are none if nothing says which files are the project's.
    """
    root = resources.ROOT
    if root.name == "_book":
        return _installed_files(root)
    if (root / _LIST).exists() and not (root / ".git").exists():
        names = (root / _LIST).read_text().splitlines()
    else:
        names = _git("ls-files", "-z", "--", *_PROJECT).split("\0")
    return {name: root / name for name in names if (root / name).is_file()}


def _installed_files(root: Path) -> dict[str, Path]:
    """An installed package holds the rest of the project in its folder `root`."""
    package, found = root.parent, {}
    for path in package.rglob("*"):
        if path.is_file() and "__pycache__" not in path.parts:
            if path.is_relative_to(root):
                found[path.relative_to(root).as_posix()] = path
            else:
                found[f"src/offtarget/{path.relative_to(package).as_posix()}"] = path
    return found


def write_archive(sources: dict[str, Path], target: Path) -> None:
    """Pack the files under a folder `offtarget`. The same files give the same bytes."""
    contents = {name: sources[name].read_bytes() for name in sorted(sources)}
    contents[_LIST] = "\n".join(contents).encode()
    with zipfile.ZipFile(target, "w") as archive:
        for name, content in contents.items():
            entry = zipfile.ZipInfo(f"offtarget/{name}")
            entry.external_attr = 0o644 << 16
            # Weights hardly shrink, and trying would take most of the time.
            method = zipfile.ZIP_STORED if name.endswith(".safetensors") else zipfile.ZIP_DEFLATED
            archive.writestr(entry, content, method, compresslevel=1)
