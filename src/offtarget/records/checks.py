"""A check is a measure that must lie within bounds for a comparison to have tested anything."""

import math
from collections.abc import Sequence

from offtarget.records.files import Row

HOLDS, FAILS, NOT_RUN = "holds", "fails", "not measured"
# The state of a row that a reader should know of, though it spoils no comparison.
REMARK = "remark"


def check(name: str, value: float, low: float, high: float) -> Row:
    """A row that says whether `value` lies from `low` to `high`. NaN was not measured."""
    if math.isnan(value):
        return {"check": name, "value": None, "low": low, "high": high, "state": NOT_RUN}
    # A count that is exactly on its bound must not fail by rounding.
    state = HOLDS if low <= round(value, 9) <= high else FAILS
    return {"check": name, "value": value, "low": low, "high": high, "state": state}


def failed(rows: Sequence[Row]) -> list[str]:
    """The names of the checks that fail, each once."""
    return list(dict.fromkeys(row["check"] for row in rows if row["state"] == FAILS))


def tally(rows: Sequence[Row]) -> str:
    """Such as "3 passed, 1 failed", for a message."""
    states = [row["state"] for row in rows]
    words = {HOLDS: "passed", FAILS: "failed", NOT_RUN: NOT_RUN}
    return ", ".join(f"{states.count(s)} {word}" for s, word in words.items() if s in states)
