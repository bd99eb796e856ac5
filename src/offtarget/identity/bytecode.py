"""What a function's compiled code does, and which variables it reads and changes.

Its source would not serve: a function made by `exec` has none, and a file may have been saved
since it was imported.
"""

import bisect
import dis
import functools
import re
from collections.abc import Iterator
from types import CodeType
from typing import Literal, NamedTuple

# These depend on line breaks, or on whether a module was imported in the same notebook cell.
_IGNORED = ("NOP", "EXTENDED_ARG", "PUSH_NULL", "PRECALL", "RESUME")
_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
# What the body of a class says of its text and its place.
_CLASS_NOTES = ("__doc__", "__qualname__", "__firstlineno__")
_STORES = ("STORE_ATTR", "DELETE_ATTR", "STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")
_MUTATING_METHODS = (
    *("append", "appendleft", "extend", "insert", "add", "update", "setdefault", "subtract"),
    *("pop", "popleft", "popitem", "remove", "discard", "clear", "move_to_end"),
    *("write_text", "write_bytes", "touch", "unlink"),
)
_WRITING_MODE = re.compile(r"[wax][bt+]{0,2}|r[bt]?\+[bt]?")


class Use(NamedTuple):
    """One mention of `name.attribute.attribute`, which the code may assign to or mutate."""

    is_global: bool
    name: str
    attributes: tuple[str, ...] = ()
    change: Literal["", "assigned", "mutated"] = ""


def operations(code: CodeType) -> list[object]:
    """The instructions with their operands' values, free of line numbers and docstrings."""
    kept = _instructions(code)
    offsets = [instruction.offset for instruction in kept]
    place = functools.partial(bisect.bisect_left, offsets)
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    found: list[object] = [arguments, code.co_argcount]
    for instruction in kept:
        operand = instruction.argval
        if instruction.opcode in dis.hasconst:
            operand = code.co_consts[instruction.arg or 0]
        elif instruction.opcode in dis.hasjrel:
            operand = place(operand)
        name = "LOAD_ATTR" if instruction.opname in _ATTRIBUTE else instruction.opname
        found.append((name, operations(operand) if isinstance(operand, CodeType) else operand))
    for entry in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        found.append((place(entry.start), place(entry.end), place(entry.target)))
    return found


def _instructions(code: CodeType) -> list[dis.Instruction]:
    kept: list[dis.Instruction] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname == "STORE_NAME" and instruction.argval in _CLASS_NOTES:
            kept.pop()
        elif instruction.opname not in _IGNORED:
            kept.append(instruction)
    return kept


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def names(code: CodeType) -> set[str]:
    """Every global, attribute and imported name in the code and in the functions inside it."""
    return {name for each in _with_nested(code) for name in each.co_names}


def imports(code: CodeType) -> Iterator[str]:
    """The modules that the code imports as it runs. A relative one begins with dots."""
    for each in _with_nested(code):
        instructions = _instructions(each)
        for index, instruction in enumerate(instructions):
            if instruction.opname == "IMPORT_NAME":
                level, members = (before.argval for before in instructions[index - 2 : index])
                module = "." * level + instruction.argval
                yield module
                separator = "." if instruction.argval else ""
                yield from (module + separator + member for member in members or ())


def uses(code: CodeType) -> Iterator[Use]:
    for each in _with_nested(code):
        instructions = _instructions(each)
        # `cache[key] = value` and `log[key].append(value)` start where their variable does.
        changed = {_start(one) for one in instructions if _changes_something(one)} - {None}
        for index, instruction in enumerate(instructions):
            operation, name = instruction.opname, instruction.argval
            if operation in ("STORE_GLOBAL", "DELETE_GLOBAL"):
                yield Use(True, name, change="assigned")
            elif operation == "STORE_DEREF" and name in code.co_freevars:
                yield Use(False, name, change="assigned")
            elif (
                operation in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF") or "LOAD_FAST" in operation
            ):
                yield _use(instructions, index, changed)


def _use(instructions: list[dis.Instruction], index: int, changed: set[object]) -> Use:
    """The use that begins with the load at `index`."""
    load, end = instructions[index], index + 1
    while instructions[end].opname in _ATTRIBUTE:
        end += 1
    # From Python 3.13, one instruction can load two variables.
    name = load.argval[-1] if isinstance(load.argval, tuple) else load.argval
    attributes = tuple(each.argval for each in instructions[index + 1 : end])
    use = Use(load.opname in ("LOAD_GLOBAL", "LOAD_NAME"), name, attributes)
    last, following = instructions[end - 1], instructions[end]

    if following.opname in ("STORE_ATTR", "DELETE_ATTR"):
        return use._replace(attributes=(*attributes, following.argval), change="assigned")
    if following.opname == "COPY" and instructions[end + 1].opname == "LOAD_ATTR":  # a.b += 1
        attribute = instructions[end + 1].argval
        return use._replace(attributes=(*attributes, attribute), change="assigned")
    if attributes and attributes[-1] in _MUTATING_METHODS:
        return use._replace(attributes=attributes[:-1], change="mutated")
    if following.opname == "LOAD_CONST" and _is_writing_mode(following.argval):
        if attributes[-1:] == ("open",):
            return use._replace(attributes=attributes[:-1], change="mutated")
        if instructions[index - 1].argval == "open":
            return use._replace(change="mutated")
    return use._replace(change="mutated") if _start(last) in changed else use


def _changes_something(instruction: dis.Instruction) -> bool:
    if instruction.opname in _ATTRIBUTE:
        return instruction.argval in _MUTATING_METHODS
    return instruction.opname in _STORES


def _is_writing_mode(constant: object) -> bool:
    return isinstance(constant, str) and bool(_WRITING_MODE.fullmatch(constant))


def _start(instruction: dis.Instruction) -> object:
    """The line and column at which the instruction's expression begins, if Python kept them."""
    place = instruction.positions
    return None if place is None or place.col_offset is None else (place.lineno, place.col_offset)
