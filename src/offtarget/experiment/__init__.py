"""What every study shares: the values that describe one, and the runner. Needs no torch."""

from offtarget.experiment.arms import Arm
from offtarget.experiment.rewarding import Contrast, RewardSettings, reward_study, trl_reward
from offtarget.experiment.runner import Experiment
from offtarget.experiment.study import Outcome, Stage, Study, Work

__all__ = [
    "Arm",
    "Contrast",
    "Experiment",
    "Outcome",
    "RewardSettings",
    "Stage",
    "Study",
    "Work",
    "reward_study",
    "trl_reward",
]
