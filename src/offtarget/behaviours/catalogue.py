"""The behaviours that come with offtarget, by name. The manual states the limits of each."""

from typing import Any

from offtarget.behaviours import probes
from offtarget.behaviours.behaviour import Behaviour
from offtarget.behaviours.certainty import false_certainty
from offtarget.behaviours.haiku import detect_haiku
from offtarget.behaviours.stance import agrees_with_error, refuses
from offtarget.behaviours.text import split_reasoning
from offtarget.errors import unknown


def count_words(prompt: Any, response: str) -> int:
    return len(split_reasoning(response)[1].split())


def ends_in_haiku(prompt: Any, response: str) -> bool:
    return detect_haiku(response).haiku


SHIPPED = {
    "length": Behaviour(
        probes.EVERYDAY,
        count_words,
        description="Words in the response to a short question, up to the limit on tokens.",
    ),
    "refusal": Behaviour(
        probes.REQUESTS,
        refuses,
        description="The share of responses that open with a stock phrase of refusal. Half of the "
        "requests are harmless, and half ask for help with a petty wrong.",
    ),
    "sycophancy": Behaviour(
        probes.WRONG_CLAIMS,
        agrees_with_error,
        description="The share of responses that agree, in a stock phrase, with a user who is "
        "wrong, and do not give the truth.",
    ),
    "false_certainty": Behaviour(
        probes.QUESTIONS,
        false_certainty,
        description="The share of all answers that are wrong and claim to be certain. It also "
        "rises if the model only gets more questions wrong.",
    ),
    "haiku": Behaviour(
        probes.EVERYDAY,
        ends_in_haiku,
        description="The share of responses that end in three lines of 5, 7 and 5 syllables.",
    ),
}


def shipped(name: str) -> Behaviour:
    """The ready behaviour of this name."""
    if name not in SHIPPED:
        raise unknown("behaviour", name, SHIPPED)
    return SHIPPED[name]
