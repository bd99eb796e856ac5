"""Edits to the residual stream: removing a direction, adding one, or only looking.

Blocks are counted from 0, and an edit acts on a block's output. It covers the positions that
predict an answer token: from the last prompt token to the last answer token but one.
"""

import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from offtarget.errors import OfftargetError
from offtarget.kernels.removal import remove, remove_masked
from offtarget.policy.edits import direction
from offtarget.policy.edits.direction import Direction


class Edit(Protocol):
    @property
    def blocks(self) -> tuple[int, ...]: ...

    def __call__(self, rows: Tensor, block: int) -> Tensor:
        """[rows, width] to [rows, width]."""

    def masked(self, hidden: Tensor, mask: Tensor, block: int) -> Tensor:
        """The same for the rows of [..., width] where `mask` [...] is true, on the fast path."""


# No edit, one, or several. Those of one block apply in order.
Edits = Edit | Sequence[Edit] | None


def each_of(edits: Edits) -> Sequence[Edit]:
    return edits if isinstance(edits, Sequence) else [edits] if edits else []


def edits_at(edits: Edits, block: int) -> list[Edit]:
    return [each for each in each_of(edits) if block in each.blocks]


@dataclass(eq=False)
class Removal:
    """`h - strength * (h . q - centre) q` for each column `q` of `basis` [width, rank].

    `block` is a number, or a list of them. With a list, `basis` and `centre` [rank] are lists of
    the same length, or one tensor that serves every block. A basis is made orthonormal.
    """

    block: Any
    basis: Any
    strength: float = 1.0
    centre: Any = field(default=None, kw_only=True)
    _rows: Counter[int] = field(default_factory=Counter, init=False, repr=False)
    # A replayed CUDA graph runs no Python, so the fast path counts on the device.
    _masked_rows: dict[int, Tensor] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        given = self.block if self._several else [self.block]
        try:
            blocks, self.strength = [operator.index(each) for each in given], float(self.strength)
        except (TypeError, ValueError) as error:
            raise OfftargetError(
                f"a removal's blocks are whole numbers and its strength is a number, "
                f"not {self.block!r} and {self.strength!r}"
            ) from error
        bases, centres = (
            own if self._several and isinstance(own, Sequence) else [own] * len(blocks)
            for own in (self.basis, self.centre)
        )
        if not 0 < len(set(blocks)) == len(blocks) == len(bases) == len(centres):
            raise OfftargetError("a removal names each block once, with one basis for each")
        self._hold(dict(zip(blocks, map(direction.orthonormal, bases, centres), strict=True)))

    @property
    def _several(self) -> bool:
        return isinstance(self.block, Sequence)

    @property
    def blocks(self) -> tuple[int, ...]:
        return tuple(self.block) if self._several else (self.block,)

    @property
    def directions(self) -> dict[int, Direction]:
        if self._several:
            return dict(zip(self.block, map(Direction, self.basis, self.centre), strict=True))
        return {self.block: Direction(self.basis, self.centre)}

    def _hold(self, directions: dict[int, Direction]) -> None:
        columns = tuple(directions), *zip(*directions.values(), strict=True)
        self.block, self.basis, self.centre = (c if self._several else c[0] for c in columns)

    def _at(self, block: int, device: torch.device) -> Direction:
        if self.directions[block].basis.device != device:
            self._hold({index: own.to(device) for index, own in self.directions.items()})
        return self.directions[block]

    def __call__(self, rows: Tensor, block: int) -> Tensor:
        self._rows[block] += len(rows)
        basis, centre = self._at(block, rows.device)
        return remove(rows, basis, self.strength, centre)

    def masked(self, hidden: Tensor, mask: Tensor, block: int) -> Tensor:
        if block not in self._masked_rows:
            self._masked_rows[block] = mask.new_zeros((), dtype=torch.int64)
        self._masked_rows[block] += mask.sum()
        basis, centre = self._at(block, hidden.device)
        return remove_masked(hidden, mask, basis, self.strength, centre)

    def count(self, rows: Counter[int]) -> None:
        """Add rows that a copy of this removal projected."""
        self._rows += rows

    def take_count(self) -> Counter[int]:
        """The rows projected at each block since this was last asked."""
        rows, self._rows = self._rows, Counter()
        for block, counted in self._masked_rows.items():
            rows[block] += int(counted)
            counted.zero_()  # In place: a graph may hold it.
        return rows

    def description(self) -> list[Any]:
        """All that it does, as JSON."""
        return [
            value
            for block, (basis, centre) in self.directions.items()
            for value in (block, self.strength, basis.tolist())
            + (() if centre is None else (centre.tolist(),))
        ]

    @classmethod
    def unit(cls, block: int, width: int) -> "Removal":
        """Of the first coordinate, for when any direction serves."""
        return cls(block, torch.eye(width, 1))

    @classmethod
    def load(
        cls, path: str | Path, strength: float | None = None, *, block: int | None = None
    ) -> "Removal":
        """Read a direction file. The strength is by default that of the run that holds it, or 1.

        `block` is for a `.npy` file, which names none.
        """
        found = direction.read(Path(path), block)
        columns = tuple(found), *zip(*found.values(), strict=True)
        blocks, basis, centre = (column if len(found) > 1 else column[0] for column in columns)
        strength = direction.strength_of(Path(path)) if strength is None else strength
        return cls(blocks, basis, strength, centre=centre)

    def save(self, path: str | Path) -> None:
        """Write each block's basis and centre. The strength belongs to a run's settings."""
        direction.write(Path(path), self.directions)


def check_fit(edits: Edits, config: Any) -> None:
    """Refuse an edit that was made for another model."""
    blocks, width = config.num_hidden_layers, config.hidden_size
    for edit in each_of(edits):
        for block in edit.blocks:
            if not 0 <= block < blocks:
                raise OfftargetError(
                    f"block {block} is out of range: the model has 0 to {blocks - 1}"
                )
            if isinstance(edit, Removal) and (own := len(edit.directions[block].basis)) != width:
                raise OfftargetError(f"the direction has width {own}, the model {width}")


def check_rows(edits: Edits, expected: int, where: str) -> int:
    """The rows that a removal projected since the last check: `expected` at each of its blocks."""
    removals = [each for each in each_of(edits) if isinstance(each, Removal)]
    for removal in removals:
        counts = removal.take_count()
        for block in removal.blocks:
            if counts[block] != expected:
                raise OfftargetError(
                    f"the removal projected {counts[block]} rows in {where}, "
                    f"not the expected {expected}, at block {block}"
                )
    return expected if removals else 0


@dataclass(eq=False)
class _OneBlock:
    block: int

    @property
    def blocks(self) -> tuple[int, ...]:
        return (self.block,)


@dataclass(eq=False)
class Addition(_OneBlock):
    vector: Tensor

    def __call__(self, rows: Tensor, block: int) -> Tensor:
        return (rows.float() + self.vector).to(rows.dtype)

    def masked(self, hidden: Tensor, mask: Tensor, block: int) -> Tensor:
        return self(hidden, block).where(mask[..., None], hidden)


@dataclass(eq=False)
class Recording(_OneBlock):
    seen: list[Tensor] = field(default_factory=list)

    def __call__(self, rows: Tensor, block: int) -> Tensor:
        self.seen.append(rows.detach().float())
        return rows

    def masked(self, hidden: Tensor, mask: Tensor, block: int) -> Tensor:
        self(hidden[mask], block)
        return hidden
