"""A recurrent block's decoding step in two kernels.

Moving the states through memory is most of a step. So a token only notes its key, its correction
and the decay so far, and the notes are folded into the state once in `STATE_PERIOD` tokens.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from offtarget.kernels import pointwise
from offtarget.kernels.decoding import STATE_PERIOD, Recurrence, Rows, Store
from offtarget.kernels.decoding_triton import located
from offtarget.kernels.products import TILE, Product
from offtarget.kernels.products_triton import (
    BLOCK,
    EARLY,
    ROWS,
    ProductArgument,
    as_argument,
    read,
    take_turn,
)

_L2_EPSILON = tl.constexpr(pointwise.L2_EPSILON)
# The rows of a state that a program holds at once, and its warps: one needs no barrier to sum.
_STATE_ROWS, _WARPS = 16, 1


@triton.jit
def _convolve(
    product: ProductArgument,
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
    active = inside & (tl.load(table.going + rows) > 0)[:, None]
    slots = tl.load(table.slot + rows)[:, None]
    position = (tl.load(table.prompt_length + rows) + tl.load(table.written + rows))[:, None]
    recent = located(address, tl.float32) + slots * WIDTH * CHANNELS + columns
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for tap in tl.static_range(WIDTH - 1):
        earlier = tl.load(recent + (position + 1 + tap) % WIDTH * CHANNELS, active, 0)
        total += earlier * tl.load(taps + tap * CHANNELS + columns, inside, 0)
    values = read(product, rows, first, BLOCK)
    tl.store(recent + position % WIDTH * CHANNELS, values, active)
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
    HEIGHT: tl.constexpr,
    PERIOD: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    """A program is one row's one head. Its state is `fade` times the stored one, plus each noted
    key times its correction and its weight."""
    take_turn()
    head, row = tl.program_id(0), tl.program_id(1)
    down, across, piece = tl.arange(0, KEY_SIZE), tl.arange(0, SIZE), tl.arange(0, PIECE)[:, None]
    result, slot = tl.zeros((SIZE,), tl.float32), tl.load(table.slot + row)
    state = located(address, tl.float32) + (slot * HEADS + head) * HEIGHT * SIZE
    noted_keys = state + KEY_SIZE * SIZE
    noted_corrections = noted_keys + PERIOD * KEY_SIZE
    noted_decays = noted_corrections + PERIOD * SIZE
    if tl.load(table.going + row) > 0:
        first = inputs + row * 2 * (KEY_HEADS * KEY_SIZE + HEADS * SIZE + HEADS)
        queries = first + head // (HEADS // KEY_HEADS) * KEY_SIZE
        keys, values = queries + KEY_HEADS * KEY_SIZE, first + 2 * KEY_HEADS * KEY_SIZE
        rates = values + 2 * HEADS * SIZE
        count, notes = tl.load(table.written + row) % PERIOD, tl.arange(0, PERIOD)[:, None]
        old_keys = tl.load(noted_keys + notes * KEY_SIZE + down, notes < count, 0)
        corrections = tl.load(noted_corrections + notes * SIZE + across, notes < count, 0)
        decays = tl.load(noted_decays + notes, notes < count, 0)
        query, key = tl.load(queries + down), tl.load(keys + down)
        value = tl.load(values + head * SIZE + across)
        gate = tl.load(values + (HEADS + head) * SIZE + across)
        rate, raw = tl.load(rates + head), tl.load(rates + HEADS + head) + tl.load(offset + head)
        softplus = tl.maximum(raw, 0) + tl.log(1 + tl.exp(-tl.abs(raw)))
        decay = tl.load(noted_decays + count - 1, count > 0, 0)
        decay -= tl.load(steepness + head) * softplus
        fade, weights = tl.exp(decay), tl.exp(decay - decays)

        by_key, by_query = tl.zeros((PIECE, SIZE), tl.float32), tl.zeros((PIECE, SIZE), tl.float32)
        for start in tl.static_range(0, KEY_SIZE, PIECE):
            stored = tl.load(state + (start + piece) * SIZE + across)
            by_key += stored * tl.load(keys + start + piece)
            by_query += stored * tl.load(queries + start + piece)
        key_scale = tl.rsqrt(tl.sum(key * key) + _L2_EPSILON)
        recalled = tl.sum(weights * tl.sum(old_keys * key, 1)[:, None] * corrections, 0)
        recalled += fade * tl.sum(by_key, 0)
        correction = (value - recalled * key_scale) * tl.sigmoid(rate)
        result = tl.sum(weights * tl.sum(old_keys * query, 1)[:, None] * corrections, 0)
        result += fade * tl.sum(by_query, 0) + tl.sum(query * key) * key_scale * correction
        result *= tl.rsqrt((tl.sum(query * query) + _L2_EPSILON) * KEY_SIZE)
        result *= tl.rsqrt(tl.sum(result * result) / SIZE + epsilon) * tl.load(gain + across)
        result *= gate * tl.sigmoid(gate)

        if count < PERIOD - 1:
            tl.store(noted_keys + count * KEY_SIZE + down, key * key_scale)
            tl.store(noted_corrections + count * SIZE + across, correction)
            tl.store(noted_decays + count, decay)
        else:
            for begin in range(0, KEY_SIZE, PIECE):
                places = state + (begin + piece) * SIZE + across
                folded = fade * tl.load(places)
                folded += tl.load(keys + begin + piece) * key_scale * correction
                for note in tl.static_range(PERIOD - 1):
                    weight = tl.exp(decay - tl.load(noted_decays + note))
                    old_key = tl.load(noted_keys + note * KEY_SIZE + begin + piece) * weight
                    folded += old_key * tl.load(noted_corrections + note * SIZE + across)
                tl.store(places, folded)
    tl.store(out + (row * HEADS + head) * SIZE + across, result)


def recur(
    product: Product,
    mixer: Recurrence,
    rows: Rows,
    recent: Store,
    states: Store,
    dtype: torch.dtype,
) -> Tensor:
    count, outputs, (width, channels) = len(product.raw), product.bounds[-1], mixer.taps.shape
    inputs = product.raw.new_empty(count, outputs, dtype=torch.float32)
    _convolve[triton.cdiv(outputs, BLOCK), count // TILE](
        *(as_argument(product), mixer.taps, rows, recent.address, inputs),
        *(outputs, channels, width, BLOCK),
        launch_pdl=EARLY,
    )
    out = product.up.new_empty(count, mixer.heads * mixer.size, dtype=dtype)
    _recur[mixer.heads, count](
        *(
            inputs,
            mixer.gain,
            mixer.steepness,
            mixer.offset,
            rows,
            states.address,
            out,
            mixer.epsilon,
        ),
        *(mixer.heads, mixer.key_heads, mixer.size, mixer.key_size),
        *(mixer.state_shape[1], STATE_PERIOD, min(_STATE_ROWS, mixer.key_size)),
        num_warps=_WARPS,
        launch_pdl=EARLY,
    )
    return out
