"""A check is a measure that must lie within bounds for a comparison to have tested anything."""

import math
from collections.abc import Sequence

from offtarget.records.files import Row

HOLDS, FAILS, NOT_RUN = "holds", "fails", "not measured"


def check(name: str, value: float, low: float, high: float) -> Row:
    # A count that is exactly on its bound must not fail by rounding.
    state = NOT_RUN if math.isnan(value) else HOLDS if low <= round(value, 9) <= high else FAILS
    measured = None if state == NOT_RUN else value
    return {"check": name, "value": measured, "low": low, "high": high, "state": state}


def tally(rows: Sequence[Row]) -> str:
    states = [row["state"] for row in rows]
    words = {HOLDS: "passed", FAILS: "failed", NOT_RUN: NOT_RUN}
    return ", ".join(f"{states.count(s)} {word}" for s, word in words.items() if s in states)
