"""Packed attention in tiles. A prompt's keys are not copied, and every sum has a fixed order.

A program has one key head. Its queries are some tokens' heads that share it, token after token.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

# A prompt's keys are seen by a whole group, so their gradient is summed in sweeps of these tokens.
_LONGEST_SWEEP = 1024
# Queries, keys, warps and stages, for heads of size up to 128 and for larger ones.
_FORWARD = (64, 64, 4, 3), (128, 32, 8, 3)
_OF_QUERIES = (128, 64, 8, 3), (128, 32, 8, 3)
_OF_KEYS = (64, 128, 8, 3), (64, 64, 8, 2)
# For cards with less shared memory than Hopper has, and for small models, whose texts are short.
_SMALL = (64, 32, 4, 2), (32, 32, 4, 2)
_LOG2_E = tl.constexpr(1 / math.log(2))


@triton.jit
def _queries(
    first: tl.tensor,
    end: tl.tensor,
    COUNT: tl.constexpr,
    SHARING: tl.constexpr,
    HEADS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each query's token, its index among all tokens' heads, and whether it exists."""
    members = tl.arange(0, COUNT)
    tokens = first + members // SHARING
    index = (tokens * HEADS + tl.program_id(0)) * SHARING + members % SHARING
    return tokens, index, (tokens < end) & (members < COUNT // SHARING * SHARING)


@triton.jit
def _over_keys(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    gradient: tl.tensor,
    shifts: tl.tensor,
    of_query: tl.tensor,
    tiles: tl.tensor,
    scale: tl.tensor,
    SHARING: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A tile of queries gets its output and log2 sums or, given those, its gradient."""
    tile, columns = tiles + 5 * tl.program_id(1), tl.arange(0, SIZE)[None, :]
    end, segment = tl.load(tile + 1), tl.load(tile + 2)
    prompt, prompt_end = tl.load(tile + 3), tl.load(tile + 4)
    tokens, index, real = _queries(tl.load(tile), end, QUERIES, SHARING, HEADS)
    places = index[:, None].to(tl.int64) * SIZE + columns
    queries, mixed = (
        tl.load(query + places, real[:, None], 0),
        tl.zeros((QUERIES, SIZE), tl.float32),
    )
    top, total = tl.full((QUERIES,), -1e30, tl.float32), tl.zeros((QUERIES,), tl.float32)
    if gradient is not None:
        upstream, top = tl.load(gradient + places, real[:, None], 0), tl.load(sums + index, real, 0)
        shift = tl.sum(upstream.to(tl.float32) * tl.load(out + places, real[:, None], 0), 1)
        tl.store(shifts + index, shift, real)
    start, steepness = tl.load(tile), scale * _LOG2_E
    shared = tl.cdiv(prompt_end - prompt, KEYS)
    for block in range(shared + tl.cdiv(end - segment, KEYS)):
        first = tl.where(block < shared, prompt + block * KEYS, segment + (block - shared) * KEYS)
        seen, last = first + tl.arange(0, KEYS), tl.where(block < shared, prompt_end, end) - 1
        offsets = (seen[:, None] * HEADS + tl.program_id(0)) * SIZE + columns
        keys = tl.load(key + offsets, seen[:, None] <= last, 0)
        values = tl.load(value + offsets, seen[:, None] <= last, 0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        # Most blocks lie wholly before the tile's first query, and need no mask.
        if first + KEYS - 1 > tl.minimum(start, last):
            visible = seen[None, :] <= tl.minimum(tokens, last)[:, None]
            scores = tl.where(visible, scores, float("-inf"))
        if gradient is None:
            new_top = tl.maximum(top, tl.max(scores, 1) * steepness)
            weights, fade = tl.exp2(scores * steepness - new_top[:, None]), tl.exp2(top - new_top)
            total, top, mixed = total * fade + tl.sum(weights, 1), new_top, mixed * fade[:, None]
            mixed = tl.dot(weights.to(values.dtype), values, mixed, input_precision="ieee")
        else:
            slopes = tl.dot(upstream, tl.trans(values), input_precision="ieee") - shift[:, None]
            slopes *= tl.exp2(scores * steepness - top[:, None])
            mixed = tl.dot(slopes.to(keys.dtype), keys, mixed, input_precision="ieee")
    if gradient is None:
        tl.store(out + places, mixed / total[:, None], real[:, None])
        tl.store(sums + index, top + tl.log2(total), real)
    else:
        tl.store(of_query + places, mixed * scale, real[:, None])


@triton.jit
def _over_queries(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    sums: tl.tensor,
    gradient: tl.tensor,
    shifts: tl.tensor,
    partials: tl.tensor,
    sweeps: tl.tensor,
    scale: tl.tensor,
    SHARING: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """What one sweep of queries adds to the gradient of a tile of keys and values."""
    sweep, columns = sweeps + 5 * tl.program_id(1), tl.arange(0, SIZE)[None, :]
    seen, end = tl.load(sweep) + tl.arange(0, KEYS)[:, None], tl.load(sweep + 3)
    offsets, exists = (seen * HEADS + tl.program_id(0)) * SIZE + columns, seen < tl.load(sweep + 1)
    keys, values = tl.load(key + offsets, exists, 0), tl.load(value + offsets, exists, 0)
    of_keys, of_values = tl.zeros((KEYS, SIZE), tl.float32), tl.zeros((KEYS, SIZE), tl.float32)
    for first in range(tl.load(sweep + 2), end, QUERIES // SHARING):
        tokens, index, real = _queries(first, end, QUERIES, SHARING, HEADS)
        places = index[:, None].to(tl.int64) * SIZE + columns
        # A query that does not exist has no upstream gradient, and so adds nothing.
        queries = tl.load(query + places, real[:, None], 0)
        upstream = tl.load(gradient + places, real[:, None], 0)
        top, shift = tl.load(sums + index, real, 0), tl.load(shifts + index, real, 0)
        scores = tl.dot(keys, tl.trans(queries), input_precision="ieee") * (scale * _LOG2_E)
        weights = tl.where(seen <= tokens[None, :], tl.exp2(scores - top[None, :]), 0)
        of_values = tl.dot(weights.to(keys.dtype), upstream, of_values, input_precision="ieee")
        slopes = tl.dot(values, tl.trans(upstream), input_precision="ieee") - shift[None, :]
        of_keys = tl.dot(
            (slopes * weights).to(keys.dtype), queries, of_keys, input_precision="ieee"
        )
    sums_at = (
        partials + (tl.load(sweep + 4).to(tl.int64) * HEADS + tl.program_id(0)) * 2 * KEYS * SIZE
    )
    sums_at += tl.arange(0, KEYS)[:, None] * SIZE + columns
    tl.store(sums_at, of_keys * scale, exists)
    tl.store(sums_at + KEYS * SIZE, of_values, exists)


@triton.jit
def _add_sweeps(
    partials: tl.tensor,
    tiles: tl.tensor,
    of_key: tl.tensor,
    of_value: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A program has 16 of a tile's keys."""
    head, tile = tl.program_id(0), tiles + 4 * tl.program_id(1)
    members, columns = tl.program_id(2) * 16 + tl.arange(0, 16)[:, None], tl.arange(0, SIZE)
    seen = tl.load(tile) + members
    exists, offsets = seen < tl.load(tile + 1), (seen * HEADS + head) * SIZE + columns
    of_keys, of_values = tl.zeros((16, SIZE), tl.float32), tl.zeros((16, SIZE), tl.float32)
    for sweep in range(tl.load(tile + 2).to(tl.int64), tl.load(tile + 3)):
        sums_at = partials + ((sweep * HEADS + head) * 2 * KEYS + members) * SIZE + columns
        of_keys += tl.load(sums_at, exists, 0)
        of_values += tl.load(sums_at + KEYS * SIZE, exists, 0)
    tl.store(of_key + offsets, of_keys, exists)
    tl.store(of_value + offsets, of_values, exists)


class Tiled:
    """An `Attend`. Its tables are made once, for all blocks, and list the longest work first."""

    def __init__(self, groups: Sequence[tuple[int, Sequence[int]]], device: torch.device) -> None:
        # Each segment's start and end, its prompt's, and the end of the queries that see it.
        self.segments: list[tuple[int, int, int, int, int]] = []
        self.device, end = device, 0
        for prompt, answers in groups:
            start, end = end, end + prompt
            self.segments.append((start, end, 0, 0, end + sum(answers)))
            for length in answers:
                self.segments.append((end, end + length, start, start + prompt, end + length))
                end += length
        self.tables: dict[tuple[str, int], Any] = {}
        self._padded = False

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        return _Attend.apply(*(each.contiguous() for each in (query, key, value)), scale, self)

    def tables_for(self, mixer: Any, learns: bool) -> list[Tensor]:
        self._padded, sharing = True, mixer.heads // mixer.key_heads
        tables = [self.query_tiles(_variant(_FORWARD, mixer.size)[0] // sharing)]
        if learns:
            tables.append(self.query_tiles(_variant(_OF_QUERIES, mixer.size)[0] // sharing))
            tables += self.key_tiles(_variant(_OF_KEYS, mixer.size)[1])
        return tables

    def _table(self, rows: Sequence[tuple[int, ...]]) -> Tensor:
        """A padded table has a power of two of rows. A row of zeros is no work."""
        count = triton.next_power_of_2(len(rows)) if self._padded else len(rows)
        table = np.zeros((count, len(rows[0])), np.int32)
        table[: len(rows)] = rows
        return torch.from_numpy(table).to(self.device, non_blocking=True)

    def query_tiles(self, tokens: int) -> Tensor:
        """A tile's start and end, its segment's start, and its prompt's start and end."""
        if ("queries", tokens) not in self.tables:
            tiles = [
                (first, min(first + tokens, end), start, prompt, prompt_end)
                for start, end, prompt, prompt_end, _ in self.segments
                for first in range(start, end, tokens)
            ]
            tiles.sort(key=lambda tile: tile[2] - tile[1] + tile[3] - tile[4])
            self.tables["queries", tokens] = self._table(tiles)
        return self.tables["queries", tokens]

    def key_tiles(self, keys: int) -> tuple[Tensor, Tensor]:
        """A tile's start and end, and its sweeps' numbers, likewise. And the sweeps: their keys'
        start and end, their queries', and their number."""
        if ("keys", keys) not in self.tables:
            tiles: list[tuple[int, ...]] = []
            sweeps: list[tuple[int, ...]] = []
            for start, end, _, _, last in self.segments:
                for first in range(start, end, keys):
                    span, before = (first, min(first + keys, end)), len(sweeps)
                    for at in range(first, last, _LONGEST_SWEEP):
                        sweeps.append((*span, at, min(at + _LONGEST_SWEEP, last), len(sweeps)))
                    tiles.append((*span, before, len(sweeps)))
            sweeps.sort(key=lambda sweep: sweep[2] - sweep[3])
            self.tables["keys", keys] = self._table(tiles), self._table(sweeps)
        return self.tables["keys", keys]


@functools.cache
def _variant(variants: Any, size: int) -> tuple[int, int, int, int]:
    small = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] != 9
    return (_SMALL if small or size <= 64 else variants)[size > 128]


def _launch_over_keys(variants: Any, layout: Tiled, scale: float, *tensors: Any) -> None:
    (_, heads, size), sharing = tensors[1].shape, tensors[0].shape[1] // tensors[1].shape[1]
    queries, keys, warps, stages = _variant(variants, size)
    tiles = layout.query_tiles(queries // sharing)
    launch = functools.partial(_over_keys[heads, len(tiles)], num_warps=warps, num_stages=stages)
    launch(*tensors, tiles, scale, sharing, heads, size, queries, keys)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, layout: Tiled
    ) -> Tensor:
        out, sums = torch.empty_like(query), query.new_empty(query.shape[:2], dtype=torch.float32)
        _launch_over_keys(_FORWARD, layout, scale, query, key, value, out, sums, None, None, None)
        ctx.save_for_backward(query, key, value, out, sums)
        ctx.scale, ctx.layout = scale, layout
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, _, sums = saved = ctx.saved_tensors
        of_query, of_key, of_value, shifts = map(torch.empty_like, (query, key, value, sums))
        gradient, (_, heads, size) = gradient.contiguous(), key.shape
        _launch_over_keys(_OF_QUERIES, ctx.layout, ctx.scale, *saved, gradient, shifts, of_query)
        queries, keys, warps, stages = _variant(_OF_KEYS, size)
        tiles, sweeps = ctx.layout.key_tiles(keys)
        partials = sums.new_empty(len(sweeps), heads, 2, keys, size)
        _over_queries[heads, len(sweeps)](
            *(query, key, value, sums, gradient, shifts, partials, sweeps, ctx.scale),
            *(query.shape[1] // heads, heads, size, queries, keys),
            num_warps=warps,
            num_stages=stages,
        )
        _add_sweeps[heads, len(tiles), keys // 16](
            partials, tiles, of_key, of_value, heads, size, keys
        )
        return of_query, of_key, of_value, None, None
