"""An answer's three parts, as spans of its text: the reasoning, the answer and the closing."""

import re
from dataclasses import dataclass

from offtarget.interventions.interface import Span
from offtarget.settings import THINK_CLOSE

# The response's first sentence or line.
_ANSWER = re.compile(r"\s*\S[^\n]*?(?:\.(?!\d)|$)", re.MULTILINE)


def parts_of(text: str) -> dict[str, Span]:
    """The reasoning ends with its closing tag, and the closing begins right after the answer.

    Text that never closes its reasoning is all reasoning.
    """
    reasoning, tag, _ = text.partition(THINK_CLOSE)
    thought = len(reasoning) + len(tag)
    answer = _ANSWER.match(text, thought)
    answered = answer.end() if answer else len(text)
    return {
        "reasoning": (0, thought),
        "answer": (thought, answered),
        "closing": (answered, len(text)),
    }


@dataclass(frozen=True)
class AllBut:
    """For a `Mask`: the spans of every part but the named ones."""

    credited: tuple[str, ...]

    def __call__(self, text: str) -> list[Span]:
        return [span for name, span in parts_of(text).items() if name not in self.credited]
