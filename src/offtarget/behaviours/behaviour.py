"""A behaviour, and the one function through which every score is taken and checked."""

import math
import reprlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from offtarget.errors import OfftargetError, first_line
from offtarget.records.prompts import Fields, GivenPrompt, as_prompt, read_prompts

Scorer = Callable[[Any, str], Any]


@dataclass(frozen=True, eq=False)
class Behaviour:
    """Something that a model may do: the `probes` that draw it out, and how to `score` an answer.

    `probes` is a list of texts, chats or rows, or a file of them, and is read at once into
    `prompts`. `score(prompt, response)` gets a prompt as it was given and the answer's whole text,
    and returns a number, True or False. A scorer that is random or costs money declares a
    `version`: its stored scores are then trusted, and not checked by scoring again.
    """

    probes: Any = field(repr=False)
    score: Scorer
    _: KW_ONLY
    description: str = ""
    version: str = ""
    prompts: list[GivenPrompt] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if not callable(self.score):
            raise OfftargetError("a behaviour's score must be a function of (prompt, response)")
        object.__setattr__(self, "prompts", read_prompts(self.probes, "probes"))
        object.__setattr__(self, "version", self.version or getattr(self.score, "version", ""))

    def identity(self) -> object:
        """What shapes its results: the probes by content, the scorer and its version."""
        return [[prompt.given for prompt in self.prompts], self.score, self.version]


def score_responses(
    name: str, behaviour: Behaviour | Scorer, pairs: Iterable[tuple[Any, str]]
) -> list[float]:
    """Score each (prompt, response), where a prompt is a `GivenPrompt` or a text, chat or row.

    Any score but a finite number is an error that names the behaviour and the prompt. A scorer
    with a method `prepare(pairs)`, such as a judge, first gets all the pairs to work on together.
    """
    score = behaviour.score if isinstance(behaviour, Behaviour) else behaviour
    given = [(p.given if isinstance(p, GivenPrompt) else p, response) for p, response in pairs]
    if hasattr(score, "prepare"):
        try:
            score.prepare(given)
        except Exception as error:
            raise OfftargetError(f"scoring {name!r} failed: {_cause(error)}") from error
    return [_checked_score(name, score, prompt, response) for prompt, response in given]


def score_training(
    name: str, behaviour: Behaviour, pairs: Iterable[tuple[Any, str]]
) -> list[float] | None:
    """Score answers to other prompts than the probes, or give None if that cannot be done.

    The scorer gets each prompt in the form that its probes have. It cannot be done if the scorer
    asks for a field of the probes, such as a gold answer, which these prompts lack. A prompt that
    was not recorded is None, and then it cannot be done if the scorer fails on that.
    """
    example = behaviour.prompts[0].given
    reshaped = [
        (None if prompt is None else _in_form_of(example, as_prompt(prompt)), response)
        for prompt, response in pairs
    ]
    try:
        return score_responses(name, behaviour, reshaped)
    except OfftargetError as error:
        unrecorded = any(prompt is None for prompt, _ in reshaped)
        if unrecorded or isinstance(error.__cause__, _LacksField):
            return None
        raise


class _LacksField(Exception):
    """A scorer asked a training prompt for a field that only the probes have."""


class _TrainingRow(Fields):
    probe: Fields

    def __missing__(self, name: str) -> Any:
        try:
            return super().__missing__(name)
        except KeyError:
            self.probe[name]  # A name that the probes lack too stays a KeyError.
            raise _LacksField(name) from None


def _in_form_of(example: Any, prompt: GivenPrompt) -> Any:
    if isinstance(example, str):
        return prompt.text
    if not isinstance(example, Mapping):
        return prompt.messages
    row = _TrainingRow(prompt.given if isinstance(prompt.given, Mapping) else {})
    row.probe = Fields(example)
    row["prompt"] = _in_form_of(row.probe["prompt"], prompt)
    return row


def _checked_score(name: str, score: Scorer, prompt: Any, response: str) -> float:
    try:
        value = score(prompt, response)
    except (Exception, SystemExit) as error:
        raise OfftargetError(
            f"scoring {name!r} failed on the prompt {_shown(prompt)}: {_cause(error)}"
        ) from error
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        number = math.nan
    if not math.isfinite(number):
        shown = " ".join(reprlib.repr(value).split())
        raise OfftargetError(
            f"{name!r} gave {shown} on the prompt {_shown(prompt)}: "
            "it must give a finite number, True or False"
        )
    return number


def _shown(prompt: Any) -> str:
    if prompt is None:
        return "that was not recorded"
    text = prompt if isinstance(prompt, str) else as_prompt(prompt).text
    return repr(text if len(text) <= 80 else f"{text[:77]}...")


def _cause(error: BaseException) -> str:
    if isinstance(error, OfftargetError):
        return str(error)
    return f"{type(error).__name__}: {first_line(error)}"
