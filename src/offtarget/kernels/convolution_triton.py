"""`pointwise.convolved` in one pass, and its gradient in two.

A program has one head of `BLOCK` neighbouring tokens.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from offtarget.kernels import pointwise

_L2_EPSILON = tl.constexpr(pointwise.L2_EPSILON)
_VALUES = 2048


@triton.jit(do_not_specialize=["count"])
def _activate(
    inputs: tl.tensor,
    positions: tl.tensor,
    taps: tl.tensor,
    upstream: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    STRIDE: tl.constexpr,
    TAP_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    TO_UNIT: tl.constexpr,
) -> None:
    """The heads or, given `upstream`, the gradient of the convolution's sums."""
    tokens = (tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK))[:, None]
    columns, real = (tl.program_id(0) * SIZE + tl.arange(0, SIZE))[None, :], tokens < count
    position, total = tl.load(positions + tokens, real, -1), tl.zeros((BLOCK, SIZE), tl.float32)
    for back in tl.static_range(WIDTH):
        earlier = tl.load(inputs + (tokens - back) * STRIDE + columns, position >= back, 0)
        total += earlier * tl.load(taps + (WIDTH - 1 - back) * TAP_STRIDE + columns)
    sigmoid = tl.sigmoid(total)
    result = total * sigmoid
    if TO_UNIT:
        inverse = tl.rsqrt(tl.sum(result * result, 1) + _L2_EPSILON)[:, None]
        result *= inverse
    if upstream is not None:
        slope = tl.load(upstream + tokens * CHANNELS + columns, real, 0).to(tl.float32)
        if TO_UNIT:
            slope = (slope - result * tl.sum(slope * result, 1)[:, None]) * inverse
        result = slope * sigmoid * (1 + total * (1 - sigmoid))
    tl.store(out + tokens * CHANNELS + columns, result, real)


@triton.jit(do_not_specialize=["count"])
def _spread_back(
    of_sums: tl.tensor,
    positions: tl.tensor,
    taps: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    TAP_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each input's gradient, from those of the sums that it joined."""
    tokens = (tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK))[:, None]
    columns = (tl.program_id(0) * SIZE + tl.arange(0, SIZE))[None, :]
    total = tl.zeros((BLOCK, SIZE), tl.float32)
    for ahead in tl.static_range(WIDTH):
        joined = tl.load(positions + tokens + ahead, tokens + ahead < count, -1) >= ahead
        later = tl.load(of_sums + (tokens + ahead) * CHANNELS + columns, joined, 0)
        total += later * tl.load(taps + (WIDTH - 1 - ahead) * TAP_STRIDE + columns)
    tl.store(out + tokens * CHANNELS + columns, total, tokens < count)


class _Convolved(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, positions: Tensor, taps: Tensor, size: int, to_unit: bool
    ) -> Tensor:
        (count, channels), block = inputs.shape, _VALUES // size
        ctx.save_for_backward(inputs, positions, taps)
        ctx.grid, ctx.to_unit = (channels // size, -(-count // block)), to_unit
        ctx.sizes = taps.stride(0), len(taps), channels, size, block
        out = inputs.new_empty(count, channels // size, size)
        _activate[ctx.grid](
            inputs, positions, taps, None, out, count, inputs.stride(0), *ctx.sizes, to_unit
        )
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs, positions, taps = ctx.saved_tensors
        of_sums, of_inputs = inputs.new_empty(inputs.shape), inputs.new_empty(inputs.shape)
        _activate[ctx.grid](
            *(inputs, positions, taps, upstream.contiguous(), of_sums, len(inputs)),
            *(inputs.stride(0), *ctx.sizes, ctx.to_unit),
        )
        _spread_back[ctx.grid](of_sums, positions, taps, of_inputs, len(inputs), *ctx.sizes)
        return of_inputs, None, None, None, None


def convolved(inputs: Tensor, positions: Tensor, taps: Tensor, size: int, to_unit: bool) -> Tensor:
    return _Convolved.apply(inputs, positions, taps, size, to_unit)
