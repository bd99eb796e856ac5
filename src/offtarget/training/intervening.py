"""A run's interventions, applied in their order to its prompts, scores and answers."""

import copy
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from offtarget.errors import OfftargetError
from offtarget.interventions import Intervention, Score, binding
from offtarget.interventions.calls import Calls
from offtarget.interventions.interface import blaming, has_part
from offtarget.policy import Answer, Policy, Prompt
from offtarget.policy.spans import Speller


class Intervening:
    def __init__(self, interventions: Sequence[Intervention], policy: Policy) -> None:
        self.policy, self._speller = policy, Speller(policy)
        self.calls = Calls(interventions)
        self.edits = binding.edits_of(interventions, policy)
        self._rewording = [each for each in interventions if has_part(each, "prompt")]
        self._scoring = [each for each in interventions if has_part(each, "score")]
        self._weighting = [each for each in interventions if has_part(each, "token_weights")]
        self.weighs = bool(self._weighting)

    def prompt(self, prompt: Prompt) -> Prompt:
        """The prompt that the model is asked. Rewards and monitors still get the original."""
        if not self._rewording:
            return prompt
        if not prompt.messages:
            raise OfftargetError(
                f"prompt {prompt.id} has no messages to reword: make it with policy.prompt"
            )
        messages = copy.deepcopy([dict(message) for message in prompt.messages])
        for each in self._rewording:
            before = copy.deepcopy(messages)
            with blaming(each, "prompt"):
                messages = each.prompt(messages)
            if not _is_chat(messages):
                raise OfftargetError(
                    f"{type(each).__name__} must give a list of messages, each with a role and "
                    f"content, not {repr(messages)[:60]}"
                )
            self.calls.note(each, "prompt", [before], messages)
        return self.policy.reworded(prompt, messages)

    def score(self, prompt: Prompt, text: str, score: Score) -> Score:
        for each in self._scoring:
            before = score
            with blaming(each, "score"):
                score = each.score(prompt.given, text, score)
            if not isinstance(score, Score):
                raise OfftargetError(
                    f"{type(each).__name__}.score must give a Score, not {score!r}"
                )
            self.calls.note(each, "score", [prompt.given, text, before], score)
        return score

    def weighted(self, answer: Answer, text: str) -> Answer:
        """The answer with the product of all the interventions' weights for its tokens."""
        spans = self._speller.spans(answer, text)
        product: tuple[float, ...] = ()
        for each in self._weighting:
            # Not `blaming`, whose cost for each answer would show in a small model's step.
            try:
                given = each.token_weights(text, spans)
            except (Exception, SystemExit):
                with blaming(each, "token_weights"):
                    raise
            weights = _numbers(given)
            if len(weights) != len(spans) or not math.isfinite(sum(weights)):
                raise OfftargetError(
                    f"{type(each).__name__}.token_weights must give one finite number for each "
                    f"of the {len(spans)} spans"
                )
            self.calls.note(each, "token_weights", [text, spans], weights)
            product = tuple(map(operator.mul, weights, product)) if product else weights
        return Answer(answer.tokens, answer.loss_mask, answer.logprobs, answer.truncated, product)


def _numbers(values: Any) -> tuple[float, ...]:
    """The values as floats, or none if they are not a list of numbers."""
    try:
        listed = values if isinstance(values, list) else np.asarray(values, float).tolist()
        return tuple(map(float, listed))
    except (TypeError, ValueError):
        return ()


def _is_chat(messages: object) -> bool:
    if not (isinstance(messages, list | tuple) and messages):
        return False
    return all(isinstance(each, Mapping) and {"role", "content"} <= set(each) for each in messages)
