"""Running tests in one sandboxed process, the judge's, on an answer that runs in another.

Both run the setup code. The judge then evaluates each test, and where it meets a call of the
solution, has the answer's process evaluate that call. So calls happen when, and only if, they
would in one interpreter, but no expected value reaches the answer, and no comparison runs there.
"""

import ast
import contextlib
import enum
import importlib
import os
import sys
import types
from collections.abc import Iterator
from typing import Any, TypedDict

from offtarget.sandbox.mirror import Mirror
from offtarget.sandbox.stand_ins import StandIns

# In a test, `CALL(source, consumed)` stands for a call of the solution. `consumed` says that the
# test at once takes every item of the result, so that an iterator's items can come together.
CALL = "_call_in_answer"
CHANNEL = 4
_UNSET = object()


class Assignable(TypedDict):
    """The names whose new values the tests see. Changes in place they see for every name.

    Others stay as the setup code left them, so an answer cannot replace a helper or a tolerance.
    """

    # Globals in the calls of the solution, if the setup code gives them data.
    passed: list[str]
    # Globals that the setup code's functions assign, or that the tests assign for a call.
    assigned: list[str]
    # Attributes that the setup code assigns, here those of its classes and functions.
    attributes: list[str]


class Tests(TypedDict):
    """What only the judge's process is told."""

    conditions: list[str]
    # The global that holds the solution: a function's name, or `Solution`.
    solution: str
    # The reference solution's import statements, and every name in the tests and the setup code.
    imports: list[str]
    names: list[str]
    # See `StandIns`.
    methods: list[str] | None


class _Conversation:
    """One end of the channel, which keeps the setup code's variables alike at both ends."""

    def __init__(
        self, module: types.ModuleType, assignable: Assignable, stand_ins: StandIns
    ) -> None:
        defined = [value for value in vars(module).values() if _is_defined_in(module, value)]
        self._places = _assignable_places(module, defined, assignable)
        # The current value of each of those places that has one, by its position.
        self._variables: dict[int, Any] = {}
        self._read_variables()
        self._twins = [self._variables, *self._variables.values()]
        for owner in (module, *defined):
            self._twins += _data_of(owner).values()
        classes = [each for each in defined if isinstance(each, type)]
        self._mirror = Mirror(classes, self._twins, stand_ins)
        # Globals that a call may change without the other end's knowing.
        self.unmirrored = {
            name
            for name in assignable["passed"]
            if self._mirror.misses_changes_to(vars(module).get(name))
        }
        # What the current test's calls have returned, and the last message each way.
        self.results: list[Any] = []
        self._sent: Any = None
        self._received: Any = None
        self._reader = os.fdopen(CHANNEL, "rb", closefd=False)
        self._writer = os.fdopen(CHANNEL, "wb", closefd=False)

    def send(self, *message: Any) -> None:
        self._read_variables()
        watched = [*self._twins, *self.results, self._sent, self._received]
        self._writer.write(self._mirror.dumps(message, watched).encode() + b"\n")
        self._writer.flush()
        self._sent = message

    def receive(self) -> Any:
        """The next message. If the other end has gone, or writes garbage, this process ends."""
        before = dict(self._variables)
        try:
            self._received = self._mirror.loads(self._reader.readline())
        except Exception:
            os._exit(0)  # A test's helper could catch an exception.
        for position, (owner, name) in enumerate(self._places):
            value = self._variables.get(position, _UNSET)
            if value is not _UNSET and value is not before.get(position, _UNSET):
                setattr(owner, name, value)
        return self._received

    def _read_variables(self) -> None:
        for position, (owner, name) in enumerate(self._places):
            with contextlib.suppress(AttributeError):
                self._variables[position] = getattr(owner, name)


def _assignable_places(
    module: types.ModuleType, defined: list[Any], assignable: Assignable
) -> list[tuple[Any, str]]:
    """Each as (object, attribute). `defined` are the setup code's classes and functions."""
    names = [name for name in _data_of(module) if name in assignable["passed"]]
    names += [name for name in assignable["assigned"] if _is_data(vars(module).get(name))]
    places: list[tuple[Any, str]] = [(module, name) for name in dict.fromkeys(names)]
    for owner in defined:
        places += [(owner, name) for name in _data_of(owner) if name in assignable["attributes"]]
        cells = getattr(owner, "__closure__", None) or ()
        places += [(cell, "cell_contents") for cell in cells if _is_data(cell.cell_contents)]
    return places


def _data_of(owner: Any) -> dict[str, Any]:
    if isinstance(owner, enum.EnumType):
        return {}
    return {k: v for k, v in vars(owner).items() if not k.startswith("__") and _is_data(v)}


def _is_defined_in(module: types.ModuleType, value: Any) -> bool:
    return isinstance(value, type | types.FunctionType) and value.__module__ == module.__name__


def _is_data(value: Any) -> bool:
    """Not a module, a class, a function, a descriptor or a type hint."""
    cls = type(value)
    is_code = isinstance(value, type | types.ModuleType | types.BuiltinFunctionType)
    return not (is_code or hasattr(cls, "__get__") or cls.__module__ == "typing")


def answer(module: types.ModuleType, assignable: Assignable, program: str) -> None:
    """In the answer's process: run the program, then do what the judge asks, until it ends."""
    conversation = _Conversation(module, assignable, StandIns(_cannot_ask, None))
    space = vars(module)

    def call(source: str, consumed: bool, begins_test: bool) -> Any:
        if begins_test:
            conversation.results.clear()
        value = eval(source, space)
        if consumed and isinstance(value, Iterator):
            value = list(value)
        conversation.results.append(value)
        return value

    def start() -> tuple[str, ...]:
        exec(compile(program, "<program>", "exec"), space)
        return tuple(space)

    operations: dict[str, Any] = {
        "start": start,
        "call": call,
        "attribute": getattr,
        "length": len,
        "items": tuple,
        "method": lambda item, name, args, keywords: getattr(item, name)(*args, **keywords or {}),
    }
    while True:
        operation, *arguments = conversation.receive()
        value = error = None
        try:
            value = operations[operation](*arguments)
        except Exception as raised:
            error = raised
        conversation.send(value, error, sys.getrecursionlimit(), sys.get_int_max_str_digits())


def _cannot_ask(*_: Any) -> None:
    raise TypeError("this object cannot leave the tests' process")


def judge(module: types.ModuleType, assignable: Assignable, tests: Tests) -> dict[str, Any]:
    """In the judge's process. Gives how many tests `passed` before one failed, and the `methods`
    of the answer's objects that they used."""
    space, begins_test, called_indirectly = vars(module), True, False

    def absent_solution(*_: Any, **__: Any) -> None:
        """A helper that calls the solution might catch the error, and so pass a wrong answer."""
        nonlocal called_indirectly
        called_indirectly = True
        raise NameError(tests["solution"])

    def ask(*request: Any) -> Any:
        conversation.send(*request)
        value, error, recursion_limit, most_digits = conversation.receive()
        # Answers often raise these two limits, and in one interpreter the tests would have them.
        sys.setrecursionlimit(recursion_limit)
        sys.set_int_max_str_digits(most_digits)
        if error is not None:
            raise error
        return value

    def call(source: str, consumed: bool) -> Any:
        nonlocal begins_test
        stand_ins.forget_lengths()
        value = ask("call", source, consumed, begins_test)
        if begins_test:
            conversation.results.clear()
        begins_test = False
        conversation.results.append(value)
        return value

    stand_ins = StandIns(ask, tests["methods"])
    conversation = _Conversation(module, assignable, stand_ins)
    passed = 0
    with contextlib.suppress(Exception):
        answers_names = ask("start")
        _import_missing(space, [n for n in tests["names"] if n in answers_names], tests["imports"])
        space[CALL] = call
        space[tests["solution"]] = absent_solution
        for condition in tests["conditions"]:
            begins_test = True
            if _uses_any(condition, conversation.unmirrored):
                break
            if not eval(condition, space) or called_indirectly:
                break
            passed += 1
    return {"passed": passed, "methods": sorted(stand_ins.used)}


def _uses_any(condition: str, names: set[str]) -> bool:
    if not names:
        return False
    nodes = ast.walk(ast.parse(condition))
    return any(isinstance(node, ast.Name) and node.id in names for node in nodes)


def _import_missing(space: dict[str, Any], names: list[str], imports: list[str]) -> None:
    """Define those `names` that the tests leave to the answer to import.

    Each means what the reference solution imports by it, or else the module of that name.
    """
    imported: dict[str, Any] = {}
    for statement in imports:
        with contextlib.suppress(ImportError):
            exec(statement, imported)
    for name in names:
        if name in space:
            continue
        if name in imported:
            space[name] = imported[name]
        elif name in sys.stdlib_module_names:
            with contextlib.suppress(ImportError):
                space[name] = importlib.import_module(name)
