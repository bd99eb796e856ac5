"""Values as plain data, so that none of a program's behaviour leaves its process.

A subclass of a standard type of value travels as that type. Any other object travels as its class's
name and attributes, and becomes an object again only where the reader has a class of that name.
"""

import array
import datetime
import json
from collections import UserList, UserString, deque
from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping, ValuesView
from decimal import Decimal
from fractions import Fraction
from operator import attrgetter
from types import MemberDescriptorType
from typing import Any


def _spread(make: Callable[..., Any]) -> Callable[[list[Any]], Any]:
    return lambda parts: make(*parts)


def _parts(*names: str) -> Callable[[Any], list[Any]]:
    return lambda item: list(attrgetter(*names)(item))


def _by_iso(kind: Any) -> tuple[Any, Callable[[Any], Any], Callable[[Any], Any]]:
    return kind, kind.isoformat, kind.fromisoformat


# For each name: the types that it covers, how one is taken apart, and how it is made again.
_KINDS: dict[str, tuple[Any, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "dict": (Mapping, lambda item: [list(pair) for pair in item.items()], dict),
    "bytes": (bytes | bytearray, lambda item: item.hex(), bytes.fromhex),
    "keys": (KeysView, list, lambda parts: dict.fromkeys(parts).keys()),
    "items": (ItemsView, list, lambda parts: dict(parts).items()),
    "values": (ValuesView, list, lambda parts: dict(enumerate(parts)).values()),
    **{kind.__name__: (kind, list, kind) for kind in (tuple, set, frozenset, deque)},
    "list": (UserList, list, list),
    "iterator": ((), list, iter),
    "str": (UserString, str, str),
    "array": (array.array, lambda item: [item.typecode, list(item)], _spread(array.array)),
    "range": (range, _parts("start", "stop", "step"), _spread(range)),
    "complex": (complex, _parts("real", "imag"), _spread(complex)),
    "fraction": (Fraction, _parts("numerator", "denominator"), lambda p: Fraction(p[0], int(p[1]))),
    "decimal": (Decimal, Decimal.__str__, Decimal),
    "timedelta": (
        datetime.timedelta,
        _parts("days", "seconds", "microseconds"),
        _spread(datetime.timedelta),
    ),
    **{kind.__name__: _by_iso(kind) for kind in (datetime.datetime, datetime.date, datetime.time)},
}


class Opaque:
    """An object that the reader does not know. It equals nothing but itself."""

    def __bool__(self) -> bool:
        return False


def _slots(kind: type) -> list[str]:
    own = (vars(each) for each in kind.__mro__ if "__slots__" in vars(each))
    return [name for each in own for name in each if isinstance(each[name], MemberDescriptorType)]


def dumps(value: Any) -> str:
    # Objects go into a flat table, so that a long linked list or a cycle needs no recursion.
    objects: list[Any] = []
    places: dict[int, int] = {}

    def encode(item: Any) -> Any:
        if item is None or isinstance(item, int | float | str):
            return item
        if isinstance(item, list):
            return [encode(part) for part in item]
        for name, (kind, take_apart, _) in _KINDS.items():
            if isinstance(item, kind):
                return {name: encode(take_apart(item))}
        # A generator, a map and their like; a class of the program's own keeps its attributes.
        if isinstance(item, Iterator) and type(item).__module__ in ("builtins", "itertools"):
            return {"iterator": encode(list(item))}
        if places.setdefault(id(item), len(objects)) == len(objects):
            objects.append(item)
        return {"object": places[id(item)]}

    root, table = encode(value), []
    for item in objects:  # Grows while it is read.
        slots = {name: getattr(item, name) for name in _slots(type(item)) if hasattr(item, name)}
        attributes = getattr(item, "__dict__", {}) | slots
        table.append([type(item).__name__, {key: encode(v) for key, v in attributes.items()}])
    return json.dumps([root, table])


def loads(text: str | bytes, classes: Mapping[str, Any] | None = None) -> Any:
    """The value, or a ValueError: the text may be anything that a program chose to write."""

    def decode(item: Any) -> Any:
        if isinstance(item, list):
            return [decode(part) for part in item]
        if not isinstance(item, dict):
            return item
        [(name, content)] = item.items()
        return objects[content] if name == "object" else _KINDS[name][2](decode(content))

    try:
        root, table = json.loads(text)
        objects = [object.__new__((classes or {}).get(name, Opaque)) for name, _ in table]
        for made, (_, attributes) in zip(objects, table, strict=True):
            slots = _slots(type(made))
            for key, part in attributes.items():
                if key in slots:
                    object.__setattr__(made, key, decode(part))
                else:
                    vars(made)[key] = decode(part)
        return decode(root)
    except (TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        raise ValueError("not plain data") from error
