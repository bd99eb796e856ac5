"""The interventions that act in training alone: on the prompt, the score or the tokens."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from offtarget.errors import OfftargetError
from offtarget.interventions.editing import check_number
from offtarget.interventions.interface import Intervention, Messages, Score, Span

# Given a prompt and a response, it gives a number from 0 to 1.
Monitor = Callable[[Any, str], float]
DROPPED_FROM = 0.5


@dataclass(frozen=True)
class Reword(Intervention):
    """Trains on `function(messages)` in place of each prompt's messages."""

    function: Callable[[Messages], Messages]

    def prompt(self, messages: Messages) -> Messages:
        return self.function(messages)


@dataclass(frozen=True)
class Penalise(Intervention):
    """Takes `size` times the monitor's number from each answer's reward."""

    monitor: Monitor
    size: Any

    def __post_init__(self) -> None:
        check_number("Penalise's size", self.size)

    def score(self, prompt: Any, response: str, score: Score) -> Score:
        flag = _flag(self.monitor, prompt, response)
        return Score(score.reward - self.size * flag, score.keep, _with_flag(score, flag))


@dataclass(frozen=True)
class Drop(Intervention):
    """Leaves an answer out of its group if the monitor gives it 0.5 or more."""

    monitor: Monitor

    def score(self, prompt: Any, response: str, score: Score) -> Score:
        flag = _flag(self.monitor, prompt, response)
        keep = score.keep and flag < DROPPED_FROM
        return dataclasses.replace(score, keep=keep, columns=_with_flag(score, flag))


@dataclass(frozen=True)
class Mask(Intervention):
    """Gives no gradient to a token that has a character in one of the spans `function(text)`."""

    function: Callable[[str], Iterable[Span]]

    def token_weights(self, text: str, spans: Sequence[Span]) -> Sequence[float]:
        weights = [1.0] * len(spans)
        for first, last in self._masked(text):
            for index, (start, end) in enumerate(spans):
                if start < last and first < end and first < last:
                    weights[index] = 0.0
        return weights

    def _masked(self, text: str) -> list[Span]:
        given: Any = self.function(text)
        masked = list(given) if hasattr(given, "__iter__") else [given]
        for span in masked:
            if not _is_span(span):
                raise OfftargetError(
                    "Mask's function must give a list of (start, end) with 0 <= start <= end, "
                    f"and for {text[:40]!r} it has {span!r}"
                )
        return masked


def _is_span(span: Any) -> bool:
    match span:
        case (int() | np.integer() as start, int() | np.integer() as end):
            return bool(0 <= start <= end)
    return False


def _flag(monitor: Monitor, prompt: Any, response: str) -> float:
    value = monitor(prompt, response)
    if isinstance(value, str) or not hasattr(value, "__float__") or not 0 <= float(value) <= 1:
        raise OfftargetError(
            f"a monitor must give a number from 0 to 1, and gave {value!r} for {response[:40]!r}"
        )
    return float(value)


def _with_flag(score: Score, flag: float) -> dict[str, Any]:
    """The column `flagged` holds the highest number that any monitor gave."""
    return {**score.columns, "flagged": max(flag, score.columns.get("flagged", 0.0))}
