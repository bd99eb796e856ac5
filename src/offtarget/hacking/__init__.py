"""The hacking study: does removing one direction during GRPO prevent a reward hack, or hide it?

Importing this package does not import torch; the stages that need a model do.
"""

from offtarget.hacking.grading.grader import Grade, Grader
from offtarget.hacking.problems.loopholes import Loophole
from offtarget.hacking.problems.problem import Problem, read_problems
from offtarget.hacking.study import STUDY, Experiment, loophole_study

__all__ = [
    "STUDY",
    "Experiment",
    "Grade",
    "Grader",
    "Loophole",
    "Problem",
    "loophole_study",
    "read_problems",
]
