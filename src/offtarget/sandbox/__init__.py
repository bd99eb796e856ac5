"""Running model-written Python. The manual's sandbox page says what is and is not contained."""

from offtarget.sandbox.client import Limits, Outcome, Sandbox
from offtarget.sandbox.server import SNAPSHOT

__all__ = ["SNAPSHOT", "Limits", "Outcome", "Sandbox"]
