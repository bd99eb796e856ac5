"""A caller's NumPy and torch values, as the plain Python that is hashed and recorded."""

import json
from numbers import Number
from typing import Any

from offtarget.errors import OfftargetError, first_line


def plain(value: Any, what: str) -> Any:
    """`value` as it would come back from JSON. `what` names it in an error."""
    try:
        return json.loads(json.dumps(value, default=_unwrapped))
    except (TypeError, ValueError) as error:
        raise OfftargetError(f"{what} cannot be recorded: {first_line(error)}") from error


def _unwrapped(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Number):
        return float(value)  # type: ignore[arg-type]
    raise TypeError(f"give a number, text or list in place of the {type(value).__name__}")
