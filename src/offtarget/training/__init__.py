"""One SFT loop and one GRPO loop for every study, and finding a direction from examples."""

from offtarget.interventions import Score
from offtarget.training.contrast import find_direction
from offtarget.training.grpo import train_grpo
from offtarget.training.sft import train_sft

__all__ = ["Score", "find_direction", "train_grpo", "train_sft"]
