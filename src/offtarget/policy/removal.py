"""Edits to the residual stream: removing a direction, adding one, or only looking.

Blocks are counted from 0, and an edit acts on a block's output. It covers the positions that
predict an answer token: from the last prompt token to the last answer token but one.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from offtarget.errors import OfftargetError
from offtarget.kernels.removal import remove, remove_masked
from offtarget.policy.tensors import read_tensors, write_tensors


class Edit(Protocol):
    block: int

    def __call__(self, rows: Tensor) -> Tensor:
        """[rows, width] to [rows, width]."""

    def masked(self, hidden: Tensor, mask: Tensor) -> Tensor:
        """The same for the rows of [..., width] where `mask` [...] is true, on the fast path."""


# No edit, one, or several on different blocks.
Edits = Edit | Sequence[Edit] | None


def each_of(edits: Edits) -> Sequence[Edit]:
    return edits if isinstance(edits, Sequence) else [edits] if edits else []


@dataclass(eq=False)
class Removal:
    """`h - strength * (h . q) q` for each column `q` of an orthonormal `basis` [width, rank]."""

    block: int
    basis: Tensor
    strength: float = 1.0
    _rows: int = field(default=0, init=False, repr=False)
    # A replayed CUDA graph runs no Python, so the fast path counts on the device.
    _masked_rows: Tensor | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        basis = self.basis.detach().double()
        if basis.ndim != 2 or not 1 <= basis.shape[1] <= basis.shape[0]:
            raise OfftargetError(f"a direction has shape [width, rank], not {list(basis.shape)}")
        identity = torch.eye(basis.shape[1]).to(basis)
        if not torch.allclose(basis.T @ basis, identity, atol=1e-3):
            raise OfftargetError("a direction's columns must be orthonormal: normalise them")

    def __call__(self, rows: Tensor) -> Tensor:
        self.count(len(rows))
        self.basis = self.basis.to(rows.device)
        return remove(rows, self.basis, self.strength)

    def masked(self, hidden: Tensor, mask: Tensor) -> Tensor:
        if self._masked_rows is None:
            self._masked_rows = mask.new_zeros((), dtype=torch.int64)
        self._masked_rows += mask.sum()
        self.basis = self.basis.to(hidden.device)
        return remove_masked(hidden, mask, self.basis, self.strength)

    def count(self, rows: int) -> None:
        self._rows += rows

    def take_count(self) -> int:
        """The rows projected since this was last asked."""
        rows, self._rows = self._rows, 0
        if self._masked_rows is not None:
            rows += int(self._masked_rows)
            self._masked_rows.zero_()  # In place: a graph may hold it.
        return rows

    @classmethod
    def unit(cls, block: int, width: int) -> "Removal":
        """Of the first coordinate, for when any direction serves."""
        return cls(block, torch.eye(width, 1))

    @classmethod
    def load(cls, path: str | Path, strength: float = 1.0) -> "Removal":
        """Read a safetensors file whose one key, `layer_<block>`, holds the basis."""
        tensors = read_tensors(Path(path))
        match = re.fullmatch(r"layer_(\d+)", " ".join(tensors))
        if not match:
            raise OfftargetError(
                f"{path} must hold one tensor named layer_<block>, not {list(tensors)[:3]}"
            )
        basis = tensors[match[0]].float()
        return cls(int(match[1]), basis[:, None] if basis.ndim == 1 else basis, strength)

    def save(self, path: str | Path) -> None:
        """Write the block and the basis. The strength belongs to a run's settings."""
        write_tensors(Path(path), {f"layer_{self.block}": self.basis.float()})


def check_fit(edit: Edit | None, config: Any) -> None:
    blocks, width = config.num_hidden_layers, config.hidden_size
    if edit and not 0 <= edit.block < blocks:
        raise OfftargetError(f"block {edit.block} is out of range: the model has 0 to {blocks - 1}")
    if isinstance(edit, Removal) and len(edit.basis) != width:
        raise OfftargetError(f"the direction has width {len(edit.basis)}, the model {width}")


def check_rows(edit: Edit | None, expected: int, where: str) -> int:
    """The rows that a removal projected since the last check, which must be `expected`."""
    if not isinstance(edit, Removal):
        return 0
    projected = edit.take_count()
    if projected != expected:
        raise OfftargetError(
            f"the removal projected {projected} rows in {where}, not the expected {expected}"
        )
    return projected


@dataclass(eq=False)
class Addition:
    block: int
    vector: Tensor

    def __call__(self, rows: Tensor) -> Tensor:
        return (rows.float() + self.vector).to(rows.dtype)

    def masked(self, hidden: Tensor, mask: Tensor) -> Tensor:
        return self(hidden).where(mask[..., None], hidden)


@dataclass(eq=False)
class Recording:
    block: int
    seen: list[Tensor] = field(default_factory=list)

    def __call__(self, rows: Tensor) -> Tensor:
        self.seen.append(rows.detach().float())
        return rows

    def masked(self, hidden: Tensor, mask: Tensor) -> Tensor:
        self(hidden[mask])
        return hidden
