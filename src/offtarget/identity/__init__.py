"""One hash for whatever shapes a result: data, files, and a user's functions.

A digest is the same in a notebook, a script and a study file at any path, under one version of
Python. `description.py` says what stands for each kind of value.
"""

from collections.abc import Collection

from offtarget.errors import OfftargetError
from offtarget.identity.description import Describer
from offtarget.identity.packages import is_users
from offtarget.identity.state import State
from offtarget.records import files

__all__ = ["declares_version", "digest", "is_users"]


def digest(value: object, without: Collection[object] = ()) -> str:
    """A hash of `value`. The objects in `without` count as nothing, wherever they occur in it."""
    return files.hash_value(_described(value, _state_of(value, without), searching=False))


def declares_version(value: object) -> bool:
    """Whether `value` is, holds or calls a function with a `version`, which is not scored again."""
    return _state_of(value, ()).has_version


def _state_of(value: object, without: Collection[object]) -> State:
    """What the functions in `value` change as they run. Each search can lead the next further."""
    state, size = State(without), -1
    while size < state.size:
        size = state.size
        _described(value, state, searching=True)
    return state


def _described(value: object, state: State, searching: bool) -> object:
    try:
        return Describer(state, searching).whole(value)
    except RecursionError as error:
        raise OfftargetError(
            "a value that shapes the result is nested too deeply to hash: "
            "give the function that uses it a `version`"
        ) from error
