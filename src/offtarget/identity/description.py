"""A value as JSON that holds all that it does, and nothing of the process that made it.

- Data goes by value, and a `Path` by its content. A tuple is as a list, and a dict has no order.
- A user's function goes by its code and all that this refers to, but for its state (`state.py`).
- A user's object goes by its class's code and its attributes.
- An installed function, ours included, goes by its name, defaults and closure. So does one that
  has a `version` attribute, with that version.
- One of our objects goes by its dataclass fields, or else by its public attributes.
- Any other installed object, such as an API client or a lock, goes by its class's name alone.
- An object with a method `identity()` goes by what that returns.
"""

import argparse
import dataclasses
import datetime
import enum
import functools
import importlib
import json
import numbers
import operator
import re
import string
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from offtarget.identity import bytecode, contents
from offtarget.identity.packages import is_ours, is_users, is_users_module, module_of
from offtarget.identity.state import (
    ABSENT,
    State,
    cells_of,
    closure_of,
    defaults_of,
    stored_attribute,
)

_JSON = {str, int, float, bool, type(None)}
_SAID_BY_REPR = (
    *(numbers.Number, range, slice, PurePath, datetime.date, datetime.time, datetime.timedelta),
    *(operator.itemgetter, operator.attrgetter, operator.methodcaller, np.dtype, np.ufunc),
)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace, string.Template)
_BUILT_IN_METHODS = (types.BuiltinFunctionType, types.MethodWrapperType)


class Describer:
    """Data is described where it occurs. Functions, classes and objects can refer to each other in
    circles, so each gets a number there, and is described once afterwards.

    While `searching`, it only follows what can run, and notes in `state` what that changes.
    """

    def __init__(self, state: State, searching: bool) -> None:
        self.state, self.searching = state, searching
        self._numbered: list[object] = []
        self._numbers: dict[int, int] = {}
        self._enclosing: list[int] = []
        self._inside_code = False

    def whole(self, value: object) -> list[object]:
        found = [self.of(value)]
        self._inside_code = True
        for each in self._numbered:  # It grows meanwhile.
            found.append(self._code_or_object(each))
        return found

    def of(self, value: Any) -> object:
        if type(value) in _JSON:
            return value
        if self.state.holds(value):
            return {"state": None}
        if id(value) in self._enclosing:
            return {"enclosing": self._enclosing.index(id(value))}
        self._enclosing.append(id(value))
        found = self._data(value)
        self._enclosing.pop()
        if found is ABSENT:
            return self._number(value)
        # A user's subclass of a container or of a number brings code too.
        if type(value) not in (list, tuple, dict) and is_users(type(value)):
            return {"data": found, "object": None if _stand_in(value) else self._number(value)}
        return found

    def _number(self, value: object) -> object:
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self._numbered)
            self._numbered.append(value)
        return {"number": self._numbers[id(value)]}

    def _data(self, value: Any) -> object:
        """ABSENT for code, and for an object that is more than data."""
        if stand_in := _stand_in(value):
            kind = None if is_users(stand_in) else self.of(type(value))
            return {"identity": [kind, self.of(stand_in(value))]}
        if isinstance(value, list | tuple | deque):
            is_flat = set(map(type, value)) <= _JSON
            return list(value) if is_flat else [self.of(each) for each in value]
        if isinstance(value, dict | types.MappingProxyType):
            return {"dict": self._unordered(value.items())}
        if isinstance(value, set | frozenset):
            return {"set": self._unordered((each, None) for each in value)}
        if isinstance(value, enum.Enum):
            return {"member": [self.of(type(value)), value.name, self.of(value.value)]}
        if isinstance(value, np.generic) and not isinstance(value.item(), np.generic):
            return self.of(value.item())
        if isinstance(value, str):
            return str.__str__(value)
        if isinstance(value, bytes | bytearray):
            return {"bytes": contents.of_bytes(value)}
        if isinstance(value, re.Pattern):
            return {"pattern": self.of([value.pattern, value.flags])}
        if isinstance(value, Path):
            return self._path(value)
        if isinstance(value, _SAID_BY_REPR):
            return {"repr": repr(value)}
        if dataclasses.is_dataclass(value) and not (isinstance(value, type) or is_users(value)):
            fields = [f.name for f in dataclasses.fields(value) if f.init and f.compare]
            return {_name(type(value)): self.of({f: getattr(value, f, None) for f in fields})}
        return self._array(value)

    def _unordered(self, items: Iterable[tuple[object, object]]) -> list[object]:
        # Sorted first so that numbers are given in one order, and then by what was found.
        pairs = sorted(items, key=lambda pair: re.sub(r" at 0x\w+", "", repr(pair[0])))
        found = [[self.of(key), self.of(value)] for key, value in pairs]
        return [*sorted(found, key=lambda pair: json.dumps(pair[0]))]

    def _array(self, value: Any) -> object:
        if contents.is_a(value, "pandas", "DataFrame"):
            return {"table": self.of([value.columns.tolist(), [v for _, v in value.items()]])}
        if contents.is_a(value, "pandas", "Series"):
            return {"column": self.of([value.index.tolist(), value.tolist()])}
        if isinstance(value, np.ndarray) and value.dtype.kind in "OT":
            return {"array": self.of(value.tolist())}
        if isinstance(value, np.ndarray):
            return {"array": None if self.searching else contents.of_array(value)}
        if contents.is_a(value, "torch", "Tensor"):
            return {"tensor": None if self.searching else contents.of_tensor(value)}
        if contents.is_a(value, "torch.nn", "Module") and not is_users(value):
            weights = None if self.searching else contents.of_weights(value.state_dict())
            return {_name(type(value)): weights}
        return ABSENT

    def _path(self, path: Path) -> object:
        if self.searching:
            return None
        # A folder that code names is often the project's, with the results inside it.
        if path.is_file() or (path.is_dir() and not self._inside_code):
            return {"content": contents.of_path(path)}
        path = path.resolve()
        roots = [*sorted(self.state.source_folders, reverse=True), Path.cwd()]
        inside = (path.relative_to(root) for root in roots if path.is_relative_to(root))
        return {"path": next(inside, path).as_posix()}

    def _code_or_object(self, value: Any) -> object:
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, types.ModuleType):
            if not is_users(value):
                return value.__name__
            return self._attributes(value, _without_dunders(vars(value)))
        if isinstance(value, functools.partial):
            self._note_call(value.func, value.args, value.keywords)
            version = self._version(value)
            return self.of(["partial", value.func, value.args, value.keywords, version])
        if isinstance(value, types.MethodType):
            self._note_call(value.__func__, [value.__self__], {})
            return self.of(["method", value.__func__, value.__self__])
        if isinstance(value, _BUILT_IN_METHODS):
            return self.of([value.__qualname__, value.__self__])
        if isinstance(value, types.MethodDescriptorType):
            return value.__qualname__
        if is_users(value) or is_ours(value) or isinstance(value, _NAMESPACES):
            return self._object(value)
        return self.of([_name(type(value)), _functions_in(value), self._version(value)])

    def _version(self, value: object) -> str | None:
        version = stored_attribute(value, "version") if callable(value) else ABSENT
        if not isinstance(version, str | int | float) or version == "":
            return None
        self.state.has_version = True
        return str(version)

    def _note_call(self, function: Any, arguments: Iterable[object], named: Mapping) -> None:
        """Note what a function changes in the arguments that are bound to it."""
        if self.searching and isinstance(function, types.FunctionType):
            positional = function.__code__.co_varnames[: function.__code__.co_argcount]
            self.state.note(function, dict(zip(positional, arguments, strict=False)) | dict(named))
        elif self.searching and (wrapped := _functions_in(function)):
            self._note_call(wrapped[0], arguments, named)

    def _function(self, function: types.FunctionType) -> object:
        code, version = function.__code__, self._version(function)
        if not (is_users(function) or is_ours(function)) and "__wrapped__" in vars(function):
            return self.of([code.co_qualname, vars(function)["__wrapped__"], version])
        self._note_call(function, (), {})
        found: dict[str, object] = {"defaults": self.of(defaults_of(function))}
        follows_code = is_users(function) and version is None
        if follows_code:
            if isinstance(file := function.__globals__.get("__file__"), str):
                self.state.source_folders.add(Path(file).resolve().parent)
            found["attributes"] = self._attributes(function, _without_dunders(vars(function)))
            found["imports"] = self._imports(function)
        elif is_users(function):
            found |= {"name": function.__name__, "version": version}
        else:
            found |= {"name": f"{module_of(function)}.{code.co_qualname}", "version": version}
        if follows_code or code.co_name == "<lambda>":  # A lambda's name does not tell it apart.
            found["code"] = self.of(bytecode.operations(code))
        return found | {"refers to": self.of(self._references(function, follows_code))}

    def _references(self, function: types.FunctionType, with_globals: bool) -> dict[str, object]:
        """The values that the code reads, by how it writes them. Of `helper.score` or
        `options.bonus`, that is the one attribute, so a change to another changes nothing."""
        cells, closure, found = cells_of(function), closure_of(function), {}
        for use in bytecode.uses(function.__code__):
            if use.is_global and with_globals and not _is_dunder(use.name):
                owner: object = function.__globals__
                value = function.__globals__.get(use.name, ABSENT)
            elif not use.is_global and use.name in closure:
                owner, value = cells[use.name], closure[use.name]
            else:
                continue
            path = [use.name]
            for name in use.attributes:
                if self.state.holds_variable(owner, path[-1]) or not self._opens(value):
                    break
                inner = stored_attribute(value, name)
                if inner is ABSENT and not self.state.holds_variable(value, name):
                    break
                owner, value, path = value, inner, [*path, name]
            if value is not ABSENT and not self.state.holds_variable(owner, path[-1]):
                found[".".join(path)] = value
        return found

    def _opens(self, value: object) -> bool:
        """Whether one attribute of `value` can stand for itself, apart from the others."""
        if self.state.holds(value) or is_users(_stand_in(value) or object):
            return False
        if isinstance(value, type | types.ModuleType | types.FunctionType):
            return is_users(value)
        return is_users(value) or is_ours(value) or isinstance(value, _NAMESPACES)

    def _imports(self, function: types.FunctionType) -> object:
        """What the function takes from those of the user's modules that it imports as it runs."""
        names, found = bytecode.names(function.__code__), {}
        for name in bytecode.imports(function.__code__):
            if name.startswith(".") or is_users_module(name):
                try:
                    module = importlib.import_module(name, function.__globals__.get("__package__"))
                except ImportError:  # It may be a module's member, or optional.
                    continue
                named = {key: value for key, value in vars(module).items() if key in names}
                found[name] = self._attributes(module, _without_dunders(named))
        return found

    def _class(self, kind: type) -> object:
        if not is_users(kind):
            return _name(kind)
        members = {
            name: member
            for name, member in vars(kind).items()
            if _functions_in(member) or not _is_dunder(name)
        }
        if self.searching:
            members = {
                name: member
                for name, member in members.items()
                if self.state.runs(kind, name) or not _functions_in(member)
            }
            for member in members.values():
                if isinstance(member, classmethod):
                    self._note_call(member, [kind], {})
        return [kind.__name__, self.of(kind.__bases__), self._attributes(kind, members)]

    def _object(self, value: Any) -> object:
        kind, attributes = type(value), _attributes_of(value)
        if is_users(kind):
            for name, method in _users_members(kind):
                if self.state.runs(kind, name) and not isinstance(method, staticmethod):
                    self._note_call(method, [value], {})
        else:
            attributes = {name: each for name, each in attributes.items() if name[0] != "_"}
        version = self._version(value)
        described_kind = self.of(kind) if version is None else [kind.__name__, version]
        return [described_kind, self._attributes(value, attributes)]

    def _attributes(self, owner: object, found: Mapping[str, object]) -> object:
        return self.of({k: v for k, v in found.items() if not self.state.holds_variable(owner, k)})


def _stand_in(value: object) -> Any:
    """The value's method `identity()`, if it has one."""
    method = getattr(type(value), "identity", None)
    is_method = isinstance(method, types.FunctionType) and method.__code__.co_argcount == 1
    return method if is_method else None


def _name(kind: type) -> str:
    """Without the modules inside its package, which a release may rearrange."""
    return f"{module_of(kind).partition('.')[0]}.{kind.__qualname__}"


def _is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _without_dunders(members: Mapping[str, object]) -> dict[str, object]:
    return {name: member for name, member in members.items() if not _is_dunder(name)}


def _functions_in(member: object) -> list[Any]:
    """The function that a class's member is, or that a property or a cache wraps."""
    if isinstance(member, types.FunctionType):
        return [member]
    names = ("fget", "fset", "func", "pyfunc", "__wrapped__")
    inner = (stored_attribute(member, name) for name in names)
    return [each for each in inner if each is not ABSENT and callable(each)]


def _users_members(kind: type) -> Iterator[tuple[str, object]]:
    for base in filter(is_users, kind.__mro__):
        yield from vars(base).items()


def _attributes_of(value: Any) -> dict[str, object]:
    """Those in its `__dict__` and its slots, but for what a cached property has filled in, and for
    the working fields of an installed dataclass that it extends."""
    kind, held = type(value), object.__getstate__(value)
    parts: Any = held if isinstance(held, tuple) else [held]
    installed = [b for b in kind.__mro__ if dataclasses.is_dataclass(b) and not is_users(b)]
    working = {
        f.name for b in installed for f in dataclasses.fields(b) if not (f.init and f.compare)
    }
    return {
        name: attribute
        for part in parts
        for name, attribute in (part or {}).items()
        if name not in working
        and not isinstance(getattr(kind, name, None), functools.cached_property)
    }
