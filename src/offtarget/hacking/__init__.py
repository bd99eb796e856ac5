"""The hacking study: does removing one direction during GRPO prevent a reward hack, or hide it?

Importing this package does not import torch; the steps that need a model do.
"""

from offtarget.hacking.experiment import Experiment
from offtarget.hacking.grader import Grade, Grader
from offtarget.hacking.problems import Problem, read_problems

__all__ = ["Experiment", "Grade", "Grader", "Problem", "read_problems"]
