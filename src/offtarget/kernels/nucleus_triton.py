"""Top-p without a sort.

The nucleus ends at the largest probability that, with all those above it, still sums to `top_p`.
Positive floats are ordered as their bits are, so that threshold is found two bits a pass.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _kept(
    row: tl.tensor, start: tl.tensor, least: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    columns = start + tl.arange(0, BLOCK)
    values = tl.load(row + columns, columns < SIZE, 0)
    return tl.where(values.to(tl.int32, bitcast=True) >= least, values, 0)


@triton.jit
def _kernel(
    probabilities: tl.tensor,
    uniforms: tl.tensor,
    out: tl.tensor,
    top_p: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, least = probabilities + index * SIZE, tl.zeros((), tl.int32)
    if top_p < 1:
        step = tl.full((), 1 << 28, tl.int32)
        for _ in range(15):
            first = tl.zeros((BLOCK,), tl.float32)
            second, third = tl.zeros_like(first), tl.zeros_like(first)
            for start in range(0, SIZE, BLOCK):
                values = _kept(row, start, 0, SIZE, BLOCK)
                bits = values.to(tl.int32, bitcast=True)
                first += tl.where(bits >= least + step, values, 0)
                second += tl.where(bits >= least + 2 * step, values, 0)
                third += tl.where(bits >= least + 3 * step, values, 0)
            enough = (tl.sum(first) >= top_p).to(tl.int32) + (tl.sum(second) >= top_p).to(tl.int32)
            least += step * (enough + (tl.sum(third) >= top_p).to(tl.int32))
            step = step >> 2

    # Find the block that the draw falls in, and then the token in that block.
    blocks, masses = tl.arange(0, BLOCKS), tl.zeros((BLOCKS,), tl.float64)
    for start in range(0, SIZE, BLOCK):
        mass = tl.sum(_kept(row, start, least, SIZE, BLOCK).to(tl.float64))
        masses = tl.where(blocks == start // BLOCK, mass, masses)
    target = tl.load(uniforms + index) * tl.sum(masses)
    block = _passing(masses, target, BLOCKS)
    target -= tl.sum(tl.where(blocks < block, masses, 0))
    inside = _kept(row, block * BLOCK, least, SIZE, BLOCK).to(tl.float64)
    tl.store(out + index, block * BLOCK + _passing(inside, target, BLOCK))


@triton.jit
def _passing(masses: tl.tensor, target: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Where the running sum passes `target`. Rounding never picks an entry without mass."""
    places = tl.arange(0, COUNT)
    passed = tl.min(tl.where((tl.cumsum(masses, 0) > target) & (masses > 0), places, COUNT))
    return tl.minimum(passed, tl.max(tl.where(masses > 0, places, 0)))


def draw(probabilities: Tensor, uniforms: Tensor, top_p: float) -> Tensor:
    rows, size = probabilities.shape
    block = min(8192, triton.next_power_of_2(size))
    blocks = max(2, triton.next_power_of_2(triton.cdiv(size, block)))
    out = uniforms.new_empty(rows, dtype=torch.int64)
    inputs = probabilities.contiguous(), uniforms.contiguous()
    _kernel[(rows,)](
        *inputs, out, float(top_p), size, block, blocks, num_warps=max(1, block // 512)
    )
    return out
