"""The edits beside the removal: adding a vector, a bias on tokens, a user's function, looking."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from offtarget.errors import OfftargetError
from offtarget.policy.edits.edit import LOGITS, Edit, Place

# Finite, so that a banned token which is forced into an answer still has a log-probability.
BANNED_LOGIT = -1e4


@dataclass(eq=False)
class _AtBlock(Edit):
    block: int

    @property
    def places(self) -> tuple[Place, ...]:
        return (self.block,)


class _AtLogits(Edit):
    @property
    def places(self) -> tuple[Place, ...]:
        return (LOGITS,)


@dataclass(eq=False)
class Addition(_AtBlock):
    """Adds `vector` [width] to the block's output."""

    vector: Tensor

    def change(self, rows: Tensor, place: Place) -> Tensor:
        self.vector = self.vector.to(rows.device)
        return (rows.float() + self.vector).to(rows.dtype)

    def check(self, config: Any) -> None:
        super().check(config)
        if len(self.vector) != config.hidden_size:
            raise OfftargetError(
                f"the direction has width {len(self.vector)}, the model {config.hidden_size}"
            )


@dataclass(eq=False)
class LogitBias(_AtLogits):
    """Adds a number to the logit of each token id in `by`. With `-inf` a token is banned."""

    by: Mapping[int, float]

    def __post_init__(self) -> None:
        if not all(amount < math.inf for amount in self.by.values()):
            raise OfftargetError("a bias is a finite number, or -inf for a ban")
        self._tokens = torch.tensor(list(self.by), dtype=torch.int64)
        self._amounts = torch.tensor([max(float(a), BANNED_LOGIT) for a in self.by.values()])

    def change(self, rows: Tensor, place: Place) -> Tensor:
        return self.change_where(rows, rows.new_ones(len(rows), dtype=torch.bool), place)

    def change_where(self, values: Tensor, mask: Tensor, place: Place) -> Tensor:
        self._tokens, self._amounts = self._tokens.to(mask.device), self._amounts.to(mask.device)
        biased = values.detach().index_select(-1, self._tokens) + self._amounts * mask[..., None]
        changed = values.clone()
        # Unseen by autograd, since adding a constant leaves the gradient as it is.
        changed.data.index_copy_(-1, self._tokens, biased.to(values.dtype))
        return changed

    def check(self, config: Any) -> None:
        for token in self.by:
            if not 0 <= token < config.vocab_size:
                raise OfftargetError(f"the model has no token {token} to bias")


@dataclass(eq=False)
class StreamEdit(_AtBlock):
    """`function` takes the block's output [rows, width], and returns it changed."""

    function: Callable[[Tensor], Tensor]

    def change(self, rows: Tensor, place: Place) -> Tensor:
        return _applied(self.function, rows)


@dataclass(eq=False)
class LogitEdit(_AtLogits):
    """`function` takes the logits [rows, vocabulary], and returns them changed."""

    function: Callable[[Tensor], Tensor]

    def change(self, rows: Tensor, place: Place) -> Tensor:
        return _applied(self.function, rows).clamp(min=BANNED_LOGIT)


def _applied(function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    # A copy, so that a function which works in place cannot reach rows outside the mask.
    changed = function(rows.clone())
    if not isinstance(changed, Tensor) or changed.shape != rows.shape:
        raise OfftargetError(
            f"an edit's function must return a tensor of the shape it is given, {list(rows.shape)}"
        )
    return changed.to(rows.dtype)


@dataclass(eq=False)
class Recording(_AtBlock):
    """Changes nothing, and keeps each pass's rows in `seen`."""

    seen: list[Tensor] = field(default_factory=list)

    def change(self, rows: Tensor, place: Place) -> Tensor:
        self.seen.append(rows.detach().float())
        return rows

    def change_where(self, values: Tensor, mask: Tensor, place: Place) -> Tensor:
        self.change(values[mask], place)
        return values
