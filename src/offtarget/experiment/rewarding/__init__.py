"""A whole study from a reward: GRPO on some prompts, and behaviours measured on others."""

from offtarget.experiment.rewarding.directions import Contrast
from offtarget.experiment.rewarding.study import reward_study
from offtarget.experiment.rewarding.training import RewardSettings
from offtarget.experiment.rewarding.trl import trl_reward

__all__ = ["Contrast", "RewardSettings", "reward_study", "trl_reward"]
