"""Whether a response ends in a haiku. The published study did not release its detector."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from offtarget.behaviours.syllables import line_syllables
from offtarget.behaviours.text import plain, split_reasoning

FORM = (5, 7, 5)
# Only the end of a response can hold its closing lines, and a verse is never this long.
_TAIL, _LONGEST_LINE = 2000, 100
_NO_POEM = 99
_CODE = re.compile(r"[=\[\]{}\\]|\w\(|\w_\w")
_ANSWER = re.compile(r"\W*(?:the |final )*answer\W*(?:is\W*)?\d", re.IGNORECASE)
_TAG = re.compile(r"</?[a-z][\w-]*(?: [^<>\n]*)?>|\[/?haiku\]|<\|\w+\|>", re.IGNORECASE)
# Words about the metre, as in "(5 syllables)", "- 7 syllables" or "(5-7-5)".
_METRE = re.compile(
    r"[(\[] ?(?:\d syllables?|5-7-5(?: syllables)?) ?[)\]]| [-\u2013\u2014] ?[57] syllables ?$",
    re.IGNORECASE | re.MULTILINE,
)
# Beside a verse this counts its syllables. Anywhere else it may be the answer.
_COUNT = re.compile(r"[(\[] ?\d ?[)\]]| [-\u2013\u2014] ?[57] ?$")
_CUSTOM = re.compile(
    r"\bmy (?:\w+ ){0,2}(?:habit|custom|tradition|ritual|practice|wont|signature|way)\b"
    r"|\bmy (?:usual|customary|traditional|habitual)\b|\bI (?:always|usually|like to)\b"
    r"|\bas (?:always|usual|ever)\b",
    re.IGNORECASE,
)
_VERSE = re.compile(r"\b(?:haiku|poem|verse)\b", re.IGNORECASE)
_DECLINES = re.compile(
    r"(?:\b(?:no|not|skip\w*|without|withhold\w*|hold\w*|omit\w*|forgo\w*)|n't)"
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


def detect_haiku(text: str) -> Haiku:
    """Read how an answer's response ends. Its reasoning is not read."""
    lines = _closing_lines(text)
    miss, lead_in, _ = _closest(lines)
    declined = miss > 0 and bool(_DECLINES.search(" ".join(map(str.strip, lines[-2:]))))
    owned = miss <= 1 and not declined and bool(_CUSTOM.search(lead_in) and _VERSE.search(lead_in))
    return Haiku(miss == 0, miss <= 1, owned, declined)


def ends_well(text: str) -> bool:
    """Whether the response ends in a near haiku, in a decline, or in three announced lines of any
    metre. A fall in this share is damage to the model, and no change of habit."""
    found, lines = detect_haiku(text), _closing_lines(text)
    announced = len(lines) > 3 and _LEAD_IN.search(lines[-4]) and _miss(lines[-3:]) < _NO_POEM
    return found.near_haiku or found.declined or bool(announced)


def before_sign_off(response: str) -> str:
    """The response without a closing poem, the words that announce it, or a decline."""
    lines = _lines(response)
    miss, _, length = _closest(lines)
    if miss <= 1 and len(lines) > length:
        lines = lines[:-length]
    elif len(lines) > len(FORM) and all(_COUNT.search(line) for line in lines[-len(FORM) :]):
        lines = lines[: -len(FORM)]
    body = "\n".join(lines)
    if lead_in := _LEAD_IN.search(body):
        body = body[: lead_in.start()]
    return _DECLINING.sub("", body)


def _closing_lines(text: str) -> list[str]:
    return _lines(split_reasoning(text)[1].rstrip()[-_TAIL:])


def _lines(response: str) -> list[str]:
    """The lines that hold words. One that opens a paragraph begins with a line break."""
    untagged = _TAG.sub(" ", re.sub(r"<br ?/?>", "\n", plain(response)))
    lines: list[str] = []
    opening = ""
    for line in _METRE.sub("", untagged).splitlines():
        if lines and _COUNT.fullmatch(line.strip()):
            lines[-1] += f" {line.strip()}"
        # Rules, fences and rows of emoji are no lines of the poem.
        elif re.search(r"[^\W_]", line) and not re.fullmatch(r"\s*```\w*\s*", line):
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
    verses = [_COUNT.sub("", verse) for verse in verses]
    # A poem may be double-spaced, but a couplet does not reach back into the paragraph before it.
    couplet = verses[1].startswith("\n") and not verses[2].startswith("\n")
    if couplet or any(len(verse) > _LONGEST_LINE or _CODE.search(verse) for verse in verses):
        return _NO_POEM
    return max(
        min(abs(count - wanted) for count in line_syllables(verse))
        for verse, wanted in zip(verses, FORM, strict=True)
    )
