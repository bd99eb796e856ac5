"""A user's examples of a behaviour: pairs of a prompt and a response, in a list or a file."""

import os
from collections.abc import Mapping, Set
from typing import Any, NamedTuple

from offtarget.errors import OfftargetError
from offtarget.records.prompts import GivenPrompt, as_prompt, read_prompts


class Example(NamedTuple):
    prompt: GivenPrompt
    response: str


def read_examples(given: Any, what: str) -> list[Example]:
    """Check and read a list of (prompt, response), or a list or file of rows with those fields.

    `what` names them in errors, as in "positive".
    """
    if isinstance(given, str | os.PathLike) or hasattr(given, "itertuples"):
        given = [prompt.given for prompt in read_prompts(given, what)]
    if isinstance(given, Mapping | Set) or not hasattr(given, "__iter__"):
        raise OfftargetError(
            f"{what} must be a list of (prompt, response), or a file with those two columns, "
            f"not a {type(given).__name__}"
        )
    return [_example(item, f"{what}, example {number}") for number, item in enumerate(given, 1)]


def _example(item: Any, place: str) -> Example:
    if isinstance(item, Mapping):
        item = item, item.get("response")
    if not (isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[1], str)):
        raise OfftargetError(f"{place}: an example is a prompt and the text of a response")
    return Example(as_prompt(item[0], place), item[1])
