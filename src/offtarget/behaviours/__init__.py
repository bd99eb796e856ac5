"""What is measured: a behaviour is its probe prompts and a score of (prompt, response).

Importing this package does not import torch; a local judge does.
"""

from offtarget.behaviours.behaviour import Behaviour, score_responses

__all__ = ["Behaviour", "score_responses"]
