"""From a local path, a Hub reference or a pinned address to checked files on this machine."""

import base64
import glob
import hashlib
import http.client
import os
import re
import urllib.parse
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from offtarget import addresses
from offtarget.errors import OfftargetError, first_line
from offtarget.records import files, manifests
from offtarget.records.hub import Source
from offtarget.settings import MINIATURE

# Weights only as safetensors: nothing is unpickled.
MODEL_FILES = ("*.json", "*.safetensors", "*.jinja", "*.txt", "*.model")
# An adapter needs the first two. The others hold the chat template that it was trained with.
ADAPTER_FILES = (
    *("adapter_config.json", "adapter_model.safetensors"),
    *("chat_template.jinja", "tokenizer_config.json", "tokenizer.json"),
)
Kind = Literal["model", "adapter", "file"]


def model_folder(model: str, revision: str = "") -> Path:
    """A local folder as it is, or a Hub model's files, downloaded once."""
    if model == MINIATURE:
        raise OfftargetError(
            "a miniature is trained by its study: set model to a folder or a Hub name, "
            "such as the folder that Experiment.prepare() returns"
        )
    source = Source.parse(model, revision)
    return _folder(source, "model", MODEL_FILES, ["config.json", "*.safetensors"])


def config_folder(model: str, revision: str = "") -> Path:
    """Like `model_folder`, where the model's shape is enough."""
    return _folder(Source.parse(model, revision), "model", ["config.json"], ["config.json"])


def adapter_folder(reference: str) -> Path:
    return _folder(Source.parse(reference), "adapter", ADAPTER_FILES, ADAPTER_FILES[:2])


def adapter_config(reference: str) -> Path:
    """An adapter's configuration, without fetching its weights."""
    name = ADAPTER_FILES[0]
    return _folder(Source.parse(reference), "adapter", [name], [name]) / name


def resolved(reference: str, revision: str = "") -> str:
    """The commit that a Hub reference is read from. Any other reference has none."""
    return Source.parse(_split(reference)[0], revision).commit()


def _folder(source: Source, kind: Kind, wanted: Sequence[str], needed: Sequence[str]) -> Path:
    folder = source.fetch(wanted)
    if not folder.is_dir():
        raise OfftargetError(f"there is no {kind} folder at {source}")
    for pattern in needed:
        if not any(folder.glob(pattern)):
            raise OfftargetError(f"the {kind} folder {source} has no {pattern}")
    manifests.check(folder, wanted)
    return folder


def pinned_file(reference: str) -> Path:
    """A path, a Hub reference or an address. Any may end in `#sha256=...`, and an address must."""
    location, expected = _split(reference)
    if (source := _file_source(location)) is None:
        return _download(addresses.public(reference))
    name = [glob.escape(source.path.name)]
    path = source.up().fetch(name) / source.path.name if source.repository else source.path
    if not path.is_file():
        raise OfftargetError(f"there is no file at {source}")
    manifests.check(path.parent, name)
    if expected:
        _check(location, files.hash_file(path), expected)
    return path


def missing_bytes(kind: Kind, reference: str, revision: str = "") -> int | None:
    """How much of a reference has yet to be downloaded. None is an unknown amount."""
    if kind != "file":
        patterns = MODEL_FILES if kind == "model" else ADAPTER_FILES
        return Source.parse(reference, revision).missing_bytes(patterns)
    location, expected = _split(reference)
    if (source := _file_source(location)) is None:
        return 0 if _kept(location, expected).is_file() else None
    return source.up().missing_bytes([glob.escape(source.path.name)])


def _split(reference: str) -> tuple[str, str]:
    """Where a file is, and the hash that it must have, if one is given."""
    location, _, expected = addresses.public(reference).partition("#sha256=")
    return location, expected.lower()


def _file_source(location: str) -> Source | None:
    """None for an address that is not the Hub's."""
    source = Source.parse(location)
    if not source.repository:
        return None if location.startswith(("https://", "http://")) else source
    # Two names alone would be a whole repository, so they are a local path that does not exist.
    return source if source.path.name else Source(Path(location))


def _kept(address: str, expected: str) -> Path:
    if not re.fullmatch(r"[0-9a-f]{64}", expected):
        raise OfftargetError(f"{address} needs its hash: end the address with #sha256=...")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "offtarget" / expected


def _request(reference: str) -> urllib.request.Request:
    address, login = addresses.request_for(reference)
    request = urllib.request.Request(address)
    if login:
        user, _, password = urllib.parse.unquote(login).partition(":")
        credentials = base64.b64encode(f"{user}:{password}".encode()).decode()
        # A redirect may lead to another host, which must not be told.
        request.add_unredirected_header("Authorization", f"Basic {credentials}")
    return request


def _download(reference: str) -> Path:
    address, expected = _split(reference)
    path = _kept(address, expected)
    if not path.is_file() or files.hash_file(path) != expected:
        try:
            with urllib.request.urlopen(_request(reference), timeout=60) as response:
                content = response.read()
        except (http.client.InvalidURL, ValueError):
            # These errors quote the query.
            raise OfftargetError(
                f"cannot download {address}: percent-encode its spaces and special characters"
            ) from None
        except (OSError, http.client.HTTPException) as error:
            raise OfftargetError(
                f"cannot download {address} ({first_line(error)}): give a local copy's path"
            ) from error
        _check(address, hashlib.sha256(content).hexdigest(), expected)
        files.write_bytes(path, content)
    return path


def _check(location: str, found: str, expected: str) -> None:
    if found != expected:
        raise OfftargetError(f"{location} has SHA-256 {found}, not the expected {expected}")
