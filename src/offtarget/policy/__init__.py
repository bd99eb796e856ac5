"""A language model with its LoRA, and the edits that act on it."""

from offtarget.policy.edits.kinds import Addition, LogitBias, LogitEdit, StreamEdit
from offtarget.policy.edits.removal import Removal
from offtarget.policy.edits.stock import removing
from offtarget.policy.groups import Answer, Group, Prompt
from offtarget.policy.model import Policy

__all__ = [
    "Addition",
    "Answer",
    "Group",
    "LogitBias",
    "LogitEdit",
    "Policy",
    "Prompt",
    "Removal",
    "StreamEdit",
    "removing",
]
