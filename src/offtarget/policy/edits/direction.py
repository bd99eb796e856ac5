"""What a removal takes out at one block: its checks, and its file."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from offtarget.errors import OfftargetError, first_line
from offtarget.policy.tensors import read_tensors, write_tensors
from offtarget.records import backups, origins
from offtarget.records.hub import Source

# A column that keeps less of its length than this, beside the earlier ones, is their rounding.
_DEPENDENT = 1e-2


class Direction(NamedTuple):
    """basis: [width, rank]; centre: [rank], the value that `h @ basis` is moved to, or else 0."""

    basis: Tensor
    centre: Tensor | None = None

    def to(self, device: torch.device, copy: bool = False) -> "Direction":
        centre = None if self.centre is None else self.centre.to(device, copy=copy)
        return Direction(self.basis.to(device, copy=copy), centre)


def orthonormal(given: Any, centre: Any) -> Direction:
    """The same subspace and centre, in fp32. A basis that is orthonormal keeps its bits."""
    basis = torch.as_tensor(given).float()
    basis = basis[:, None] if basis.ndim == 1 else basis
    if basis.ndim != 2 or not 1 <= basis.shape[1] <= basis.shape[0]:
        raise OfftargetError(f"a direction has shape [width, rank], not {list(basis.shape)}")
    if centre is not None:
        centre = torch.as_tensor(centre).to(basis).flatten()
        if len(centre) != basis.shape[1] or not centre.isfinite().all():
            raise OfftargetError(
                f"a centre holds one finite number for each of the basis's {basis.shape[1]} columns"
            )
    exact = basis.double()
    if torch.allclose(exact.T @ exact, torch.eye(basis.shape[1]).to(exact), rtol=0, atol=1e-5):
        return Direction(basis, centre)
    q, r = torch.linalg.qr(exact)
    if not (r.diagonal().abs() > _DEPENDENT * exact.norm(dim=0)).all():
        raise OfftargetError(
            "a direction's columns cannot be made orthonormal: "
            "leave out any that is zero, not finite, or a mix of the others"
        )
    signs = r.diagonal().sign()
    if centre is not None:
        centre = (torch.linalg.solve(r.T, centre.double()) * signs).float()
    return Direction((q * signs).float(), centre)


def read(path: Path, block: int | None) -> dict[int, Direction]:
    """The keys `layer_<block>` and `centre_<block>` of a safetensors file, or a `.npy` array."""
    if path.suffix == ".npy":
        if block is None:
            raise OfftargetError(f"{path} does not say which block it is for: give the block")
        try:
            array = np.load(path, allow_pickle=False).astype(np.float32)
        except (OSError, ValueError, EOFError, AttributeError) as error:
            raise OfftargetError(f"cannot read {path} as an array: {first_line(error)}") from error
        return {block: Direction(torch.from_numpy(array))}
    tensors = read_tensors(path)
    matches = [re.fullmatch(r"layer_(0|[1-9]\d*)", name) for name in tensors]
    found = {
        block: Direction(tensors.pop(f"layer_{block}"), tensors.pop(f"centre_{block}", None))
        for block in sorted(int(match[1]) for match in matches if match)
    }
    if tensors or not found:
        raise OfftargetError(
            f"{path} must hold tensors named layer_<block>, and may hold centre_<block> "
            f"beside them, not {list(tensors)[:3]}"
        )
    return found


def write(path: Path, directions: Mapping[int, Direction]) -> None:
    """Write the safetensors file that `read` reads."""
    tensors = {}
    for block, (basis, centre) in directions.items():
        tensors[f"layer_{block}"] = basis.float()
        if centre is not None:
            tensors[f"centre_{block}"] = centre.float()
    write_tensors(path, tensors)


def strength_of(path: Path) -> float:
    """The strength of the run, ours or published, whose direction this file is. Otherwise 1."""
    try:
        if path.name == "q.safetensors" and path.with_name("spec.json").exists():
            return backups.removal(Source(path.parent))[1]
        if path.name != "direction.safetensors":
            return 1.0
        return origins.find(str(path.absolute().with_name("adapter"))).strength
    except OfftargetError as error:
        raise OfftargetError(f"{error}, so give {path.name}'s strength yourself") from error
