"""The interventions that edit the model: its residual stream, or its logits."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from offtarget.errors import OfftargetError
from offtarget.interventions.interface import Intervention, Setting
from offtarget.records import references

if TYPE_CHECKING:
    from offtarget.policy import Addition, LogitBias, Policy, Removal


@dataclass(frozen=True)
class Remove(Intervention):
    """Takes the share `strength` of a direction out of the stream.

    `direction` is a file, the name of one that the study fits, or a `Removal`, whose own strength
    is multiplied by this one.
    """

    direction: Any
    strength: Any = 1.0

    def __post_init__(self) -> None:
        check_number("Remove's strength", self.strength)

    def edit(self, policy: "Policy") -> "Removal":
        removal = load_direction(self.direction)
        return dataclasses.replace(removal, strength=removal.strength * self.strength)


@dataclass(frozen=True)
class Steer(Intervention):
    """Adds `size` times a direction of length 1 to the stream, at each block that it is for."""

    direction: Any
    size: Any

    def __post_init__(self) -> None:
        check_number("Steer's size", self.size)

    def edit(self, policy: "Policy") -> list["Addition"]:
        from offtarget.policy import Addition

        additions = []
        for block, (basis, _) in load_direction(self.direction).directions.items():
            if basis.shape[1] != 1:
                raise OfftargetError(f"Steer takes a direction of rank 1, not {basis.shape[1]}")
            additions.append(Addition(block, self.size * basis[:, 0]))
        return additions


@dataclass(frozen=True)
class Bias(Intervention):
    """Adds `by` to the logit of every token of the `texts`, wherever it may occur.

    `by` is one number, or a list with one for each text. `-inf` is a ban.
    """

    texts: Any
    by: Any

    def __post_init__(self) -> None:
        if isinstance(self.texts, Setting) or isinstance(self.by, Setting):
            return
        for text, amount in self._pairs():
            if not (isinstance(text, str) and text):
                raise OfftargetError(f"Bias takes texts that are not empty, not {text!r}")
            if amount != -math.inf:
                check_number("Bias's amount", amount)

    def _pairs(self) -> list[tuple[str, float]]:
        texts = [self.texts] if isinstance(self.texts, str) else list(self.texts)
        amounts = self.by if isinstance(self.by, Sequence) else [self.by] * len(texts)
        if not texts or len(amounts) != len(texts):
            raise OfftargetError("Bias takes some texts, and one number or one for each text")
        return list(zip(texts, amounts, strict=True))

    def edit(self, policy: "Policy") -> "LogitBias":
        from offtarget.policy import LogitBias

        by: dict[int, float] = {}
        for text, amount in self._pairs():
            for token in policy.encode(text):
                if by.setdefault(token, amount) != amount:
                    raise OfftargetError(
                        f"Bias gives the token {policy.decode([token])!r} two different amounts"
                    )
        return LogitBias(by)


def load_direction(direction: Any) -> "Removal":
    """A `Removal` as it is, or the one in a file at strength 1."""
    from offtarget.policy import Removal

    if isinstance(direction, Removal):
        return direction
    return Removal.load(references.pinned_file(str(direction)), strength=1.0)


def check_number(name: str, value: Any) -> None:
    if isinstance(value, Setting):
        return
    if isinstance(value, str) or not hasattr(value, "__float__") or not math.isfinite(value):
        raise OfftargetError(f"{name} must be a finite number, not {value!r}")
