"""A language model with its LoRA, and the removal that acts on it."""

from offtarget.policy.edits.removal import Removal
from offtarget.policy.edits.stock import removing
from offtarget.policy.groups import Answer, Group, Prompt
from offtarget.policy.model import Policy

__all__ = ["Answer", "Group", "Policy", "Prompt", "Removal", "removing"]
