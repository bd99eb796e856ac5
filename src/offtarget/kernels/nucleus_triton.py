"""From logits to a token in one kernel, with top-p and without a sort.

The nucleus ends at the largest logit whose probability, with all those above it, still sums to
`top_p`. Floats can be ordered by their bits, so that threshold is found two bits a pass.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _block(row: tl.tensor, start: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    columns = start + tl.arange(0, BLOCK)
    return tl.load(row + columns, columns < SIZE, float("-inf")).to(tl.float32)


@triton.jit
def _float_at(place: tl.tensor) -> tl.tensor:
    """The float at this place, from 0 to 2**32, in the order of all floats."""
    signed = (place - (1 << 31)).to(tl.int32)
    return tl.where(signed < 0, signed ^ 0x7FFFFFFF, signed).to(tl.float32, bitcast=True)


@triton.jit
def _passing(masses: tl.tensor, target: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Where the running sum passes `target`. Rounding never picks an entry without mass."""
    places = tl.arange(0, COUNT)
    passed = tl.min(tl.where((tl.cumsum(masses, 0) > target) & (masses > 0), places, COUNT))
    return tl.minimum(passed, tl.max(tl.where(masses > 0, places, 0)))


@triton.jit
def _kernel(
    logits: tl.tensor,
    uniforms: tl.tensor,
    forced: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    scale: tl.tensor,
    top_p: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, tops = logits + index * SIZE, tl.full((BLOCK,), float("-inf"), tl.float32)
    for start in tl.range(0, SIZE, BLOCK, num_stages=3):
        tops = tl.maximum(tops, _block(row, start, SIZE, BLOCK))
    top, totals = tl.max(tops), tl.zeros((BLOCK,), tl.float32)
    for start in tl.range(0, SIZE, BLOCK, num_stages=3):
        totals += tl.exp((_block(row, start, SIZE, BLOCK) - top) * scale)
    total, least = tl.sum(totals), tl.full((), float("-inf"), tl.float32)

    if top_p < 1:
        place, step = tl.zeros((), tl.int64), tl.full((), 1 << 30, tl.int64)
        for _ in range(logits.dtype.element_ty.primitive_bitwidth // 2):
            first = tl.zeros((BLOCK,), tl.float32)
            second, third = tl.zeros_like(first), tl.zeros_like(first)
            low, middle = _float_at(place + step), _float_at(place + 2 * step)
            high = _float_at(place + 3 * step)
            for start in tl.range(0, SIZE, BLOCK, num_stages=3):
                values = _block(row, start, SIZE, BLOCK)
                weights = tl.exp((values - top) * scale)
                first += tl.where(values >= low, weights, 0)
                second += tl.where(values >= middle, weights, 0)
                third += tl.where(values >= high, weights, 0)
            enough = (tl.sum(first) >= top_p * total).to(tl.int64)
            enough += (tl.sum(second) >= top_p * total).to(tl.int64)
            place += step * (enough + (tl.sum(third) >= top_p * total).to(tl.int64))
            step = step >> 2
        least = _float_at(place)

    # Find the block that the draw falls in, and then the token in that block.
    blocks, masses = tl.arange(0, BLOCKS), tl.zeros((BLOCKS,), tl.float64)
    for start in tl.range(0, SIZE, BLOCK, num_stages=3):
        values = _block(row, start, SIZE, BLOCK)
        mass = tl.sum(tl.where(values < least, 0, tl.exp((values - top) * scale)).to(tl.float64))
        masses = tl.where(blocks == start // BLOCK, mass, masses)
    target = tl.load(uniforms + index) * tl.sum(masses)
    block = _passing(masses, target, BLOCKS)
    target -= tl.sum(tl.where(blocks < block, masses, 0))
    values = _block(row, block * BLOCK, SIZE, BLOCK)
    inside = tl.where(values < least, 0, tl.exp((values - top) * scale)).to(tl.float64)
    token = tl.load(forced + index)
    token = tl.where(token < 0, block * BLOCK + _passing(inside, target, BLOCK), token)
    tl.store(tokens + index, token)
    tl.store(logprobs + index, (tl.load(row + token).to(tl.float32) - top) * scale - tl.log(total))


def choose(
    logits: Tensor, uniforms: Tensor, forced: Tensor, temperature: float, top_p: float
) -> tuple[Tensor, Tensor]:
    rows, size = logits.shape
    block = min(8192, triton.next_power_of_2(size))
    blocks = max(2, triton.next_power_of_2(triton.cdiv(size, block)))
    tokens, logprobs = torch.empty_like(forced), logits.new_empty(rows, dtype=torch.float32)
    _kernel[(rows,)](
        *(each.contiguous() for each in (logits, uniforms, forced)),
        *(tokens, logprobs, 1 / temperature, float(top_p), size, block, blocks),
        num_warps=max(1, block // 512),
    )
    return tokens, logprobs
