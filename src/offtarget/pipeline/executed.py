"""Where an executed notebook is written: over one of ours, and never over a user's work.

Each carries a hash of its cells' text, which no longer fits once somebody has edited it.
"""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from offtarget.errors import OfftargetError
from offtarget.records import files

_STAMP = "offtarget_cells"
# Of the cells that papermill adds to a notebook that fails.
_ERROR_TAG = "papermill-error-cell-tag"


def _hash_of(notebook: Mapping[str, Any]) -> str:
    cells = [c for c in notebook["cells"] if _ERROR_TAG not in c["metadata"].get("tags", ())]
    return files.hash_value(["".join(cell["source"]) for cell in cells])


def stamp(notebook: Mapping[str, Any]) -> None:
    notebook["metadata"][_STAMP] = _hash_of(notebook)


def _is_free(path: Path) -> bool:
    # A kill in the middle of papermill's write leaves an empty file.
    if not path.exists() or not path.stat().st_size:
        return True
    try:
        notebook = files.read_json(path)
        return notebook["metadata"][_STAMP] == _hash_of(notebook)
    except (OfftargetError, LookupError, TypeError, AttributeError):
        return False


def free_path(path: Path) -> Path:
    """`path`, or if a user's notebook is there, the first free one of `<name>.2.ipynb` and on."""
    numbered = (path.with_suffix(f".{number}.ipynb") for number in itertools.count(2))
    return next(filter(_is_free, itertools.chain([path], numbered)))
