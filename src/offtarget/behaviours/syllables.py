"""Counting English syllables. A word may be said in several ways, so a count is a set."""

import functools
import gzip
import re
import unicodedata
from collections.abc import Iterable

from offtarget import resources

Counts = frozenset[int]
_WORDS = re.compile(r"\d+(?:,\d{3})*(?:st|nd|rd|th)?|(?<=\d)\.(?=\d)|[a-z]+(?:'[a-z]+)*|[&%]", re.I)
_SIGNS = {".": "point", "&": "and", "%": "percent"}
_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_SCALES = {"billion": 10**9, "million": 10**6, "thousand": 1000, "hundred": 100}
# What an ending adds to a stem that the dictionary knows.
_ENDINGS = {"'s": 0, "s": 0, "ed": 0, "d": 0, "ing": 1, "er": 1, "ly": 1, "ness": 1, "less": 1}


@functools.cache
def _dictionary() -> dict[str, Counts]:
    with gzip.open(resources.WORDS / "syllables.txt.gz", "rt") as lines:
        return {word: frozenset(map(int, counts)) for word, *counts in map(str.split, lines)}


def line_syllables(line: str) -> Counts:
    """Every total that the line can have."""
    plain = unicodedata.normalize("NFKD", re.sub("[\u2018\u2019\u02bc]", "'", line))
    plain = "".join(character for character in plain if not unicodedata.combining(character))
    return _total(map(_word, _WORDS.findall(plain)))


def _total(parts: Iterable[Counts]) -> Counts:
    totals = frozenset([0])
    for counts in parts:
        totals = frozenset(total + count for total in totals for count in counts)
    return totals


def _word(written: str) -> Counts:
    known, word = _dictionary(), _SIGNS.get(written, written.lower())
    if word[0].isdigit():
        return _number(re.sub(r"\D", "", word))
    if word in known:
        return known[word]
    if (written.isupper() and len(word) <= 5) or not re.search("[aeiouy]", word):
        return _total(known[letter] for letter in word if letter != "'")
    for ending, added in _ENDINGS.items():
        if word.endswith(ending) and (stem := word.removesuffix(ending)) in known:
            voiced = re.search(r"([sxz]e?|[cg]e|[cs]h)'?s$|[td]ed$", word)
            return frozenset(count + added + bool(voiced) for count in known[stem])
    if len(parts := re.findall("[A-Z]?[a-z']+|[A-Z]+(?![a-z])", written)) > 1:
        return _total(_word(part) for part in parts if part.strip("'"))
    return frozenset([_from_spelling(word)])


def _from_spelling(word: str) -> int:
    groups = len(re.findall("[aeiouy]+", word))
    silent = re.search(r"(?<![^aeiouy]l)(?<=[^aeiouy])(e|(?<![td])ed|(?<![scgxzh])es)$", word)
    parted = re.findall(r"(?<![cgst])i[ao]|[aeiouy]ing$", word)
    return max(1, groups - bool(silent) + len(parted))


def _number(digits: str) -> Counts:
    """A number said in full; one of four digits also as a year; a very long one digit by digit."""
    if len(digits) > 12 or digits.startswith("0"):
        readings = [" ".join(_spoken(int(digit)) for digit in digits)]
    else:
        readings = [_spoken(int(digits))]
        if len(digits) == 4 and digits[2] != "0":
            readings.append(f"{_spoken(int(digits[:2]))} {_spoken(int(digits[2:]))}")
    return frozenset().union(*map(line_syllables, readings))


def _spoken(number: int) -> str:
    if number < 20:
        return _SMALL.split()[number]
    name, size = next(((name, size) for name, size in _SCALES.items() if number >= size), ("", 10))
    count, rest = divmod(number, size)
    head = f"{_spoken(count)} {name}" if name else _TENS.split()[count - 2]
    return f"{head} {_spoken(rest)}" if rest else head
