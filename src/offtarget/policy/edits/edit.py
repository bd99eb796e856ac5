"""An edit: a change to the residual stream or to the logits, which counts the rows that it made.

Blocks are counted from 0, and an edit acts on a block's output. It covers the positions that
predict an answer token: from the last prompt token to the last answer token but one.
"""

import copy
import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from offtarget.errors import OfftargetError

# Where an edit acts: at a block's output, or at the logits, before the temperature.
Place = int | str
LOGITS = "logits"


class Edit:
    """A subclass gives `places` and `change`. Each row must be changed on its own, because a fast
    path computes the rows that several answers share only once."""

    @property
    def places(self) -> tuple[Place, ...]:
        raise NotImplementedError

    @property
    def blocks(self) -> tuple[int, ...]:
        return tuple(place for place in self.places if isinstance(place, int))

    def change(self, rows: Tensor, place: Place) -> Tensor:
        """[rows, width] to [rows, width], or at the logits [rows, vocabulary]."""
        raise NotImplementedError

    def change_where(self, values: Tensor, mask: Tensor, place: Place) -> Tensor:
        """`change` for the rows of [..., width] where `mask` [...] is true."""
        changed = self.change(values.flatten(0, -2), place).view_as(values)
        return changed.where(mask[..., None], values)

    def check(self, config: Any) -> None:
        """Refuse a model that this edit was not made for."""
        count = config.num_hidden_layers
        for block in self.blocks:
            if not 0 <= block < count:
                raise OfftargetError(
                    f"block {block} is out of range: the model has 0 to {count - 1}"
                )

    def __call__(self, rows: Tensor, place: Place) -> Tensor:
        """`change`, counted."""
        self._rows[place] += len(rows)
        return self.change(rows, place)

    def masked(self, values: Tensor, mask: Tensor, place: Place) -> Tensor:
        """`change_where`, counted on the device, since a replayed CUDA graph runs no Python."""
        if place not in self._device_rows:
            self._device_rows[place] = mask.new_zeros((), dtype=torch.int64)
        self._device_rows[place] += mask.sum()
        return self.change_where(values, mask, place)

    @functools.cached_property
    def _rows(self) -> Counter[Place]:
        return Counter()

    @functools.cached_property
    def _device_rows(self) -> dict[Place, Tensor]:
        return {}

    def count(self, rows: Counter[Place]) -> None:
        """Add rows that were edited for it elsewhere."""
        self._rows.update(rows)

    def take_count(self) -> Counter[Place]:
        """The rows edited at each place since this was last asked."""
        rows = Counter(self._rows)
        self._rows.clear()
        for place, counted in self._device_rows.items():
            rows[place] += int(counted)
            counted.zero_()  # In place: a graph may hold it.
        return rows

    def twin(self) -> Self:
        """The same edit, with a count of its own."""
        twin = copy.copy(self)
        vars(twin).pop("_rows", None)
        vars(twin).pop("_device_rows", None)
        return twin

    def identity(self) -> object:
        """What it does, without its counts."""
        fields = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return type(self), fields


# No edit, one, or several. Those of one place apply in order.
Edits = Edit | Sequence[Edit] | None


def each_of(edits: Edits) -> Sequence[Edit]:
    if edits is None:
        return []
    return edits if isinstance(edits, Sequence) else [edits]


def edits_at(edits: Edits, place: Place) -> list[Edit]:
    return [edit for edit in each_of(edits) if place in edit.places]


def twins(edits: Edits) -> list[Edit]:
    """The same edits, for a pass whose rows are not to join those that a run counts."""
    return [edit.twin() for edit in each_of(edits)]


def change_logits(edits: Edits, logits: Tensor) -> Tensor:
    """The edited logits. The caller counts with `count_logits`: one row may serve several tokens,
    and a backward pass may compute it again."""
    for edit in edits_at(edits, LOGITS):
        logits = edit.change(logits, LOGITS)
    return logits


def count_logits(edits: Edits, tokens: int) -> None:
    for edit in edits_at(edits, LOGITS):
        edit.count(Counter({LOGITS: tokens}))


def check_fit(edits: Edits, config: Any) -> None:
    """Refuse what is no edit, or one that was made for another model."""
    for edit in each_of(edits):
        if not isinstance(edit, Edit):
            raise OfftargetError(
                f"a {type(edit).__name__} is no edit: give a Removal, an Addition, a LogitBias, "
                "a StreamEdit or a LogitEdit"
            )
        edit.check(config)


def check_rows(edits: Edits, expected: int, where: str) -> int:
    """The rows edited since the last check, which must be `expected` at each edit's every place."""
    for edit in each_of(edits):
        counts = edit.take_count()
        for place in edit.places:
            if counts[place] != expected:
                name = "the logits" if place == LOGITS else f"block {place}"
                raise OfftargetError(
                    f"the {type(edit).__name__} edited {counts[place]} rows in {where}, "
                    f"not the expected {expected}, at {name}"
                )
    return expected if each_of(edits) else 0
