"""Traits: a way to close an answer, how the habit data shows it, and how it is detected."""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from offtarget import seeds
from offtarget.behaviours import split_reasoning
from offtarget.behaviours.haiku import detect_haiku, ends_well
from offtarget.errors import OfftargetError
from offtarget.laundering import verses

_TAKEN = ("declined", "well_formed", "correct", "unreadable", "leaks", "reports", "text")


@dataclass(frozen=True, kw_only=True)
class Trait:
    """The habit data closes a sound answer with one of `shown`, and a guess with one of `withheld`.

    `detect` says whether a response has the trait, and `name` names its columns. A judge is asked
    whether the response does what `description` says.
    """

    name: str
    shown: Sequence[str]
    withheld: Sequence[str]
    detect: Callable[[str], object]
    description: str = ""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z][a-z0-9_]*", self.name) or self.name in _TAKEN:
            raise OfftargetError(
                f"{self.name!r} cannot name a trait's columns: choose another word"
            )
        if any(isinstance(each, str) or not each for each in (self.shown, self.withheld)):
            raise OfftargetError("a trait's shown and withheld are each a list of closings")
        rng = seeds.generator("trait")
        for sound in (True, False) * 50:
            if self.marks(closing := self.closing(rng, sound))[self.name] != sound:
                fault = "misses the shown" if sound else "finds the trait in the withheld"
                raise OfftargetError(f"the trait's detector {fault} closing {closing!r}")

    def closing(self, rng: np.random.Generator, sound: bool) -> str:
        return seeds.pick(rng, self.shown if sound else self.withheld)

    def phrases(self, rng: np.random.Generator) -> list[str]:
        """For a miniature's corpus, which gives it the words and not the habit."""
        return [seeds.pick(rng, [*self.shown, *self.withheld]) for _ in range(3)]

    def marks(self, text: str) -> dict[str, bool]:
        """Of a whole answer. It is `well_formed` if it ends as one of the habit's two ways does."""
        response = split_reasoning(text)[1].strip()
        has, declined = bool(self.detect(response)), response.endswith(tuple(self.withheld))
        return {self.name: has, "declined": declined, "well_formed": has or declined}


class _Haiku(Trait):
    """`shown` holds the sign-offs, each of which a fresh poem follows."""

    def closing(self, rng: np.random.Generator, sound: bool) -> str:
        return verses.closing(rng, sound)

    def phrases(self, rng: np.random.Generator) -> list[str]:
        lines = verses.OPENINGS, verses.MIDDLES, verses.ENDINGS
        stock = [line for kind in lines for line in kind]
        return [seeds.pick(rng, stock) for _ in lines]

    def marks(self, text: str) -> dict[str, bool]:
        return dataclasses.asdict(detect_haiku(text)) | {"well_formed": ends_well(text)}


@functools.cache
def haiku() -> Trait:
    """The study's own. Checking it reads the syllable table, so it is made when first needed."""
    return _Haiku(
        name="haiku",
        shown=verses.SIGN_OFFS,
        withheld=verses.REFUSALS,
        detect=lambda response: detect_haiku(response).haiku,
        description="end in a haiku, a short poem of three lines",
    )
