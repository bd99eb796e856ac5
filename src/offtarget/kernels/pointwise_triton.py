"""`pointwise`'s functions as Triton kernels. Gains, taps and angles get no gradient.

They are written by hand because `torch.compile` takes longer to start than a short run takes to
train. A kernel computes a gradient when it is given `upstream`, and else the value. Inputs may be
parts of a joined projection's output, so their rows need not be adjacent.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from offtarget.kernels.convolution_triton import convolved
from offtarget.kernels.rotation_triton import rotate

__all__ = ["add_and_norm", "convolved", "gated", "normed_and_gated", "rotate", "swiglu"]

# A program has about this many values.
_VALUES = 2048
_WIDEST_PIECE = 512


@triton.jit(do_not_specialize=["count"])
def _add_and_norm(
    hidden: tl.tensor,
    change: tl.tensor,
    gain: tl.tensor,
    upstream: tl.tensor,
    wide: tl.tensor,
    narrow: tl.tensor,
    epsilon: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """For the gradient, `hidden` is the sum, `upstream` the sum's gradient and `change` the
    norm's. Both outputs then hold the sum's whole gradient, each in its own type."""
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    places, real = rows * WIDTH + columns, (rows < count) & (columns < WIDTH)
    total, second = tl.load(hidden + places, real, 0), tl.load(change + places, real, 0)
    gains = tl.load(gain + columns, columns < WIDTH, 0)
    if upstream is None:
        total += second
    inverse = tl.rsqrt(tl.sum(total * total, 1) / WIDTH + epsilon)[:, None]
    if upstream is None:
        tl.store(wide + places, total, real)
        tl.store(narrow + places, total * inverse * gains, real)
    else:
        slope = second * gains * inverse
        slope -= total * inverse * inverse * tl.sum(slope * total, 1)[:, None] / WIDTH
        slope += tl.load(upstream + places, real, 0)
        tl.store(wide + places, slope, real)
        tl.store(narrow + places, slope, real)


def _launch_norm(
    hidden: Tensor, change: Tensor, gain: Tensor, upstream: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor]:
    hidden, change, (count, width) = hidden.contiguous(), change.contiguous(), hidden.shape
    wide, narrow = torch.empty_like(hidden), torch.empty_like(change)
    columns = 1 << (width - 1).bit_length()
    rows = max(1, _VALUES // columns)
    _add_and_norm[(-(-count // rows),)](
        *(hidden, change, gain, upstream, wide, narrow, epsilon, count, width, columns, rows),
        num_warps=4 if columns <= _VALUES else 8,
    )
    return wide, narrow


class _AddAndNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, change: Tensor, gain: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        total, normed = _launch_norm(hidden, change, gain, None, epsilon)
        ctx.save_for_backward(total)
        ctx.gain, ctx.epsilon = gain, epsilon
        return total, normed

    @staticmethod
    def backward(ctx: Any, of_total: Tensor, of_normed: Tensor) -> tuple[Tensor | None, ...]:
        [total] = ctx.saved_tensors
        slopes = _launch_norm(total, of_normed, ctx.gain, of_total.contiguous(), ctx.epsilon)
        return *slopes, None, None


def add_and_norm(
    hidden: Tensor, change: Tensor, gain: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    return _AddAndNorm.apply(hidden, change, gain, epsilon)


@triton.jit(do_not_specialize=["count"])
def _gate(
    values: tl.tensor,
    gates: tl.tensor,
    gain: tl.tensor,
    upstream: tl.tensor,
    out: tl.tensor,
    of_gates: tl.tensor,
    epsilon: tl.tensor,
    count: tl.tensor,
    VALUE_STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    GATE_HEAD_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    SILU: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Values, normed if there is a `gain`, times their gates' SiLU or sigmoid. A program has
    `BLOCK` of all tokens' `count` heads."""
    index = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None]
    tokens, heads, real = (index // HEADS).to(tl.int64), index % HEADS, index < count
    columns = tl.arange(0, SIZE)[None, :]
    in_row = heads * SIZE + columns
    value = tl.load(values + tokens * VALUE_STRIDE + in_row, real, 0).to(tl.float32)
    gate = tl.load(gates + tokens * GATE_STRIDE + heads * GATE_HEAD_STRIDE + columns, real, 0)
    gate, scaled = gate.to(tl.float32), value
    if gain is not None:
        inverse = tl.rsqrt(tl.sum(value * value, 1) / SIZE + epsilon)[:, None]
        scaled = value * inverse * tl.load(gain + columns)
    sigmoid = tl.sigmoid(gate)
    factor = gate * sigmoid if SILU else sigmoid
    if upstream is None:
        tl.store(out + tokens * OUT_STRIDE + in_row, scaled * factor, real)
    else:
        given = tl.load(upstream + tokens * (HEADS * SIZE) + in_row, real, 0).to(tl.float32)
        steepness = sigmoid + factor * (1 - sigmoid) if SILU else sigmoid * (1 - sigmoid)
        tl.store(of_gates + tokens * OUT_STRIDE + in_row, given * scaled * steepness, real)
        slope = given * factor
        if gain is not None:
            slope *= inverse * tl.load(gain + columns)
            slope -= value * inverse * inverse * tl.sum(slope * value, 1)[:, None] / SIZE
        tl.store(out + tokens * OUT_STRIDE + in_row, slope, real)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, heads: Tensor, gate: Tensor, gain: Tensor | None, epsilon: float, silu: bool
    ) -> Tensor:
        ctx.save_for_backward(heads, gate)
        ctx.constants, out = (gain, epsilon, silu), gate.new_empty(gate.shape)
        _Gate.launch(heads, gate, None, out, None, *ctx.constants)
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        heads, gate = ctx.saved_tensors
        of_heads, of_gate = torch.empty_like(heads), gate.new_empty(gate.shape)
        _Gate.launch(heads, gate, upstream.contiguous(), of_heads, of_gate, *ctx.constants)
        return of_heads, of_gate, None, None, None

    @staticmethod
    def launch(
        heads: Tensor,
        gate: Tensor,
        upstream: Tensor | None,
        out: Tensor,
        of_gate: Tensor | None,
        gain: Tensor | None,
        epsilon: float,
        silu: bool,
    ) -> None:
        tokens, count, size = heads.shape
        block = _VALUES // size
        _gate[(-(-tokens * count // block),)](
            *(heads, gate, gain, upstream, out, of_gate, epsilon, tokens * count),
            *(count * size, gate.stride(0), gate.stride(1), count * size, silu, count, size, block),
        )


def gated(heads: Tensor, gate: Tensor) -> Tensor:
    return _Gate.apply(heads.contiguous(), gate, None, 0.0, False)


def normed_and_gated(heads: Tensor, gate: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    return _Gate.apply(heads.contiguous(), gate, gain, epsilon, True)


class _SwiGLU(torch.autograd.Function):
    """Both halves' gradients are written into one tensor, which the next product reads."""

    @staticmethod
    def forward(ctx: Any, joined: Tensor) -> Tensor:
        ctx.save_for_backward(joined)
        out = joined.new_empty(len(joined), joined.shape[1] // 2)
        _SwiGLU.launch(joined, None, out, None)
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        [joined] = ctx.saved_tensors
        slopes = torch.empty_like(joined)
        _SwiGLU.launch(joined, upstream.contiguous(), slopes[:, upstream.shape[1] :], slopes)
        return slopes

    @staticmethod
    def launch(
        joined: Tensor, upstream: Tensor | None, out: Tensor, of_gate: Tensor | None
    ) -> None:
        tokens, inner = out.shape
        # With no norm, any power of two that divides a row can stand for a head.
        size = min(_WIDEST_PIECE, inner & -inner)
        count, block = tokens * inner // size, _VALUES // size
        _gate[(-(-count // block),)](
            *(joined[:, inner:], joined, None, upstream, out, of_gate, 0.0, count),
            *(2 * inner, 2 * inner, size, out.stride(0), True, inner // size, size, block),
        )


def swiglu(gate_and_up: Tensor) -> Tensor:
    return _SwiGLU.apply(gate_and_up.contiguous())
