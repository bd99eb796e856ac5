"""A recurrent block's decoding step in two kernels. The state is read once and written once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from offtarget.kernels import pointwise
from offtarget.kernels.decoding import Recurrence, Rows, Store
from offtarget.kernels.decoding_triton import located
from offtarget.kernels.products import TILE, Product
from offtarget.kernels.products_triton import BLOCK, EARLY, ROWS, Source, read, source_of, take_turn

_L2_EPSILON = tl.constexpr(pointwise.L2_EPSILON)


@triton.jit
def _convolve(
    source: Source,
    taps: tl.tensor,
    table: Rows,
    address: tl.tensor,
    out: tl.tensor,
    OUTPUTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The outputs after the convolution's channels pass through."""
    take_turn()
    first, rows = tl.program_id(0) * BLOCK, tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    columns = first + tl.arange(0, BLOCK)[None, :]
    inside = columns < CHANNELS
    own = inside & (tl.load(table.going + rows) > 0)[:, None]
    slots = tl.load(table.slot + rows)[:, None]
    position = (tl.load(table.prompt_length + rows) + tl.load(table.written + rows))[:, None]
    recent = located(address, tl.float32) + slots * WIDTH * CHANNELS + columns
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for tap in tl.static_range(WIDTH - 1):
        earlier = tl.load(recent + (position + 1 + tap) % WIDTH * CHANNELS, own, 0)
        total += earlier * tl.load(taps + tap * CHANNELS + columns, inside, 0)
    values = read(source, rows, first, BLOCK)
    tl.store(recent + position % WIDTH * CHANNELS, values, own)
    total += values * tl.load(taps + (WIDTH - 1) * CHANNELS + columns, inside, 0)
    values = tl.where(inside, total * tl.sigmoid(total), values)
    tl.store(out + rows[:, None] * OUTPUTS + columns, values, columns < OUTPUTS)


@triton.jit
def _recur(
    inputs: tl.tensor,
    gain: tl.tensor,
    steepness: tl.tensor,
    offset: tl.tensor,
    table: Rows,
    address: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
) -> None:
    """A program is one row's one head."""
    take_turn()
    head, row = tl.program_id(0), tl.program_id(1)
    down, across = tl.arange(0, KEY_SIZE), tl.arange(0, SIZE)
    result, slot = tl.zeros((SIZE,), tl.float32), tl.load(table.slot + row)
    states = located(address, tl.float32) + (slot * HEADS + head) * KEY_SIZE * SIZE
    if tl.load(table.going + row) > 0:
        state = tl.load(states + down[:, None] * SIZE + across)
        queries = inputs + row * 2 * (KEY_HEADS * KEY_SIZE + HEADS * SIZE + HEADS)
        values = queries + 2 * KEY_HEADS * KEY_SIZE
        rates, shared = values + 2 * HEADS * SIZE, head // (HEADS // KEY_HEADS) * KEY_SIZE + down
        query, key = tl.load(queries + shared), tl.load(queries + KEY_HEADS * KEY_SIZE + shared)
        value = tl.load(values + head * SIZE + across)
        gate = tl.load(values + (HEADS + head) * SIZE + across)
        rate, raw = tl.load(rates + head), tl.load(rates + HEADS + head) + tl.load(offset + head)
        softplus = tl.maximum(raw, 0) + tl.log(1 + tl.exp(-tl.abs(raw)))
        query *= tl.rsqrt((tl.sum(query * query) + _L2_EPSILON) * KEY_SIZE)
        key *= tl.rsqrt(tl.sum(key * key) + _L2_EPSILON)

        state *= tl.exp(-tl.load(steepness + head) * softplus)
        missing = (value - tl.sum(state * key[:, None], 0)) * tl.sigmoid(rate)
        state += key[:, None] * missing[None, :]
        tl.store(states + down[:, None] * SIZE + across, state)
        result = tl.sum(state * query[:, None], 0)
        result *= tl.rsqrt(tl.sum(result * result) / SIZE + epsilon) * tl.load(gain + across)
        result *= gate * tl.sigmoid(gate)
    tl.store(out + (row * HEADS + head) * SIZE + across, result)


def recur(
    product: Product, own: Recurrence, rows: Rows, recent: Store, states: Store, dtype: torch.dtype
) -> Tensor:
    count, outputs, (width, channels) = len(product.raw), product.bounds[-1], own.taps.shape
    inputs = product.raw.new_empty(count, outputs, dtype=torch.float32)
    _convolve[triton.cdiv(outputs, BLOCK), count // TILE](
        *(source_of(product), own.taps, rows, recent.address, inputs),
        *(outputs, channels, width, BLOCK),
        launch_pdl=EARLY,
    )
    out = product.up.new_empty(count, own.heads * own.size, dtype=dtype)
    _recur[own.heads, count](
        *(inputs, own.gain, own.steepness, own.offset, rows, states.address, out, own.epsilon),
        *(own.heads, own.key_heads, own.size, own.key_size),
        launch_pdl=EARLY,
    )
    return out
