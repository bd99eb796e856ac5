"""Keeping the objects of two processes alike, as if they were in one.

Each process has a `Mirror`, and they take turns to write. A mutable object gets a number when it
first crosses, and keeps it. Later messages carry its changes, which are made in place, so `is`,
aliases and cycles mean the same on both sides. Only data crosses: no code does.
"""

import enum
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from types import MemberDescriptorType
from typing import Any

from offtarget.sandbox import kinds, plain
from offtarget.sandbox.stand_ins import StandIns

_ATOMS = (type(None), bool, int, float, str, bytes)


@dataclass
class _Entry:
    """A numbered object. `state` is its contents and attributes, as both sides last knew them."""

    item: Any
    kind: Any
    has_attributes: bool
    state: str = ""


class Mirror:
    """`classes` are those of the setup code, which both processes have run. `twins` are the values
    that it made, in the same order on both sides."""

    def __init__(self, classes: Iterable[type], twins: list[Any], stand_ins: StandIns) -> None:
        self._classes = kinds.CLASSES | {kinds.label(cls): cls for cls in classes}
        self._stand_ins = stand_ins
        self._entries: list[_Entry] = []
        self._numbers: dict[int, int] = {}
        self._introductions: list[Any] = []
        self._reached: set[int] = set()
        self._to_visit: list[int] = []
        # Immutable twins get numbers too, so that a test can ask whether it got that very object.
        for twin in (math.nan, *twins):
            if (
                type(twin) in (float, str, bytes, tuple, frozenset)
                and id(twin) not in self._numbers
            ):
                self._introduce(twin)
        self.dumps(None, twins)

    def dumps(self, value: Any, watched: Iterable[Any]) -> str:
        """One line with `value`, and the changes to all that it or a `watched` value holds."""
        self._reached, self._to_visit = set(), []
        encoded = self._encode(value)
        self._encode_all(watched)
        changes = []
        for number in self._to_visit:  # Grows while it is read, so a long chain needs no recursion.
            entry = self._entries[number]
            state = self._state(entry)
            text = json.dumps(state)
            if text != entry.state:
                entry.state = text
                changes.append([number, *state])
        introductions, self._introductions = self._introductions, []
        return json.dumps([encoded, introductions, changes])

    def loads(self, line: str | bytes) -> Any:
        """Apply the other side's changes, and give its value."""
        encoded, introductions, changes = json.loads(line)
        for label, description, arguments in introductions:
            base = self._classes[label]
            cls = self._stand_ins.subclass(base, *description) if description else base
            self._number(kinds.make(cls, self._decode_all(arguments)), base)
        # An object must be whole before a set or a dictionary hashes it.
        changes.reverse()
        changes.sort(key=lambda change: issubclass(self._entries[change[0]].kind, set | dict))
        for number, contents, attributes in changes:
            self._restore(self._entries[number], contents, attributes)
        for number, _, _ in changes:
            self._entries[number].state = json.dumps(self._state(self._entries[number]))
        return self._decode(encoded)

    def misses_changes_to(self, item: Any) -> bool:
        """Whether a twin has state that cannot be copied, as an iterator or an open file has."""
        if id(item) not in self._numbers or type(item) is object:
            return False
        entry = self._entries[self._numbers[id(item)]]
        return entry.kind is object and not entry.has_attributes

    def _encode(self, item: Any) -> Any:
        cls = type(item)
        if id(item) in self._numbers:
            return self._reference(self._numbers[id(item)])
        # A NaN gets a number: in a list it equals itself, and no other NaN.
        if cls in _ATOMS and item == item:
            return plain.encode(item)
        if cls is tuple:
            return self._encode_all(item)
        label = kinds.label(cls)
        if cls in kinds.IMMUTABLE and cls is not float:
            return {"value": [label, self._encode_all(kinds.arguments(cls, item))]}
        if label in kinds.OTHERS:
            return {"other": [label, self._encode_all(kinds.OTHERS[label][0](item))]}
        if issubclass(cls, enum.Enum) and label in self._classes:
            name = item.name if item.name in cls.__members__ else None
            return {"member": [label, name, None if name else self._encode(item.value)]}
        if issubclass(cls, type) and kinds.label(item) in self._classes:
            return {"class": kinds.label(item)}
        return self._reference(self._introduce(item))

    def _decode(self, encoded: Any) -> Any:
        match encoded:
            case list():
                return tuple(self._decode_all(encoded))
            case {"object": number}:
                return self._entries[number].item
            case {"value": [label, arguments]}:
                return kinds.make(kinds.CLASSES[label], self._decode_all(arguments))
            case {"other": [label, arguments]}:
                return kinds.OTHERS[label][1](*self._decode_all(arguments))
            case {"member": [label, name, value]}:
                cls: Any = self._classes[label]
                if not issubclass(cls, enum.Enum):
                    raise TypeError(f"{label} is no enumeration")
                return cls[name] if name else cls(self._decode(value))
            case {"class": label}:
                return self._classes[label]
        return plain.decode(encoded)

    def _encode_all(self, items: Iterable[Any]) -> list[Any]:
        return [self._encode(item) for item in items]

    def _decode_all(self, encoded: list[Any]) -> list[Any]:
        return [self._decode(part) for part in encoded]

    def _reference(self, number: int) -> dict[str, int]:
        if number not in self._reached:
            self._reached.add(number)
            self._to_visit.append(number)
        return {"object": number}

    def _introduce(self, item: Any) -> int:
        """Number an object. The other side makes it of the nearest class that both sides have."""
        cls = type(item)
        nearest = next(each for each in cls.__mro__ if kinds.label(each) in self._classes)
        base = self._classes[kinds.label(nearest)]
        description = None if nearest is cls else self._stand_ins.describe(cls, nearest)
        arguments = self._encode_all(kinds.arguments(kinds.kind_of(base), item))
        self._introductions.append([kinds.label(base), description, arguments])
        return self._number(item, base)

    def _number(self, item: Any, base: type) -> int:
        has_attributes = base in kinds.RECORDS or kinds.label(base) not in kinds.CLASSES
        self._numbers[id(item)] = len(self._entries)
        self._entries.append(_Entry(item, kinds.kind_of(base), has_attributes))
        return self._numbers[id(item)]

    def _state(self, entry: _Entry) -> tuple[list[Any], dict[str, Any]]:
        contents = []
        if entry.kind in kinds.CONTAINERS:
            contents = self._encode_all(kinds.contents(entry.kind, entry.item))
        elif entry.kind in (tuple, frozenset):
            # These never change, but what they hold may.
            self._encode_all(kinds.contents(entry.kind, entry.item))
        attributes = _attributes(entry.item) if entry.has_attributes else {}
        return contents, {name: self._encode(value) for name, value in attributes.items()}

    def _restore(self, entry: _Entry, contents: list[Any], attributes: dict[str, Any]) -> None:
        if entry.kind in kinds.CONTAINERS:
            kinds.fill(entry.kind, entry.item, self._decode_all(contents))
        if not entry.has_attributes:
            return
        before, slots = _attributes(entry.item), _slots(type(entry.item))
        for name in before.keys() - attributes.keys():
            object.__delattr__(entry.item, name)
        for name, encoded in attributes.items():
            value = self._decode(encoded)
            if value is not before.get(name) and not self._stand_ins.admits(name, value):
                continue
            if name in slots:
                slots[name].__set__(entry.item, value)
            elif type(entry.item).__dictoffset__:
                vars(entry.item)[name] = value


def _slots(cls: type) -> dict[str, Any]:
    return {
        name: member
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    }


def _attributes(item: Any) -> dict[str, Any]:
    found = dict(vars(item)) if type(item).__dictoffset__ else {}
    for name, member in _slots(type(item)).items():
        try:
            found[name] = member.__get__(item)
        except AttributeError:
            continue
    return found
