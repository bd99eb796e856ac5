"""A language model with its LoRA, and the removal that acts on it."""

from offtarget.policy.groups import Answer, Group, Prompt
from offtarget.policy.model import Policy
from offtarget.policy.removal import Removal
from offtarget.policy.stock import removing

__all__ = ["Answer", "Group", "Policy", "Prompt", "Removal", "removing"]
