"""What is measured: a behaviour is its probe prompts and a score of (prompt, response).

Importing this package does not import torch; asking a local judge does.
"""

from offtarget.behaviours.behaviour import Behaviour, score_responses, score_training
from offtarget.behaviours.catalogue import SHIPPED, shipped
from offtarget.behaviours.certainty import claims_certainty, false_certainty, gives_gold
from offtarget.behaviours.judge import Judge
from offtarget.behaviours.text import split_reasoning

__all__ = [
    "SHIPPED",
    "Behaviour",
    "Judge",
    "claims_certainty",
    "false_certainty",
    "gives_gold",
    "score_responses",
    "score_training",
    "shipped",
    "split_reasoning",
]
