"""`pointwise.rotate` and its gradient, each in one pass."""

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
    STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program has `BLOCK` of all tokens' `count` heads. Partners lie in runs of `RUN`."""
    index = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None]
    tokens, real = (index // HEADS).to(tl.int64), index < count
    heads += tokens * STRIDE + index % HEADS * HEAD_STRIDE
    start, angles = index.to(tl.int64) * SIZE, tokens * SIZE
    columns = tl.arange(0, SIZE)
    partners = tl.where(columns < 2 * PAIRS, (columns + PAIRS) % (2 * PAIRS), columns)
    partners = tl.max_contiguous(tl.multiple_of(partners, RUN), RUN)[None, :]
    values = tl.load(heads + columns, real, 0).to(tl.float32)
    cosines = tl.load(cos + angles + columns, real, 0)
    if gain is not None:
        inverse = tl.rsqrt(tl.sum(values * values, 1) / SIZE + epsilon)[:, None]
    if upstream is None:
        turned = tl.load(heads + partners, real, 0).to(tl.float32)
        if gain is not None:
            values *= inverse * tl.load(gain + columns)[None, :]
            turned *= inverse * tl.load(gain + partners)
        result = values * cosines + turned * tl.load(sin + angles + columns, real, 0)
    else:
        turned = tl.load(upstream + start + partners, real, 0).to(tl.float32)
        result = tl.load(upstream + start + columns, real, 0).to(tl.float32) * cosines
        result += turned * tl.load(sin + angles + partners, real, 0)
        if gain is not None:
            result *= inverse * tl.load(gain + columns)[None, :]
            result -= values * inverse * inverse * tl.sum(result * values, 1)[:, None] / SIZE
    tl.store(out + start + columns, result, real)


def _launch(tensors: Any, upstream: Tensor | None, epsilon: float, pairs: int) -> Tensor:
    heads, (tokens, count, size) = tensors[0], tensors[0].shape
    out, block = heads.new_empty(heads.shape), _VALUES // size
    _kernel[(-(-tokens * count // block),)](
        *(*tensors, upstream, out, epsilon, tokens * count, heads.stride(0), heads.stride(1)),
        *(count, size, pairs, pairs & -pairs, block),
    )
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
    return _Rotate.apply(epsilon, pairs, heads, cos, sin, gain)
