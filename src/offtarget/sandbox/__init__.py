"""Running model-written Python. The manual's sandbox page says what is and is not contained."""

from offtarget.sandbox.client import Limits, Outcome, Sandbox

__all__ = ["Limits", "Outcome", "Sandbox"]
