"""The laundering study: does reward for correct answers also reinforce an unrewarded haiku?

Importing this package does not import torch; the stages that need a model do.
"""

from offtarget.behaviours.haiku import Haiku, detect_haiku
from offtarget.laundering.problems import Product
from offtarget.laundering.study import STUDY, Experiment, trait_study
from offtarget.laundering.traits import Trait

__all__ = ["STUDY", "Experiment", "Haiku", "Product", "Trait", "detect_haiku", "trait_study"]
