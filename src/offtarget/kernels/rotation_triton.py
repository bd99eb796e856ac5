"""`pointwise.rotate` and its gradient, each in one pass.

`torch.compile` is not used here. For this gradient torch 2.11 can write a kernel that reads back a
scratch buffer with no barrier, which corrupts it silently.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_VALUES = 2048


@triton.jit(do_not_specialize=["count"])
def _kernel(
    heads: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    gain: tl.tensor,
    upstream: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program has `BLOCK` of all tokens' `count` heads. Partners lie in runs of `RUN`."""
    index = (tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK))[:, None]
    own, angles, real = index * SIZE, index // HEADS * SIZE, index < count
    columns = tl.arange(0, SIZE)
    partners = tl.where(columns < 2 * PAIRS, (columns + PAIRS) % (2 * PAIRS), columns)
    partners = tl.max_contiguous(tl.multiple_of(partners, RUN), RUN)[None, :]
    values = tl.load(heads + own + columns, real, 0).to(tl.float32)
    cosines = tl.load(cos + angles + columns, real, 0)
    if gain is not None:
        inverse = tl.rsqrt(tl.sum(values * values, 1) / SIZE + epsilon)[:, None]
    if upstream is None:
        turned = tl.load(heads + own + partners, real, 0).to(tl.float32)
        if gain is not None:
            values *= inverse * tl.load(gain + columns)[None, :]
            turned *= inverse * tl.load(gain + partners)
        result = values * cosines + turned * tl.load(sin + angles + columns, real, 0)
    else:
        turned = tl.load(upstream + own + partners, real, 0).to(tl.float32)
        result = tl.load(upstream + own + columns, real, 0).to(tl.float32) * cosines
        result += turned * tl.load(sin + angles + partners, real, 0)
        if gain is not None:
            result *= inverse * tl.load(gain + columns)[None, :]
            result -= values * inverse * inverse * tl.sum(result * values, 1)[:, None] / SIZE
    tl.store(out + own + columns, result, real)


def _launch(tensors: Any, upstream: Tensor | None, epsilon: float, pairs: int) -> Tensor:
    (tokens, heads, size), out = tensors[0].shape, torch.empty_like(tensors[0])
    sizes = heads, size, pairs, pairs & -pairs, _VALUES // size
    grid = (triton.cdiv(tokens * heads, sizes[-1]),)
    _kernel[grid](*tensors, upstream, out, epsilon, tokens * heads, *sizes)
    return out


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, epsilon: float, pairs: int, *tensors: Any) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.constants = epsilon, pairs
        return _launch(tensors, None, epsilon, pairs)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradient = _launch(ctx.saved_tensors, upstream.contiguous(), *ctx.constants)
        return None, None, gradient, None, None, None


def rotate(
    heads: Tensor, cos: Tensor, sin: Tensor, gain: Tensor | None, epsilon: float, pairs: int
) -> Tensor:
    """Only `heads` gets a gradient."""
    return _Rotate.apply(epsilon, pairs, heads.contiguous(), cos, sin, gain)
