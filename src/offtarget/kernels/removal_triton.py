"""The masked removal in one pass. The projection is symmetric, so it is its own backward pass."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _kernel(
    hidden: tl.tensor,
    mask: tl.tensor,
    directions: tl.tensor,
    out: tl.tensor,
    strength: tl.tensor,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < WIDTH
    full = tl.load(hidden + row * WIDTH + columns, inside, 0).to(tl.float32)
    result = full
    if tl.load(mask + row):
        for index in tl.static_range(RANK):
            direction = tl.load(directions + index * WIDTH + columns, inside, 0)
            result -= strength * tl.sum(full * direction) * direction
    tl.store(out + row * WIDTH + columns, result, inside)


def launch(hidden: Tensor, mask: Tensor, basis: Tensor, strength: float) -> Tensor:
    """hidden: [..., width]; mask: [...]; basis: [width, rank], which gets no gradient."""
    out, (width, rank) = hidden.new_empty(hidden.shape), basis.shape
    inputs = hidden.contiguous(), mask.contiguous(), basis.float().T.contiguous()
    _kernel[(mask.numel(),)](*inputs, out, strength, width, rank, triton.next_power_of_2(width))
    return out


# As an operator, so that `torch.compile` can hold it in a graph.
remove_masked = torch.library.custom_op("offtarget::remove_masked", launch, mutates_args=())


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])
    ctx.strength = inputs[3]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return remove_masked(gradient, *ctx.saved_tensors, ctx.strength), None, None, None


remove_masked.register_fake(lambda hidden, *_: hidden.new_empty(hidden.shape))
remove_masked.register_autograd(_backward, setup_context=_keep)
