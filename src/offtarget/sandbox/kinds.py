"""The standard library's types that can be copied to another process, and how each is copied.

A copy is always made by the type's own constructor, so it behaves as the standard library says,
whatever the sender claims. No type here has an instance that equals everything.
"""

import array
import builtins
import collections
import datetime
import functools
import gc
import importlib
import itertools
import re
import types
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any

Arguments = Callable[[Any], list[Any]]


def label(cls: type) -> str:
    """The name by which both processes know a class."""
    return f"{str(cls.__module__).partition('.')[0]}.{cls.__name__}"


def _fields(names: str) -> Arguments:
    return lambda item: [getattr(item, name) for name in names.split()]


# Immutable types, with the arguments that make a value again. These call the type's own methods,
# which a subclass cannot override.
IMMUTABLE: dict[type, Arguments] = {
    int: lambda item: [int.__int__(item)],
    float: lambda item: [float.hex(item) if float.__ne__(item, item) else float.__float__(item)],
    str: lambda item: [str.__str__(item)],
    bytes: lambda item: [bytes.__bytes__(item)],
    tuple: lambda item: [tuple(tuple.__iter__(item))],
    frozenset: lambda item: [tuple(frozenset.__iter__(item))],
    complex: _fields("real imag"),
    range: _fields("start stop step"),
    slice: _fields("start stop step"),
    Fraction: _fields("numerator denominator"),
    Decimal: lambda item: [Decimal.__str__(item)],
    datetime.timedelta: _fields("days seconds microseconds"),
    datetime.timezone: lambda item: list(item.__getinitargs__()),
    datetime.date: _fields("year month day"),
    datetime.time: _fields("hour minute second microsecond tzinfo"),
    datetime.datetime: _fields("year month day hour minute second microsecond tzinfo"),
    types.MappingProxyType: gc.get_referents,
}
# Mutable containers, with the arguments that make an empty one.
CONTAINERS: dict[type, Arguments] = {
    list: lambda _: [],
    set: lambda _: [],
    bytearray: lambda _: [],
    dict: lambda _: [],
    collections.Counter: lambda _: [],
    collections.OrderedDict: lambda _: [],
    collections.defaultdict: _fields("default_factory"),
    collections.deque: lambda item: [(), item.maxlen],
    array.array: _fields("typecode"),
}
# Classes whose instances are nothing but their attributes, as those of the setup code are.
RECORDS = (
    collections.ChainMap,
    collections.UserDict,
    collections.UserList,
    collections.UserString,
    types.SimpleNamespace,
)
_EXCEPTIONS = [
    cls
    for cls in vars(builtins).values()
    if isinstance(cls, type) and issubclass(cls, BaseException)
]
CLASSES: dict[str, type] = {
    label(cls): cls
    for cls in (*IMMUTABLE, *CONTAINERS, *RECORDS, *_EXCEPTIONS, Mapping, bool, object)
}


def kind_of(cls: type) -> Any:
    """The standard type that holds the data of this class's instances, or else `object`."""
    kinds = (*IMMUTABLE, *CONTAINERS, BaseException, types.SimpleNamespace, object)
    return next(base for base in cls.__mro__ if base in kinds)


def arguments(kind: type, item: Any) -> list[Any]:
    """What `make` needs in order to make `item` again, short of its contents and attributes."""
    if kind is BaseException:
        return list(item.args)
    take_apart = IMMUTABLE.get(kind) or CONTAINERS.get(kind)
    return take_apart(item) if take_apart else []


def make(cls: type, values: list[Any]) -> Any:
    """An instance of `cls`, made by its standard type without running the class's constructor."""
    kind = kind_of(cls)
    if kind is BaseException:
        kind = next(base for base in cls.__mro__ if base in _EXCEPTIONS)
    made = kind.__new__(cls, *values)
    if kind in CONTAINERS or kind in _EXCEPTIONS:
        kind.__init__(made, *values)
    return made


def contents(kind: Any, container: Any) -> Iterable[Any]:
    """A container's items, or a dictionary's keys and values in turn."""
    if issubclass(kind, dict):
        return itertools.chain.from_iterable(kind.items(container))
    return kind.__iter__(container)


def fill(kind: Any, container: Any, parts: list[Any]) -> None:
    """Give a container these `contents`, in place of what it holds."""
    if kind is array.array:
        kind.__delitem__(container, slice(None))
    else:
        kind.clear(container)
    if issubclass(kind, dict):
        for key, value in zip(parts[::2], parts[1::2], strict=True):
            kind.__setitem__(container, key, value)
    elif kind is set:
        kind.update(container, parts)
    else:
        kind.extend(container, parts)


def _match(pattern: re.Pattern[Any], text: Any, start: int, end: int, spans: Any) -> Any:
    """A match has no constructor, so the search is made again."""
    ways = pattern.search, pattern.match, pattern.fullmatch
    found = itertools.chain(
        (way(text, start, end) for way in ways), pattern.finditer(text, start, end)
    )
    return next(match for match in found if match and match.regs == spans)


def _from_text(name: str, text: str) -> Any:
    module, _, class_name = name.partition(".")
    return getattr(importlib.import_module(module), class_name)(text)


_WRITTEN_AS_TEXT = [
    "uuid.UUID",
    *(f"pathlib.{name}Path" for name in ("Posix", "PurePosix", "PureWindows")),
    *(f"ipaddress.IPv{n}{name}" for n in (4, 6) for name in ("Address", "Network", "Interface")),
]
# Other values, by the label of their exact type: their arguments, and the function that takes them.
OTHERS: dict[str, tuple[Arguments, Callable[..., Any]]] = {
    "re.Pattern": (_fields("pattern flags"), re.compile),
    "re.Match": (_fields("re string pos endpos regs"), _match),
    "builtins.ellipsis": (lambda _: [], lambda: ...),
    "builtins.memoryview": (lambda item: [item.tobytes()], memoryview),
    # A view's one referent is its dictionary, which it goes on following.
    **{
        f"builtins.{prefix}_{view}": (gc.get_referents, getattr(mapping, view))
        for prefix, mapping in (("dict", dict), ("odict", collections.OrderedDict))
        for view in ("keys", "values", "items")
    },
    **{
        f"collections.{view.__name__}": (_fields("_mapping"), view)
        for view in (
            collections.abc.KeysView,
            collections.abc.ValuesView,
            collections.abc.ItemsView,
        )
    },
    **{
        name: (lambda item: [str(item)], functools.partial(_from_text, name))
        for name in _WRITTEN_AS_TEXT
    },
}
