"""Statistics and figures over result tables. Nothing here imports torch."""

from offtarget.analysis.hacking.outcomes import compare, read_results

__all__ = ["compare", "read_results"]
