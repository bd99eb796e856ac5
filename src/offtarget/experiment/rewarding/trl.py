"""Rewards that were written for TRL's `GRPOTrainer`, as the reward of a study."""

import asyncio
import copy
import inspect
import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from offtarget.errors import OfftargetError, first_line
from offtarget.records.files import Row
from offtarget.records.prompts import GivenPrompt, as_prompt
from offtarget.settings import Settings


def trl_reward(
    functions: Callable[..., Any] | Sequence[Callable[..., Any]],
    weights: Sequence[float] | None = None,
    *,
    conversational: bool | None = None,
) -> "TrlReward":
    """A study's reward from TRL's `reward_funcs` and `reward_weights`.

    Each `function(prompts, completions, **columns)` is called on the answers to one prompt. As in
    TRL, the reward is the weighted sum of the values that are not None, and an answer with no value
    is left out. The functions get messages if the prompt is a chat, or `conversational` says so.
    """
    listed: list[Any] = list(functions) if isinstance(functions, list | tuple) else [functions]
    if not listed or not all(map(callable, listed)):
        raise OfftargetError(
            "trl_reward takes a function or a list of them: wrap a reward model in a function"
        )
    weights = [1.0] * len(listed) if weights is None else list(weights)
    if len(weights) != len(listed):
        raise OfftargetError(f"trl_reward has {len(listed)} functions and {len(weights)} weights")
    return TrlReward(listed, weights, conversational)


@dataclass(frozen=True)
class TrlReward:
    functions: Sequence[Callable[..., Any]]
    weights: Sequence[float]
    conversational: bool | None

    def __call__(self, prompt: Any, response: str, settings: Settings) -> float | None:
        """One answer's reward, as at the first step, and without its tokens."""
        return self.of_group(as_prompt(prompt), [{"response": response}], 1, settings)[0]

    def of_group(
        self, prompt: GivenPrompt, answers: Sequence[Row], step: int, settings: Settings
    ) -> list[float | None]:
        """The reward of each of the `answers`, which have a `response` and its `tokens`."""
        state = SimpleNamespace(global_step=step - 1, max_steps=getattr(settings, "steps", None))
        totals: list[float | None] = [None] * len(answers)
        for function, weight in zip(self.functions, self.weights, strict=True):
            arguments = self._arguments(prompt, answers) | {"trainer_state": state}
            for place, value in enumerate(_values(function, arguments, prompt)):
                if not math.isnan(value):
                    totals[place] = (totals[place] or 0.0) + weight * value
        return totals

    def _arguments(self, prompt: GivenPrompt, answers: Sequence[Row]) -> Row:
        row = dict(prompt.given) if isinstance(prompt.given, Mapping) else {"prompt": prompt.given}
        is_chat = not isinstance(row.pop(_prompt_field(row)), str)
        as_messages = is_chat if self.conversational is None else self.conversational
        completions = [answer["response"] for answer in answers]
        if as_messages:
            completions = [[{"role": "assistant", "content": text}] for text in completions]
        # Copies, since a function may change what it is given.
        columns = row | {"prompts": prompt.messages if as_messages else prompt.text}
        arguments: Row = {
            name: [copy.deepcopy(value) for _ in answers] for name, value in columns.items()
        }
        arguments |= {"completions": completions, "log_extra": _ignore, "log_metric": _ignore}
        if all("tokens" in answer for answer in answers):
            arguments["completion_ids"] = [list(answer["tokens"]) for answer in answers]
        return arguments


def _prompt_field(row: Row) -> str:
    """A file may head the column "Prompt"."""
    return next(name for name in row if str(name).strip().lower() == "prompt")


def _ignore(*arguments: object, **named: object) -> None:
    """Stands for TRL's logging."""


def _values(function: Callable[..., Any], arguments: Row, prompt: GivenPrompt) -> list[float]:
    """One function's value for each answer, with NaN where it does not apply."""
    name = getattr(function, "__name__", type(function).__name__)
    place = f"the reward {name}, on the prompt {prompt.text[:80]!r},"
    count = len(arguments["completions"])
    try:
        given = function(**arguments)
        if inspect.iscoroutine(given):
            # In another thread, since a notebook's has an event loop already.
            with ThreadPoolExecutor(1) as thread:
                given = thread.submit(asyncio.run, given).result()
    except (Exception, SystemExit) as error:
        raise OfftargetError(
            f"{place} failed: {type(error).__name__}: {first_line(error)}"
        ) from error
    try:
        values = [math.nan if value is None else float(value) for value in given]
    except (TypeError, ValueError):
        values = []
    if isinstance(given, str) or len(values) != count or any(map(math.isinf, values)):
        raise OfftargetError(
            f"{place} must give {count} finite numbers or None, not {reprlib.repr(given)}"
        )
    return values
