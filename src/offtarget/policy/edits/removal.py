"""The removal: an edit that takes a subspace out of the residual stream."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from offtarget.errors import OfftargetError
from offtarget.kernels.removal import remove, remove_masked
from offtarget.policy.edits import direction
from offtarget.policy.edits.direction import Direction
from offtarget.policy.edits.edit import Edit, Place


@dataclass(eq=False)
class Removal(Edit):
    """`h - strength * (h . q - centre) q` for each column `q` of `basis` [width, rank].

    `block` is a number, or a list of them. With a list, `basis` and `centre` [rank] are lists of
    the same length, or one tensor that serves every block. A basis is made orthonormal.
    """

    block: Any
    basis: Any
    strength: float = 1.0
    centre: Any = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        given = self.block if self._several else [self.block]
        try:
            blocks, self.strength = [operator.index(each) for each in given], float(self.strength)
        except (TypeError, ValueError) as error:
            raise OfftargetError(
                f"a removal's blocks are whole numbers and its strength is a number, "
                f"not {self.block!r} and {self.strength!r}"
            ) from error
        bases, centres = self._per_block(self.basis, blocks), self._per_block(self.centre, blocks)
        if not 0 < len(set(blocks)) == len(blocks) == len(bases) == len(centres):
            raise OfftargetError("a removal names each block once, with one basis for each")
        self._hold(dict(zip(blocks, map(direction.orthonormal, bases, centres), strict=True)))

    def _per_block(self, given: Any, blocks: Sequence[int]) -> Sequence[Any]:
        """One value for each block, from a list of them or from one that serves all."""
        return given if self._several and isinstance(given, Sequence) else [given] * len(blocks)

    @property
    def _several(self) -> bool:
        """Whether the blocks were given as a list, even of one."""
        return isinstance(self.block, Sequence)

    @property
    def places(self) -> tuple[Place, ...]:
        return tuple(self.block) if self._several else (self.block,)

    @property
    def directions(self) -> dict[int, Direction]:
        if self._several:
            return dict(zip(self.block, map(Direction, self.basis, self.centre), strict=True))
        return {self.block: Direction(self.basis, self.centre)}

    def _hold(self, directions: dict[int, Direction]) -> None:
        """Set the fields from these directions, as lists if the blocks were given as one."""
        if self._several:
            self.block = tuple(directions)
            self.basis = tuple(each.basis for each in directions.values())
            self.centre = tuple(each.centre for each in directions.values())
        else:
            [(self.block, (self.basis, self.centre))] = directions.items()

    def _at(self, block: Any, device: torch.device) -> Direction:
        """A block's direction on `device`. All of them move there, and stay."""
        if self.directions[block].basis.device != device:
            self._hold({index: each.to(device) for index, each in self.directions.items()})
        return self.directions[block]

    def change(self, rows: Tensor, place: Place) -> Tensor:
        basis, centre = self._at(place, rows.device)
        return remove(rows, basis, self.strength, centre)

    def change_where(self, values: Tensor, mask: Tensor, place: Place) -> Tensor:
        basis, centre = self._at(place, values.device)
        return remove_masked(values, mask, basis, self.strength, centre)

    def check(self, config: Any) -> None:
        super().check(config)
        for basis, _ in self.directions.values():
            if len(basis) != config.hidden_size:
                raise OfftargetError(
                    f"the direction has width {len(basis)}, the model {config.hidden_size}"
                )

    def identity(self) -> object:
        return self.strength, {block: tuple(each) for block, each in self.directions.items()}

    @classmethod
    def unit(cls, block: int, width: int) -> "Removal":
        """A removal of the stream's first coordinate, for when any direction serves."""
        return cls(block, torch.eye(width, 1))

    @classmethod
    def load(
        cls, path: str | Path, strength: float | None = None, *, block: int | None = None
    ) -> "Removal":
        """Read a direction file. The strength is by default that of the run that holds it, or 1.

        `block` is for a `.npy` file, which names none.
        """
        found = direction.read(Path(path), block)
        strength = direction.strength_of(Path(path)) if strength is None else strength
        bases, centres = zip(*found.values(), strict=True)
        if len(found) == 1:
            return cls(next(iter(found)), bases[0], strength, centre=centres[0])
        return cls(tuple(found), bases, strength, centre=centres)

    def save(self, path: str | Path) -> None:
        """Write each block's basis and centre. The strength belongs to a run's settings."""
        direction.write(Path(path), self.directions)
