"""Values as plain data, so that none of a program's behaviour leaves its process.

A subclass of a built-in type travels as that type. Any other object travels as its class's name
and its attributes, and becomes an object again only where the reader has a class of that name.
"""

import json
from collections import deque
from collections.abc import Mapping
from typing import Any

_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset, "deque": deque}


class Opaque:
    """An object that the reader does not know. It equals nothing but itself."""

    def __bool__(self) -> bool:
        return False


def dumps(value: Any) -> str:
    # Objects go into a flat table, so that a long linked list or a cycle needs no recursion.
    objects: list[Any] = []
    places: dict[int, int] = {}

    def encode(item: Any) -> Any:
        if item is None or isinstance(item, int | float | str):
            return item
        if isinstance(item, list):
            return [encode(part) for part in item]
        if isinstance(item, dict):
            return {"dict": [[encode(key), encode(part)] for key, part in item.items()]}
        if isinstance(item, bytes):
            return {"bytes": item.hex()}
        for name, kind in _COLLECTIONS.items():
            if isinstance(item, kind):
                return {name: [encode(part) for part in item]}
        if places.setdefault(id(item), len(objects)) == len(objects):
            objects.append(item)
        return {"object": places[id(item)]}

    root, table = encode(value), []
    for item in objects:  # Grows while it is read.
        attributes = getattr(item, "__dict__", {})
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
        if name == "object":
            return objects[content]
        if name == "bytes":
            return bytes.fromhex(content)
        return (dict if name == "dict" else _COLLECTIONS[name])(decode(content))

    try:
        root, table = json.loads(text)
        objects = [object.__new__((classes or {}).get(name, Opaque)) for name, _ in table]
        for made, (_, attributes) in zip(objects, table, strict=True):
            vars(made).update({key: decode(part) for key, part in attributes.items()})
        return decode(root)
    except (TypeError, LookupError, AttributeError, RecursionError) as error:
        raise ValueError("not plain data") from error
