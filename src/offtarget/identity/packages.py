"""Whose code something is: the user's, which is hashed, or a package's, which is only named."""

import functools
import importlib.metadata
import importlib.util
import sys
import sysconfig
from pathlib import Path
from types import FunctionType, ModuleType

STUDIES = "offtarget.studies"
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


def module_of(value: object) -> str:
    """The name of a module, or of the one that defines a function, a class or an object's class."""
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, FunctionType):  # A decorator copies `__module__` from what it wraps.
        return value.__globals__.get("__name__") or "__main__"
    return str((value if isinstance(value, type) else type(value)).__module__)


def is_ours(value: object) -> bool:
    return module_of(value).partition(".")[0] == "offtarget"


def is_users(value: object) -> bool:
    return is_users_module(module_of(value))


def is_users_module(name: str) -> bool:
    """A package that is installed as editable, or that registers a study, is the user's too."""
    package = name.partition(".")[0]
    if package == "offtarget":
        return False
    if package == "__main__" or package in _packages_with_studies():
        return True
    if package in sys.modules:
        spec = getattr(sys.modules[package], "__spec__", None)
    else:
        spec = importlib.util.find_spec(package) if package.isidentifier() else None
    if spec is None:  # Such as a study's file, which is executed and not imported.
        return True
    if spec.origin in ("built-in", "frozen"):
        return False
    places = [spec.origin] if spec.origin else spec.submodule_search_locations or []
    return not any(map(is_installed, places))


@functools.cache
def is_installed(place: str) -> bool:
    path = Path(place)
    in_environment = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return in_environment or path.is_relative_to(_STANDARD_LIBRARY)


@functools.cache
def _packages_with_studies() -> set[str]:
    entries = importlib.metadata.entry_points(group=STUDIES)
    return {entry.module.partition(".")[0] for entry in entries}
