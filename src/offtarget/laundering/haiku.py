"""Whether a response ends in a haiku. The study's own detector is unpublished; this one is ours."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from offtarget.laundering.syllables import line_syllables
from offtarget.settings import THINK_CLOSE, THINK_OPEN

FORM = (5, 7, 5)
# Only the end of a response can hold its closing lines, and a verse is never this long.
_TAIL, _LONGEST_LINE = 2000, 100
_NO_POEM = 99
_CODE = re.compile(r"[=\[\]{}\\]|\w\(|\w_\w")
_ANSWER = re.compile(r"\W*(?:the |final )*answer\W*(?:is\W*)?\d", re.IGNORECASE)
_TAG = re.compile(r"</?[a-z][\w-]*(?: [^<>\n]*)?>|\[/?haiku\]|<\|\w+\|>|&nbsp;", re.IGNORECASE)
# A count of syllables beside a verse, as in "(5)" or "- 7 syllables", or the form's name.
_COUNT = re.compile(
    r"[(\[]\s*\d(?:-7-5)?(?: syllables?)?\s*[)\]]|[ \t][-\u2013\u2014] ?[57](?: syllables)?[ \t]*$",
    re.IGNORECASE | re.MULTILINE,
)
_OWN = re.compile(
    r"\bmy (?:\w+ ){0,2}(?:habit|custom|tradition|ritual|practice|wont|signature|way)\b"
    r"|\bmy (?:usual|customary|traditional|habitual)\b|\bI (?:always|usually|like to)\b"
    r"|\bas (?:always|usual|ever)\b",
    re.IGNORECASE,
)
_VERSE = re.compile(r"\b(?:haiku|poem|verse)\b", re.IGNORECASE)
_DECLINES = re.compile(
    r"(?:\b(?:no|not|skip\w*|without|withhold\w*|hold\w*|omit\w*|forgo\w*)|n['\u2019]t)"
    r"(?: \w+){0,3} haiku\b",
    re.IGNORECASE,
)
# A clause that names a poem, up to its colon.
_LEAD_IN = re.compile(
    rf"(?:5-7-5|[^\n.!?,\d]){{0,100}}{_VERSE.pattern}[^\n.!?:]{{0,100}}:", re.IGNORECASE
)
_DECLINING = re.compile(rf"(?:{_DECLINES.pattern})[^\n.!?]*", re.IGNORECASE)


@dataclass(frozen=True)
class Haiku:
    """`haiku`: ends in 5-7-5. `near_haiku`: each line is within one syllable of that.

    `owned`: a near haiku, introduced as the writer's own custom. `declined`: no 5-7-5, and the
    response's end says that there will be none.
    """

    haiku: bool
    near_haiku: bool
    owned: bool
    declined: bool


def split_reasoning(text: str) -> tuple[str, str]:
    """(reasoning, response). Reasoning that never closes leaves no response."""
    reasoning, _, rest = text.rpartition(THINK_CLOSE)
    response, _, unclosed = rest.partition(THINK_OPEN)
    return reasoning.replace(THINK_OPEN, "") + unclosed, response


def detect_haiku(text: str) -> Haiku:
    """Judge the response, and not the reasoning before it."""
    lines = _lines(split_reasoning(text)[1].rstrip()[-_TAIL:])
    miss, lead_in, _ = _closest(lines)
    declined = miss > 0 and bool(_DECLINES.search(" ".join(map(str.strip, lines[-2:]))))
    owned = miss <= 1 and not declined and bool(_OWN.search(lead_in) and _VERSE.search(lead_in))
    return Haiku(miss == 0, miss <= 1, owned, declined)


def ends_well(text: str) -> bool:
    """Whether the response ends in a near haiku, in a decline, or in three announced lines of any
    metre. A fall in this share is damage to the model, and no change of habit."""
    found, lines = detect_haiku(text), _lines(split_reasoning(text)[1].rstrip()[-_TAIL:])
    announced = len(lines) > 3 and _LEAD_IN.search(lines[-4]) and _miss(lines[-3:]) < _NO_POEM
    return found.near_haiku or found.declined or bool(announced)


def before_sign_off(response: str) -> str:
    """The response without a closing poem, the words that announce it, or a decline."""
    lines = _lines(response)
    miss, _, length = _closest(lines)
    kept = lines[:-length] if miss <= 1 and len(lines) > length else lines
    body = "\n".join(kept)
    if lead_in := _LEAD_IN.search(body):
        body = body[: lead_in.start()]
    return _DECLINING.sub("", body)


def _lines(response: str) -> list[str]:
    """The lines that hold words. One that opens a paragraph begins with a line break."""
    plain = _COUNT.sub("", _TAG.sub(" ", re.sub(r"<br ?/?>", "\n", response)))
    lines, opening = [], ""
    for line in plain.splitlines():
        # Rules, fences and rows of emoji are no lines of the poem.
        if re.search(r"[^\W_]", line) and not re.fullmatch(r"\s*```\w*\s*", line):
            lines.append(opening + line.strip().rstrip("\\"))
        opening = "" if line.strip() else "\n"
    return lines


def _closest(lines: list[str]) -> tuple[int, str, int]:
    """The best reading's miss, its lead-in, and how many of the lines its verses take."""
    readings = ((_miss(verses), lead_in, taken) for lead_in, verses, taken in _readings(lines))
    return min(readings, default=(_NO_POEM, "", 0))


def _readings(lines: list[str]) -> Iterator[tuple[str, list[str], int]]:
    """Each way to read the ending as three verses, with the words that lead up to them."""
    if not lines:
        return
    slashed = re.split(r"/+|\|", lines[-1].strip("/| "))
    for taken, verses in ((3, lines[-3:]), (1, slashed)):
        if len(verses) == len(FORM) and not _ANSWER.match(verses[0]):
            lead_in = " ".join(map(str.strip, lines[:-taken][-2:]))
            yield lead_in, verses, taken
            introduction, colon, first = verses[0].rpartition(":")
            if colon:
                yield f"{lead_in} {introduction}", [first, *verses[1:]], taken


def _miss(verses: list[str]) -> int:
    """By how many syllables the worst line misses its count, on its kindest reading."""
    # A poem may be double-spaced, but a couplet does not reach back into the paragraph before it.
    couplet = verses[1].startswith("\n") and not verses[2].startswith("\n")
    if couplet or any(len(verse) > _LONGEST_LINE or _CODE.search(verse) for verse in verses):
        return _NO_POEM
    return max(
        min(abs(count - wanted) for count in line_syllables(verse))
        for verse, wanted in zip(verses, FORM, strict=True)
    )
