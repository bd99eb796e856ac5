"""A decoding step's matrix products, and the two smallest things that follow one.

A step is hundreds of short kernels, so each one saved counts. Projections that share an input are
one product, which also holds their LoRAs' first halves. The kernel that reads it then adds the
LoRAs' second halves, and divides by the input's root mean square, which the norm left undone.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

# A step's rows, and the columns before the LoRAs' in a product, are a multiple of this.
TILE = 16


class Product(NamedTuple):
    """raw: [rows, outputs and padding, then `rank` for each part]; up: [outputs, parts * rank].

    Part p has the outputs from `bounds[p]` to `bounds[p + 1]`, and the p-th `rank` columns of `up`.
    A row of `squares` [rows, pieces] sums to its input's mean square, plus the norm's epsilon.
    """

    raw: Tensor
    up: Tensor
    bias: Tensor | None
    squares: Tensor | None
    bounds: tuple[int, ...]

    def parts(self) -> list[Tensor]:
        """What the projections give: [rows, outputs] each, in fp32."""
        count, parts = len(self.bounds) - 1, []
        lows, ups = self.raw[:, -self.up.shape[1] :].chunk(count, 1), self.up.chunk(count, 1)
        for (start, end), low, up in zip(pairwise(self.bounds), lows, ups, strict=True):
            part = self.raw[:, start:end] + low.float() @ up[start:end].float().T
            if self.squares is not None:
                part = part * self.squares.sum(1, keepdim=True).rsqrt()
            parts.append(part if self.bias is None else part + self.bias[start:end])
        return parts


def absorb(
    hidden: Tensor, product: Product | None, gain: Tensor, epsilon: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """The fp32 stream with a product added, and from it the next product's input and squares."""
    if product:
        hidden = hidden + product.parts()[0]
    return hidden, (hidden * gain).to(dtype), hidden.square().mean(1, keepdim=True) + epsilon


def swiglu(product: Product, dtype: torch.dtype) -> Tensor:
    gate, up = product.parts()
    return (silu(gate) * up).to(dtype)
