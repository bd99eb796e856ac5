"""Letting a study's file import the modules beside it, as a script can."""

import importlib
import inspect
import sys
from pathlib import Path

# The folders that were put on the import path for a study's file.
_added: list[str] = []


def allow(folder: Path) -> None:
    """Make the modules in `folder` importable, and have them read afresh.

    They come after installed packages, so that a study named `random.py` breaks nothing. What was
    imported from a study's folder is forgotten: it may be edited since, or be another study's.
    """
    stale = [name for name in list(sys.modules) if _added and _found_in(name) in _added]
    for name in stale:
        del sys.modules[name]
    if str(folder) in _added or str(folder) not in sys.path:
        earlier = [each for each in _added if each != str(folder)]
        others = [each for each in sys.path if each not in _added]
        _added[:] = [str(folder), *earlier]
        sys.path[:] = [*others, *_added]
    importlib.invalidate_caches()


def _found_in(name: str) -> str:
    """The entry of the import path that a loaded module came from, or nothing."""
    spec = inspect.getattr_static(sys.modules[name], "__spec__", None)  # A lazy one stays unloaded.
    origin = getattr(spec, "origin", None)
    if not origin or name.partition(".")[0] in ("__main__", "offtarget"):
        return ""
    depth = name.count(".") + origin.endswith("__init__.py")
    parents = Path(origin).parents
    return str(parents[depth]) if depth < len(parents) else ""
