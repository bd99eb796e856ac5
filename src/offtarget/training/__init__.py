"""One SFT loop and one GRPO loop, for every study."""

from offtarget.training.grpo import Score, train_grpo
from offtarget.training.sft import train_sft

__all__ = ["Score", "train_grpo", "train_sft"]
