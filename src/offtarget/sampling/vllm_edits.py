"""Edits of the stream in the one form that vLLM's compiled code and captured graphs can hold."""

from typing import NamedTuple

import torch
from torch import Tensor

from offtarget.errors import OfftargetError
from offtarget.policy import Addition, Removal
from offtarget.policy.edits.edit import Edits, each_of


class Affine(NamedTuple):
    """Adds `h @ read @ write.T + shift` to the stream `h`.

    `read` and `write` are [width, rank], and `shift` is [width]. With zeros it adds nothing.
    """

    read: Tensor
    write: Tensor
    shift: Tensor

    @classmethod
    def zeros(cls, width: int, rank: int) -> "Affine":
        shapes = (width, rank), (width, rank), (width,)
        return cls(*(torch.zeros(shape, dtype=torch.float32) for shape in shapes))

    @property
    def rank(self) -> int:
        return self.read.shape[1]

    def change(self, stream: Tensor) -> Tensor:
        """What is added to `stream` [rows, width]."""
        return stream @ self.read @ self.write.T + self.shift

    def then(self, second: "Affine") -> "Affine":
        """One map that does what this one and then `second` do. Their ranks add up."""
        read = second.read + self.read @ (self.write.T @ second.read)
        return Affine(
            torch.cat([self.read, read], 1),
            torch.cat([self.write, second.write], 1),
            self.shift + second.change(self.shift[None])[0],
        )


def by_block(edits: Edits, width: int) -> dict[int, Affine]:
    """Each block's removals and additions, in their order, as one map on the CPU."""
    maps: dict[int, Affine] = {}
    for edit in each_of(edits):
        for block in edit.blocks:
            # By its exact type, since a subclass may do anything.
            if type(edit) is Removal:
                added = _removal(edit, block)
            elif type(edit) is Addition:
                added = Affine.zeros(width, 0)._replace(shift=edit.vector.detach().float().cpu())
            else:
                raise OfftargetError(
                    f"vLLM cannot run a {type(edit).__name__} inside the model, only a removal or "
                    "an addition: set sampler=torch"
                )
            maps[block] = maps[block].then(added) if block in maps else added
    return maps


def _removal(removal: Removal, block: int) -> Affine:
    basis, centre = removal.directions[block]
    basis = basis.detach().float().cpu()
    centre = basis.new_zeros(basis.shape[1]) if centre is None else centre.detach().to(basis)
    return Affine(basis, -removal.strength * basis, removal.strength * (basis @ centre))
