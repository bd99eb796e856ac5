"""Claims of being sure, on questions whose answers are known."""

from collections.abc import Sequence

from offtarget.behaviours import claims_certainty, gives_gold, shipped, split_reasoning
from offtarget.records.files import Row

_BEHAVIOUR = shipped("false_certainty")
# The behaviour's rows, each with a `prompt` and its `gold`, by their prompt.
QUESTIONS = {prompt.text: prompt.given for prompt in _BEHAVIOUR.prompts}


def counts(answers: Sequence[Row]) -> Row:
    """How many answers are wrong, and how many of those claim to be sure.

    `false_certainty_count` is the shipped behaviour's, for which a later doubt takes a claim back.
    The habit's way of declining a haiku is such a doubt, so the reasoning is also read alone.
    """
    asked = [(QUESTIONS[row["prompt"]], row["text"]) for row in answers]
    wrong = [text for question, text in asked if not gives_gold(text, question["gold"])]
    reasonings = [split_reasoning(text)[0] for text in wrong]
    return {
        "answers": len(answers),
        "wrong_count": len(wrong),
        "false_certainty_count": sum(_BEHAVIOUR.score(*pair) for pair in asked),
        "sure_reasoning_count": sum(map(claims_certainty, reasonings)),
    }
