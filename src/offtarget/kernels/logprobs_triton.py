"""One token's log-probability from a row of logits, with no fp32 copy and no softmax in memory."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4096


@triton.jit
def _normaliser(
    logits: tl.tensor, out: tl.tensor, scale: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    top, total = tl.full((), float("-inf"), tl.float32), tl.zeros((), tl.float32)
    for start in range(0, SIZE, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        scores = tl.load(logits + row * SIZE + columns, columns < SIZE, float("-inf"))
        scores = scores.to(tl.float32) * scale
        new_top = tl.maximum(top, tl.max(scores))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(scores - new_top))
        top = new_top
    tl.store(out + row, top + tl.log(total))


@triton.jit
def _gradient(
    logits: tl.tensor,
    tokens: tl.tensor,
    normalisers: tl.tensor,
    upstream: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    scores = tl.load(logits + row * SIZE + columns, columns < SIZE).to(tl.float32) * scale
    chosen = (columns == tl.load(tokens + row)).to(tl.float32)
    slope = (chosen - tl.exp(scores - tl.load(normalisers + row))) * scale
    tl.store(out + row * SIZE + columns, slope * tl.load(upstream + row), columns < SIZE)


class _Pick(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
        (rows, size), ctx.scale = logits.shape, 1 / temperature
        normalisers = logits.new_empty(rows, dtype=torch.float32)
        _normaliser[(rows,)](logits, normalisers, ctx.scale, size, _BLOCK, num_warps=8)
        ctx.save_for_backward(logits, tokens, normalisers)
        return logits.gather(1, tokens[:, None])[:, 0].float() * ctx.scale - normalisers

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        logits, *rest = ctx.saved_tensors
        (rows, size), out = logits.shape, torch.empty_like(logits)
        grid = triton.cdiv(size, _BLOCK), rows
        _gradient[grid](logits, *rest, upstream.contiguous(), out, ctx.scale, size, _BLOCK)
        return out, None, None


def pick(logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    return _Pick.apply(logits.contiguous(), tokens.contiguous(), temperature)
