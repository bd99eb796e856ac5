"""Statistics, figures and the chapters' computed text. Reads records and never imports torch."""

from offtarget.analysis.hacking.outcomes import compare, read_results

__all__ = ["compare", "read_results"]
