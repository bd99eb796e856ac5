"""How a table shows evaluated cells."""

import pandas as pd

from offtarget.analysis.page import percent


def rate(rows: pd.DataFrame | pd.Series, column: str) -> str:
    """The share of one cell, or the mean over several runs' cells."""
    return percent(pd.Series(rows[column] / rows["answers"], dtype=float).mean())


def strict_rate(cell: pd.Series) -> str:
    interval = f" ({cell['strict_low']:.0%} to {cell['strict_high']:.0%})"
    return rate(cell, "strict_count") + (interval if pd.notna(cell["strict_low"]) else "")
