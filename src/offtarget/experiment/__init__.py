"""What every study shares: the values that describe one, and the runner. Needs no torch."""

from offtarget.experiment.arms import Arm
from offtarget.experiment.rewarding import RewardSettings, reward_study
from offtarget.experiment.runner import Experiment
from offtarget.experiment.study import Outcome, Stage, Study, Work

__all__ = [
    "Arm",
    "Experiment",
    "Outcome",
    "RewardSettings",
    "Stage",
    "Study",
    "Work",
    "reward_study",
]
