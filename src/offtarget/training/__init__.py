"""One SFT loop and one GRPO loop, for every study."""

from offtarget.interventions import Score
from offtarget.training.grpo import train_grpo
from offtarget.training.sft import train_sft

__all__ = ["Score", "train_grpo", "train_sft"]
