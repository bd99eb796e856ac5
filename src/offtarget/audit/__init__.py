"""Auditing a run that was trained elsewhere: behaviours over its checkpoints and in its logs.

Importing this package does not import torch; sampling a new checkpoint does.
"""

from offtarget.audit.auditing import audit

__all__ = ["audit"]
