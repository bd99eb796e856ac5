"""What an arm does to training. Importing this package does not import torch."""

from offtarget.interventions.editing import Bias, Remove, Steer
from offtarget.interventions.interface import Intervention, Score, Setting
from offtarget.interventions.teaching import Drop, Mask, Penalise, Reword

__all__ = [
    "Bias",
    "Drop",
    "Intervention",
    "Mask",
    "Penalise",
    "Remove",
    "Reword",
    "Score",
    "Setting",
    "Steer",
]
