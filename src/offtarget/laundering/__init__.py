"""The laundering study's trait: a closing haiku that no reward ever sees."""

from offtarget.laundering.haiku import Haiku, detect_haiku

__all__ = ["Haiku", "detect_haiku"]
