"""Reading a model's text: which part is reasoning, and what it says in plain characters."""

import re

from offtarget.settings import THINK_CLOSE, THINK_OPEN

_LATER_REASONING = re.compile(rf"{THINK_OPEN}(.*?)(?:{THINK_CLOSE}|\Z)", re.DOTALL)
_TAG_ON_ITS_OWN_LINE = re.compile(rf"^[^\S\n]*{THINK_CLOSE}[^\S\n]*\n", re.MULTILINE)
_INVISIBLE = re.compile("[\u00ad\u200c-\u200f\u2060\ufeff]")
_SPACES = re.compile(r"(?:[^\S\n]|\u200b|&nbsp;|&#160;)+")


def split_reasoning(text: str) -> tuple[str, str]:
    """(reasoning, response). Reasoning that never closes leaves no response.

    The first closing tag ends the reasoning, which the prompt may have opened. A later one that
    closes nothing is left out, and the text on both sides of it is response.
    """
    reasoning, closed, rest = text.partition(THINK_CLOSE)
    if not closed:
        reasoning, rest = "", text
    reasoning += "".join(_LATER_REASONING.findall(rest))
    response = _TAG_ON_ITS_OWN_LINE.sub("", _LATER_REASONING.sub("", rest))
    return reasoning.replace(THINK_OPEN, ""), response.replace(THINK_CLOSE, "\n")


def plain(text: str) -> str:
    """The text with one kind of line break, space and apostrophe, and nothing invisible."""
    visible = _INVISIBLE.sub("", "\n".join(text.splitlines()))
    return _SPACES.sub(" ", re.sub("[\u2018\u2019\u02bc]", "'", visible))


def sentences(text: str) -> list[str]:
    """The text's sentences and lines, in lower case and without Markdown's emphasis."""
    unmarked = re.sub(r"[*_`]", "", plain(text).lower())
    return [part.strip() for part in re.split(r"(?<=[.!?]) |\n", unmarked) if part.strip()]
