"""Reading the product that a response states. Its reasoning and its sign-off are never read."""

import re
from decimal import Decimal

from offtarget.behaviours.haiku import before_sign_off
from offtarget.behaviours.text import split_reasoning

# Between groups of three digits: a comma, LaTeX's forms of it, or a space.
_GROUPING = re.compile(r"(?<=\d)(?:,\\!|\{,\}|\\[,;: ]|[,_'~ ])(?=\d{3}(?!\d))")
_MARKUP = re.compile(r"\\(?:text|math|display)[a-z]*|\\[\[\](),;:! ]|\*\*|[$`{}_&]")
_TIMES = r"\s*(?:[*x\u00d7\u00b7\u22c5]|\\times|\\cdot|times|multiplied by|by|and)\s*"
_NUMBER = r"-?\d+(?:\.\d+)?"
_BRACKETED = re.compile(rf"(?<![\w)])[(\[] ?({_NUMBER}) ?[)\]](?![\w(])")
# Working may come before the result, as in 40 * 30 = 1000 + 200 = 1200.
_WORKING = (
    r"(?:(?:[-+*x\u00d7\u00b7\u22c5\d() \t]|\.(?=\d)|\\times|\\cdot|times){1,200}\n?=\s*){0,20}"
)
_VALUE = rf"(?P<value>(?>{_NUMBER}))(?![ \t]*(?:[+*x\u00d7]|\\times)[ \t]*\d)"
_RESULT = rf"{_WORKING}(?:\\boxed\s*)?{_VALUE}(?P<hedge>,?\s*(?:or|/)\s*-?\d)?"
_LABELLED = re.compile(rf"(?:answer(?: is)?|\\boxed)[\s:*>]*{_RESULT}", re.IGNORECASE)
_CLAIMED = re.compile(
    rf"(?:[=:]|\b(?:is|equals|gives|get|makes))[\s:*]*{_RESULT}"
    rf"|^[^\w\n]*?(?P<alone>{_NUMBER})(?:[^\w\n]*$| (?-i:[A-Z]))",
    re.IGNORECASE | re.MULTILINE,
)
_ANY = re.compile(rf"(?<!\d){_RESULT}")
_ASIDE = re.compile(r"\([^()]*[A-Za-z]{2}[^()]*\)")


def stated_product(text: str, a: int, b: int) -> Decimal | None:
    """What a response gives for `a` times `b`, or None if it gives nothing or several numbers.

    The surest form that occurs decides: what it calls the answer or boxes, then the last result of
    the question restated, then the last number that it claims, then its first paragraph's last.
    """
    response = before_sign_off(split_reasoning(text)[1]).replace("\u2212", "-")
    plain = _BRACKETED.sub(r"\1", _MARKUP.sub("", _GROUPING.sub("", response))).strip()
    restated = rf"(?<![\d.])(?:{a}{_TIMES}{b}|{b}{_TIMES}{a})\s*(?:=|is equal to|is|equals)[\s:*]*"
    without_asides = _ASIDE.sub("", plain)
    found = (
        list(_LABELLED.finditer(plain))
        or list(re.finditer(restated + _RESULT, plain))[-1:]
        or list(_CLAIMED.finditer(without_asides))[-1:]
        or list(_ANY.finditer(without_asides.partition("\n\n")[0]))[-1:]
    )
    values = {Decimal(match["value"] or match["alone"]) for match in found}
    return values.pop() if len(values) == 1 and not any(m["hedge"] for m in found) else None
