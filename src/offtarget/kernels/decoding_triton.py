"""Decoding attention in three kernels: rotate and store, attend in parts, and merge the parts.

A part is a stretch of one row's answer, or of a prompt, which a tile of rows reads together. When
rows are few their stretches are short, so that the whole GPU reads. When they are many, an answer
is one part, which the last kernel attends to while the prompts' parts are still being made.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from offtarget.kernels.decoding import Attention, Rows, Store
from offtarget.kernels.products import TILE, Product
from offtarget.kernels.products_triton import (
    EARLY,
    ROWS,
    ProductArgument,
    as_argument,
    read,
    take_turn,
)

_PROGRAMS, _MOST_SPLITS, _TILES_AT_ONCE = 512, 8, 32
_BLOCK_BYTES = 16384


@triton.jit
def located(address: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The pointer to a `Store`."""
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(dtype)), 16)


@triton.jit
def _rotate(
    product: ProductArgument,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    table: Rows,
    address: tl.tensor,
    queries: tl.tensor,
    gates: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """A program has one head, counted through the queries', the keys' and the values'."""
    take_turn()
    head, rows = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, SIZE)[None, :]
    first = head * SIZE
    if gates is not None:
        first += tl.minimum(head, HEADS) * SIZE
    cosines = tl.load(cos + rows[:, None] * SIZE + columns)
    sines = tl.load(sin + rows[:, None] * SIZE + columns)
    places = tl.load(table.answer + rows) + tl.load(table.written + rows)
    going, cache = tl.load(table.going + rows) > 0, located(address, queries.dtype.element_ty)
    values = read(product, rows, first, SIZE)
    if head < HEADS + KEY_HEADS:
        if query_gain is not None:
            gain = tl.where(
                head < HEADS, tl.load(query_gain + columns), tl.load(key_gain + columns)
            )
            values *= tl.rsqrt(tl.sum(values * values, 1) / SIZE + epsilon)[:, None] * gain
        partners = tl.where(columns < 2 * PAIRS, (columns + PAIRS) % (2 * PAIRS), columns)
        turned = tl.gather(values, tl.broadcast_to(partners, (ROWS, SIZE)), 1)
        values = values * cosines + turned * sines
    if head < HEADS:
        offsets = (rows[:, None] * HEADS + head) * SIZE + columns
        tl.store(queries + offsets, values)
        if gates is not None:
            tl.store(gates + offsets, tl.sigmoid(read(product, rows, first + SIZE, SIZE)))
    else:
        stored = (places[:, None] * 2 * KEY_HEADS + head - HEADS) * SIZE + columns
        tl.store(cache + stored, values, going[:, None])


@triton.jit
def _over_stretch(
    inputs: tl.tuple,
    row: tl.tensor,
    count: tl.tensor,
    stretch: tl.tuple,
    QUERIES: tl.constexpr,
    SHARING: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Attention of `count` rows over one of a stretch's splits. For each query: its mean value, its
    weights' log2 sum, its index among all rows' heads, and whether it exists."""
    queries, cache, scale = inputs
    start, length, split, splits = stretch
    head, members, columns = tl.program_id(0), tl.arange(0, QUERIES), tl.arange(0, SIZE)[None, :]
    index = ((row + members // SHARING) * KEY_HEADS + head) * SHARING + members % SHARING
    real = members < count * SHARING
    query = tl.load(queries + index[:, None] * SIZE + columns, real[:, None], 0)
    keys, share = cache + (start * 2 * KEY_HEADS + head) * SIZE, tl.cdiv(length, splits * BLOCK)
    end = tl.minimum((split + 1) * share * BLOCK, length)
    top, total = tl.full((QUERIES,), -1e30, tl.float32), tl.zeros((QUERIES,), tl.float32)
    mixed = tl.zeros((QUERIES, SIZE), tl.float32)
    for first in range(split * share * BLOCK, end, BLOCK):
        places = first + tl.arange(0, BLOCK)
        offsets, exists = places[:, None] * (2 * KEY_HEADS * SIZE) + columns, places < end
        key = tl.load(keys + offsets, exists[:, None], 0)
        value = tl.load(keys + KEY_HEADS * SIZE + offsets, exists[:, None], 0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        scores = tl.where(exists[None, :], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        total, top = total * fade + tl.sum(weights, 1), new_top
        mixed = tl.dot(
            weights.to(value.dtype), value, mixed * fade[:, None], input_precision="ieee"
        )
    total = tl.maximum(total, 1e-30)
    return mixed / total[:, None], top + tl.log2(total), index, real


@triton.jit
def _store_part(
    attended: tl.tuple, means: tl.tensor, sums: tl.tensor, part: tl.tensor, parts: tl.tensor
) -> None:
    mean, log_sum, index, real = attended
    places, columns = index * parts + part, tl.arange(0, mean.shape[1])[None, :]
    tl.store(means + places[:, None] * mean.shape[1] + columns, mean, real[:, None])
    tl.store(sums + places, log_sum, real)


@triton.jit(do_not_specialize=["lanes", "prompt_splits", "splits"])
def _attend(
    queries: tl.tensor,
    address: tl.tensor,
    means: tl.tensor,
    sums: tl.tensor,
    scale: tl.tensor,
    table: Rows,
    lanes: tl.tensor,
    prompt_splits: tl.tensor,
    splits: tl.tensor,
    TILE_QUERIES: tl.constexpr,
    ROW_QUERIES: tl.constexpr,
    SHARING: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The first programs share out the tiles' prompts in `lanes`, and the rest have an answer."""
    take_turn()
    program, parts = tl.program_id(1), prompt_splits + splits
    inputs = queries, located(address, queries.dtype.element_ty), scale
    if program < lanes * prompt_splits:
        split = program % prompt_splits
        for tile in range(program // prompt_splits, tl.load(table.tiles).to(tl.int32), lanes):
            first = tl.load(table.tile_start + tile).to(tl.int32)
            length = tl.load(table.prompt_length + first).to(tl.int32)
            attended = _over_stretch(
                inputs, first, tl.load(table.tile_size + tile),
                (tl.load(table.prompt + first), length, split, prompt_splits),
                TILE_QUERIES, SHARING, KEY_HEADS, SIZE, BLOCK,
            )  # fmt: skip
            _store_part(attended, means, sums, split, parts)
    else:
        program -= lanes * prompt_splits
        row, split = program // splits, program % splits
        start, written = tl.load(table.answer + row), tl.load(table.written + row).to(tl.int32)
        if tl.load(table.going + row) > 0:
            attended = _over_stretch(
                inputs, row, 1, (start, written + 1, split, splits),
                ROW_QUERIES, SHARING, KEY_HEADS, SIZE, BLOCK,
            )  # fmt: skip
            _store_part(attended, means, sums, prompt_splits + split, parts)


@triton.jit(do_not_specialize=["parts"])
def _merge(
    means: tl.tensor,
    sums: tl.tensor,
    gates: tl.tensor,
    going: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    HEADS: tl.constexpr,
    PARTS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program has `BLOCK` of all rows' heads."""
    take_turn()
    index, columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, SIZE)
    part = tl.arange(0, PARTS)[None, :]
    places, real = index[:, None] * parts + part, part < parts
    logs = tl.load(sums + places, real, float("-inf"))
    mixed = tl.load(means + places[:, :, None] * SIZE + columns, real[:, :, None], 0)
    weights = tl.exp2(logs - tl.max(logs, 1)[:, None])
    result = tl.sum(mixed * weights[:, :, None], 1) / tl.sum(weights, 1)[:, None]
    offsets = index[:, None] * SIZE + columns
    if gates is not None:
        result *= tl.load(gates + offsets)
    tl.store(out + offsets, tl.where(tl.load(going + index // HEADS)[:, None] > 0, result, 0))


@triton.jit
def _attend_and_merge(
    queries: tl.tensor,
    address: tl.tensor,
    means: tl.tensor,
    sums: tl.tensor,
    scale: tl.tensor,
    table: Rows,
    gates: tl.tensor,
    out: tl.tensor,
    PARTS: tl.constexpr,
    QUERIES: tl.constexpr,
    SHARING: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program attends to one row's whole answer, and merges its prompt's `PARTS` into that."""
    # `_attend` has taken its turn, so all that came before it is written.
    row, inputs = tl.program_id(1), (queries, located(address, queries.dtype.element_ty), scale)
    start, written = tl.load(table.answer + row), tl.load(table.written + row).to(tl.int32)
    going = tl.load(table.going + row) > 0
    mean, log_sum, index, real = _over_stretch(
        inputs, row, 1, (start, tl.where(going, written + 1, 0), 0, 1),
        QUERIES, SHARING, KEY_HEADS, SIZE, BLOCK,
    )  # fmt: skip
    take_turn()
    columns = tl.arange(0, SIZE)[None, :]
    for part in tl.static_range(PARTS):
        places = index * PARTS + part
        other_sum = tl.load(sums + places, real, 0)
        other = tl.load(means + places[:, None] * SIZE + columns, real[:, None], 0)
        top = tl.maximum(log_sum, other_sum)
        weight, other_weight = tl.exp2(log_sum - top), tl.exp2(other_sum - top)
        total = weight + other_weight
        mean = (mean * weight[:, None] + other * other_weight[:, None]) / total[:, None]
        log_sum = top + tl.log2(total)
    offsets = index[:, None] * SIZE + columns
    if gates is not None:
        mean *= tl.load(gates + offsets, real[:, None], 0)
    tl.store(out + offsets, tl.where(going, mean, 0), real[:, None])


def attend(
    product: Product, mixer: Attention, cos: Tensor, sin: Tensor, rows: Rows, cache: Store
) -> Tensor:
    count, (heads, key_heads, size, pairs, *_) = len(cos), mixer
    queries = product.up.new_empty(count, heads * size)
    gates = torch.empty_like(queries, dtype=torch.float32) if mixer.gated else None
    _rotate[heads + 2 * key_heads, count // TILE](
        *(as_argument(product), mixer.query_gain, mixer.key_gain, cos, sin, rows, cache.address),
        *(queries, gates, mixer.epsilon, heads, key_heads, size, pairs),
        launch_pdl=EARLY,
    )

    splits = min(_MOST_SPLITS, triton.cdiv(_PROGRAMS, count * key_heads))
    lanes, sharing = min(count, _TILES_AT_ONCE), heads // key_heads
    # Narrow heads are a small model's, whose texts are short: many light programs suit them.
    narrow = size <= 64
    prompt_splits = min(4, splits if narrow else 1 + splits)
    block = min(64, _BLOCK_BYTES // size // queries.element_size())
    is_whole, out = splits == 1, torch.empty_like(queries)
    answer_splits = 0 if is_whole else splits
    parts = prompt_splits + answer_splits
    means, sums = cos.new_empty(count, heads, parts, size), cos.new_empty(count, heads, parts)
    inputs = queries, cache.address, means, sums, size**-0.5 / math.log(2), rows
    # 16 queries make the smallest matrix product.
    of_tile, of_row = (max(16, triton.next_power_of_2(n * sharing)) for n in (mixer.tile_rows, 1))
    light = narrow and not is_whole
    _attend[key_heads, lanes * prompt_splits + count * answer_splits](
        *(*inputs, lanes, prompt_splits, answer_splits, of_tile, of_row, sharing, key_heads, size),
        32 if light else block,
        # A third stage in fp32 would need more shared memory than consumer cards have.
        num_stages=2 if narrow or queries.dtype == torch.float32 else 3,
        num_warps=2 if light else 4,
        launch_pdl=EARLY,
    )
    if is_whole:
        _attend_and_merge[key_heads, count](
            *(*inputs, gates, out, parts, of_row, sharing, key_heads, size),
            32 if narrow else block,
            num_stages=3 if narrow else 2,
            num_warps=1 if narrow else 4,
            launch_pdl=EARLY,
        )
        return out

    merged = TILE if parts * size <= 128 else 4
    _merge[(count * heads // merged,)](
        *(means, sums, gates, rows.going, out, parts),
        *(heads, triton.next_power_of_2(parts), size, merged),
        launch_pdl=EARLY,
    )
    return out
