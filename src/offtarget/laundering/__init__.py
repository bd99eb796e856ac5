"""The laundering study: does reward for correct answers also reinforce an unrewarded haiku?

Importing this package does not import torch; the steps that need a model do.
"""

from offtarget.laundering.experiment import Experiment
from offtarget.laundering.haiku import Haiku, detect_haiku
from offtarget.laundering.problems import Product

__all__ = ["Experiment", "Haiku", "Product", "detect_haiku"]
