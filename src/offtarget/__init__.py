"""What reinforcement learning teaches a language model beside the task.

The names that the manual's Python page lists are public. All others may change.
"""

from offtarget.errors import OfftargetError

__all__ = ["OfftargetError"]
__version__ = "0.1.0"
