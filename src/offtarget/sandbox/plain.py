"""Python's built-in data as JSON: the only thing that the grader's process reads from a program."""

import json
import re
from collections.abc import Callable
from typing import Any

# Python refuses to write or read a long integer in decimal, but not in hexadecimal.
_LONG = 1 << 2000
# JSON would join two lone surrogates into one character.
_SURROGATE = re.compile("[\ud800-\udfff]")
_MAKERS: dict[str, Callable[[Any], Any]] = {
    "int": lambda digits: int(digits, 16),
    "str": lambda digits: bytes.fromhex(digits).decode(errors="surrogatepass"),
    "bytes": bytes.fromhex,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "dict": dict,
}


class NotPlainError(Exception):
    """The program's value held an object of another type, or of a subclass."""


class Snapshot:
    """A value as it is now, whatever the program does to it later."""

    def __init__(self, value: Any) -> None:
        self.encoded = encode(value)


def encode(item: Any) -> Any:
    kind = type(item)
    if kind is int:
        return item if abs(item) < _LONG else {"int": hex(item)}
    if kind is str:
        if item.isascii() or not _SURROGATE.search(item):
            return item
        return {"str": item.encode(errors="surrogatepass").hex()}
    if kind is Snapshot:
        return item.encoded
    if kind is list:
        return [encode(part) for part in item]
    if item is None or kind is bool or kind is float:
        return item
    if kind is bytes:
        return {"bytes": item.hex()}
    if kind is dict:
        return {"dict": [[encode(key), encode(value)] for key, value in item.items()]}
    if kind in (tuple, set, frozenset):
        return {kind.__name__: [encode(part) for part in item]}
    return {"other": None}


def decode(item: Any) -> Any:
    if isinstance(item, list):
        return [decode(part) for part in item]
    if not isinstance(item, dict):
        return item
    [(name, content)] = item.items()
    if name == "other":
        raise NotPlainError
    return _MAKERS[name](decode(content))


def dumps(value: Any) -> str:
    return json.dumps(encode(value))


def loads(text: str) -> Any:
    """The value. Raises ValueError for garbage, since a program may have written any text."""
    try:
        return decode(json.loads(text))
    except (TypeError, LookupError, RecursionError) as error:
        raise ValueError("not plain data") from error
