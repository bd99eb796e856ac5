"""A place that holds files: a local path, or a path in a Hub repository at a revision.

A revision becomes a commit once, and the notebooks of a build inherit that commit. So all runs read
the same files though a branch moves, and the Hub's cache answers them without a request.
"""

import dataclasses
import glob
import logging
import os
import re
import urllib.parse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from offtarget import addresses
from offtarget.errors import OfftargetError, first_line

_PREFIX = re.compile(r"hf://|https://(?:huggingface|hf)\.co/")
_REFERENCE = re.compile(
    r"(?P<dataset>datasets/)?(?P<repository>\w[\w.-]*/\w[\w.-]*)"
    r"(?:(?:@|/(?:tree|blob|resolve)/)(?P<revision>refs/pr/\d+|[^/@]+))?"
    r"(?:/(?P<path>[^@]*))?(?:@(?P<last>[^@]+))?"
)
# These say what a file should hold, so they come along from every folder above it.
_DESCRIPTIONS = ("MANIFEST.json", "manifest.json", "run.json")
# From a repository at a revision to its commit. Once cleared, branches are looked up again.
commits: dict[str, str] = {}
# We ask for files that may not exist, and name the needed ones that are missing ourselves.
logging.getLogger("huggingface_hub._snapshot_download").addFilter(
    lambda record: not record.getMessage().startswith("No files matched")
)
# If the last try fails too, our one line gives the cause.
logging.getLogger("huggingface_hub.utils._http").addFilter(
    lambda record: not re.search("thrown while requesting|^Retrying in", record.getMessage())
)


class HubError(OfftargetError):
    """The Hub could not be reached, or would not give what was asked for."""


class _DelayedBar(tqdm):
    """Shows nothing for files that are already here, or in a log."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options.pop("name", None)
        # None turns it off where standard error is no terminal.
        options |= {"delay": 2, "disable": options.get("disable") or None}
        super().__init__(*args, **options)

    def display(self, *args: Any, **options: Any) -> Any:
        # The client refreshes its bars itself, which would ignore the delay.
        if self.format_dict["elapsed"] >= self.delay:
            super().display(*args, **options)


@dataclass(frozen=True)
class Source:
    """A local `path`, or with `repository` a path inside that Hub repository."""

    path: Path
    repository: str = ""
    revision: str = ""
    dataset: bool = False

    @classmethod
    def parse(cls, reference: str, revision: str = "") -> "Source":
        """A path, or `hf://owner/name@revision/subfolder`. Without `hf://`, a path wins."""
        reference = addresses.public(reference)
        local, prefix = Path(os.path.expanduser(reference)), _PREFIX.match(reference)  # noqa: PTH111
        match = _REFERENCE.fullmatch(reference[prefix.end() :] if prefix else reference)
        if not match or ".." in local.parts:
            if prefix:
                raise OfftargetError(f"{reference} must look like hf://owner/name@revision/folder")
            return cls(local)
        # A mistyped path below an existing folder is no question for the Hub.
        if not prefix and (local.exists() or (match["path"] and Path(local.parts[0]).is_dir())):
            return cls(local)
        chosen = urllib.parse.unquote(match["revision"] or match["last"] or revision)
        path = Path((match["path"] or "").lstrip("/"))
        return cls(path, match["repository"], chosen, bool(match["dataset"]))

    def __str__(self) -> str:
        if not self.repository:
            return str(self.path)
        at = f"@{urllib.parse.quote(self.revision, safe='')}" if self.revision else ""
        prefix = "hf://datasets/" if self.dataset else "hf://"
        return "/".join([f"{prefix}{self.repository}{at}", *self.path.parts])

    def __truediv__(self, name: str) -> "Source":
        return dataclasses.replace(self, path=self.path / name)

    def up(self, levels: int = 1) -> "Source":
        path = self.path if self.repository else self.path.resolve()
        return dataclasses.replace(self, path=Path(*path.parts[: len(path.parts) - levels]))

    def commit(self) -> str:
        """The revision's commit: the cached one if the Hub is out of reach, and none for a path."""
        if not self.repository:
            return ""
        if (name := str(dataclasses.replace(self, path=Path()))) not in commits:
            commits[name] = self._snapshot(self.revision, allow_patterns=[]).name
        return commits[name]

    def fetch(self, patterns: Sequence[str]) -> Path:
        """This folder on this machine, with at least its files that match."""
        if not self.repository:
            return self.path
        return self._snapshot(self.commit(), **self._filters(patterns)) / self.path

    def missing_bytes(self, patterns: Sequence[str]) -> int:
        """What `fetch` would download. The client's own dry run makes a request for each file."""
        if not self.repository:
            return 0
        from huggingface_hub import errors, get_cached_repo_tree, utils

        snapshot = self._snapshot(self.commit(), allow_patterns=[])  # This caches the listing.
        try:
            listing = get_cached_repo_tree(
                self.repository, repo_type=self._type, revision=snapshot.name
            )
        except errors.CachedRepoTreeNotFoundError:
            return 0  # Offline, with files that another program cached: `fetch` takes those.
        wanted = utils.filter_repo_objects(listing, key=lambda f: f.path, **self._filters(patterns))
        return sum(file.size for file in wanted if not (snapshot / file.path).exists())

    @property
    def _type(self) -> str:
        return "dataset" if self.dataset else "model"

    def _filters(self, patterns: Sequence[str]) -> dict[str, Any]:
        inside = Path(glob.escape(self.path.as_posix()))
        above = [folder / name for folder in (inside, *inside.parents) for name in _DESCRIPTIONS]
        # The client's `*` also matches a slash, so what lies deeper is ruled out by name.
        depth = max(len(Path(pattern).parts) for pattern in patterns)
        deeper = inside.joinpath(*["*"] * (depth + 1))
        allowed = [path.as_posix() for path in (*(inside / p for p in patterns), *above)]
        return {"allow_patterns": allowed, "ignore_patterns": [deeper.as_posix()]}

    def _snapshot(self, revision: str, **filters: Any) -> Path:
        from huggingface_hub import snapshot_download

        try:
            folder = snapshot_download(
                self.repository,
                repo_type=self._type,
                revision=revision or None,
                tqdm_class=_DelayedBar,  # type: ignore[arg-type]
                **filters,
            )
        except Exception as error:  # The client's errors come from three unrelated families.
            raise HubError(
                f"{str(self).removeprefix('hf://')} is no local path, and the Hub did not give it: "
                f"{first_line(error.__cause__ or error)}"
            ) from error
        return Path(folder)
