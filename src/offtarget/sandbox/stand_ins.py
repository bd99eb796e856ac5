"""Stand-ins, in the judge's process, for objects whose class only the answer has.

A test may read such an object: its attributes, truth, items and text come from the answer's
process. But comparisons, arithmetic and `in` never go there, since they would show the answer an
expected value and let it say whether it was met.
"""

import types
from collections.abc import Callable
from typing import Any

from offtarget.sandbox import kinds

# A subclass of a standard type takes all else from the copy of its data.
_ALWAYS_ASKED = {"__repr__", "__str__", "__call__", "__missing__"}
_ASKED = _ALWAYS_ASKED | {
    *("__bool__", "__int__", "__float__", "__index__", "__abs__", "__neg__"),
    *("__len__", "__iter__", "__next__", "__reversed__", "__getitem__"),
}
# Types that cannot be copied, but that a test may name in `isinstance`.
_CLAIMED = {
    cls.__name__: cls for cls in (types.GeneratorType, types.FunctionType, map, filter, zip)
}


class StandIns:
    """`ask(operation, *arguments)` has the answer's process do something.

    `methods` are the names under which a test may call the answer's code, or None for any. They
    are those under which it calls the reference solution's, so that an object with a `startswith`
    that always says yes cannot pass for a text. `used` collects them.
    """

    def __init__(self, ask: Callable[..., Any], methods: list[str] | None) -> None:
        self._ask, self._methods = ask, methods
        self.used: set[str] = set()
        self._subclasses: dict[tuple[type, str, tuple[str, ...]], type] = {}
        self._lengths: dict[int, int] = {}

    @staticmethod
    def describe(cls: type, base: type) -> tuple[str, list[str]]:
        """For `subclass`: the class's name, and what it defines that `base` does not decide."""
        defined = {name for each in cls.__mro__ if each not in base.__mro__ for name in vars(each)}
        asked = _ASKED if kinds.kind_of(base) is object else _ALWAYS_ASKED
        overridden = {name for name in defined if not name.startswith("__") and hasattr(base, name)}
        return cls.__name__, sorted(defined & asked | overridden)

    def subclass(self, base: type, name: str, defined: list[str]) -> type:
        """The class of the stand-ins for one of the answer's classes."""
        key = base, name, tuple(defined)
        if key not in self._subclasses:
            self._subclasses[key] = type(name, (base,), self._members(base, name, defined))
        return self._subclasses[key]

    def admits(self, name: str, value: Any) -> bool:
        """Whether a test may find this value as an attribute of an object from the answer."""
        if not callable(value):
            return True
        self.used.add(name)
        return self._allows(name)

    def forget_lengths(self) -> None:
        """After a call, which may have changed any collection."""
        self._lengths.clear()

    def _allows(self, name: str) -> bool:
        return self._methods is None or name in self._methods

    def _members(self, base: type, class_name: str, defined: list[str]) -> dict[str, Any]:
        members: dict[str, Any] = {"__getattr__": lambda item, name: self._attribute(item, name)}
        asked = _ASKED if kinds.kind_of(base) is object else _ALWAYS_ASKED
        for name in defined:
            if name in asked:
                members[name] = self._special_method(name)
            elif not name.startswith("__") and self._allows(name):
                members[name] = self._override(name)
        asked_of_a_collection = members.keys() & {"__len__", "__iter__", "__getitem__"}
        if asked_of_a_collection and ("__len__" in members or hasattr(base, "__len__")):
            members["__len__"] = lambda item: self._length(item)
            members["__iter__"] = lambda item: iter(self._items(item))
            members["__contains__"] = lambda item, part: part in self._items(item)
        if base is object and class_name in _CLAIMED:
            members["__class__"] = _CLAIMED[class_name]
        return members

    def _attribute(self, item: Any, name: str) -> Any:
        value = self._ask("attribute", item, name)
        if not self.admits(name, value):
            raise AttributeError(name)
        return value

    def _override(self, name: str) -> property:
        def read(item: Any) -> Any:
            self.used.add(name)
            return self._ask("attribute", item, name)

        return property(read)

    def _special_method(self, name: str) -> Callable[..., Any]:
        def method(item: Any, /, *arguments: Any, **keywords: Any) -> Any:
            if name in ("__call__", "__next__"):
                self.forget_lengths()
            return self._ask("method", item, name, arguments, keywords or None)

        return method

    def _length(self, collection: Any) -> int:
        if id(collection) not in self._lengths:
            self._lengths[id(collection)] = self._ask("length", collection)
        return self._lengths[id(collection)]

    def _items(self, collection: Any) -> list[Any]:
        """With the right length and no items, a collection would match anything under `zip`."""
        length, items = self._length(collection), list(self._ask("items", collection))
        if len(items) != length:
            raise ValueError("the collection's length is not the number of its items")
        return items
