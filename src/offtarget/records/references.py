"""From a local path, a Hub reference or a pinned address to files on this machine."""

import hashlib
import os
import re
import urllib.request
from collections.abc import Sequence
from pathlib import Path

from offtarget.errors import OfftargetError, first_line
from offtarget.records import files

# Weights only as safetensors: nothing is unpickled.
MODEL_FILES = ("*.json", "*.safetensors", "*.jinja", "*.txt", "*.model")
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def model_folder(model: str, revision: str = "") -> Path:
    """A local folder as it is, or a Hub model's files, downloaded once."""
    return _holding(_fetch(model, revision, MODEL_FILES), "model", ["config.json", "*.safetensors"])


def config_folder(model: str) -> Path:
    """Like `model_folder`, where the model's shape is enough."""
    return _holding(_fetch(model, "", ["config.json"]), "model", ["config.json"])


def adapter_folder(reference: str) -> Path:
    return _holding(Path(reference).expanduser(), "adapter", ADAPTER_FILES)


def hash_adapter(reference: str) -> str:
    return files.hash_folder(adapter_folder(reference), ADAPTER_FILES)


def _holding(folder: Path, kind: str, patterns: Sequence[str]) -> Path:
    if not folder.is_dir():
        raise OfftargetError(f"there is no {kind} folder at {folder}")
    for pattern in patterns:
        if not any(folder.glob(pattern)):
            raise OfftargetError(f"the {kind} folder {folder} has no {pattern}")
    return folder


def _fetch(repository: str, revision: str, patterns: Sequence[str]) -> Path:
    local = Path(repository).expanduser()
    if local.exists() or not _REPOSITORY.fullmatch(repository):
        return local
    from huggingface_hub import snapshot_download

    try:
        return Path(
            snapshot_download(
                repository,
                revision=revision or None,
                allow_patterns=list(patterns),
                ignore_patterns=["*/*"],
            )
        )
    except Exception as error:  # The client's errors come from three unrelated families.
        raise OfftargetError(
            f"{repository} is no local folder, and the Hub did not give it: {first_line(error)}"
        ) from error


def pinned_file(reference: str) -> Path:
    """A path or an address, either of which may end in `#sha256=...`. An address must."""
    location, _, expected = reference.partition("#sha256=")
    expected = expected.lower()
    if not location.startswith(("https://", "http://")):
        path = Path(location).expanduser()
        if not path.is_file():
            raise OfftargetError(f"there is no file at {path}")
        if expected:
            _check(location, files.hash_file(path), expected)
        return path
    if not re.fullmatch(r"[0-9a-f]{64}", expected):
        raise OfftargetError(f"{location} needs its hash: end the address with #sha256=...")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "offtarget"
    path = cache / expected
    if not path.is_file() or files.hash_file(path) != expected:
        try:
            with urllib.request.urlopen(location, timeout=60) as response:
                content = response.read()
        except OSError as error:
            raise OfftargetError(
                f"cannot download {location} ({first_line(error)}): give a local copy's path"
            ) from error
        _check(location, hashlib.sha256(content).hexdigest(), expected)
        files.write_bytes(path, content)
    return path


def _check(location: str, found: str, expected: str) -> None:
    if found != expected:
        raise OfftargetError(f"{location} has SHA-256 {found}, not the expected {expected}")
