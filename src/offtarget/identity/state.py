"""What functions change as they run, such as a counter, a cache or a log.

That is their state and not their input, so no digest holds it. It is found from their code, and is
therefore the same before and after they have run.
"""

import contextlib
import functools
import inspect
from collections import deque
from collections.abc import Collection, Mapping
from pathlib import Path
from types import CellType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

from offtarget.identity import bytecode
from offtarget.identity.packages import is_users

ABSENT = object()
_MUTABLE = (list, dict, set, deque, bytearray, Path)
_CONSTRUCTORS = ("__init__", "__post_init__", "__new__", "__setstate__", "__init_subclass__")


class State:
    """`without` holds objects that the caller knows to change, or hashes in another way."""

    def __init__(self, without: Collection[object]) -> None:
        # By id, and kept here so that no other object can take one's id.
        self._objects = {id(each): each for each in without}
        self._variables: set[tuple[int, str]] = set()
        self._mentioned: set[str] = set()
        self.has_version = False
        # Of the source files that were met. A path inside one is named from there.
        self.source_folders: set[Path] = set()

    @property
    def size(self) -> int:
        return len(self._objects) + len(self._variables) + len(self._mentioned)

    def holds(self, value: object) -> bool:
        return id(value) in self._objects

    def holds_variable(self, owner: object, name: str) -> bool:
        """`owner` is an object, a module or its globals, or a closure's cell."""
        return _variable(owner, name) in self._variables

    def runs(self, kind: type, method: str) -> bool:
        """Whether scoring may call this method. What others set, such as `fit`, is an input."""
        if method in _CONSTRUCTORS:
            return False
        overrides = any(hasattr(base, method) for base in kind.__mro__ if not is_users(base))
        return overrides or method.startswith("__") or method in self._mentioned

    def note(self, function: FunctionType, given: Mapping[str, object]) -> None:
        """Add what a function changes. `given` holds those of its arguments that are known."""
        self._mentioned |= bytecode.names(function.__code__)
        cells = cells_of(function)
        variables = defaults_of(function) | closure_of(function) | dict(given)
        for use in bytecode.uses(function.__code__):
            scope = function.__globals__ if use.is_global else variables
            root = scope.get(use.name, ABSENT)
            if use.change == "mutated":
                target = _followed(root, use.attributes)
                if isinstance(target, _MUTABLE):
                    self._objects[id(target)] = target
            elif use.change == "assigned" and use.attributes:
                owner = _followed(root, use.attributes[:-1])
                if owner is not ABSENT:
                    self._variables.add(_variable(owner, use.attributes[-1]))
            elif use.change == "assigned":
                owner = function.__globals__ if use.is_global else cells[use.name]
                self._variables.add(_variable(owner, use.name))


def _variable(owner: object, name: str) -> tuple[int, str]:
    return id(vars(owner) if isinstance(owner, ModuleType) else owner), name


def _followed(value: object, attributes: tuple[str, ...]) -> object:
    for name in attributes:
        if value is not ABSENT:
            value = stored_attribute(value, name)
    return value


def stored_attribute(owner: object, name: str) -> Any:
    """An attribute that is simply stored. A method or a property is ABSENT, and no code is run."""
    if isinstance(inspect.getattr_static(type(owner), name, None), functools.cached_property):
        return ABSENT
    found = inspect.getattr_static(owner, name, ABSENT)
    if isinstance(found, MemberDescriptorType) and not isinstance(owner, type):
        return getattr(owner, name, ABSENT)
    in_a_class = isinstance(owner, type) or name not in getattr(owner, "__dict__", ())
    return ABSENT if in_a_class and hasattr(type(found), "__get__") else found


def cells_of(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def closure_of(function: FunctionType) -> dict[str, object]:
    found = {}
    for name, cell in cells_of(function).items():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            found[name] = cell.cell_contents
    return found


def defaults_of(function: FunctionType) -> dict[str, object]:
    positional = function.__code__.co_varnames[: function.__code__.co_argcount]
    last_first = zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False)
    return dict(last_first) | (function.__kwdefaults__ or {})
