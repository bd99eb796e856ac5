"""The one exception that is shown to a user as a line, without a traceback."""

import difflib
from collections.abc import Iterable

from offtarget import addresses


class OfftargetError(Exception):
    """A fault in the input or the environment. The message names the cause and the fix."""

    def __init__(self, message: str) -> None:
        super().__init__(addresses.hidden(message))

    def _render_traceback_(self) -> list[str]:
        # IPython prints this in place of a traceback.
        return [f"OfftargetError: {self}"]


def unknown(kind: str, name: object, known: Iterable[str]) -> OfftargetError:
    """The error for a name that is not one of `known`, with the likeliest correction."""
    choices = list(known)
    close = difflib.get_close_matches(str(name), choices, n=1)
    fix = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(choices)}"
    return OfftargetError(f"unknown {kind} {name!r}: {fix}")


def first_line(error: BaseException) -> str:
    """Another library's message, cut to fit inside one of ours."""
    lines = addresses.hidden(str(error)).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
