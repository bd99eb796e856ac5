"""Decoding attention that reads only the tokens that exist. A program is one row's one key head."""

import triton
import triton.language as tl
from torch import Tensor

from offtarget.kernels.decoding import Cached


@triton.jit
def _absorb(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add `length` positions to a running softmax."""
    for start in range(0, length, BLOCK):
        places = start + tl.arange(0, BLOCK)
        offsets, real = places[:, None] * SIZE + tl.arange(0, SIZE), places < length
        key = tl.load(keys + offsets, real[:, None], 0)
        value = tl.load(values + offsets, real[:, None], 0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        scores = tl.where(real[None, :], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        total = total * fade + tl.sum(weights, 1)
        mixed = tl.dot(
            weights.to(value.dtype), value, mixed * fade[:, None], input_precision="ieee"
        )
        top = new_top
    return top, total, mixed


@triton.jit(do_not_specialize=["prompt_room", "answer_room"])
def _kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    prompt_keys: tl.tensor,
    prompt_values: tl.tensor,
    answer_keys: tl.tensor,
    answer_values: tl.tensor,
    rows: tl.tensor,
    position: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    prompt_room: tl.tensor,
    answer_room: tl.tensor,
    SHARING: tl.constexpr,
    PADDED: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    members, columns = tl.arange(0, PADDED)[:, None], tl.arange(0, SIZE)
    offsets = ((row * heads + head) * SHARING + members) * SIZE + columns
    slot, result = tl.load(rows + 3 * row), tl.zeros((PADDED, SIZE), tl.float32)
    if slot >= 0:
        query = tl.load(queries + offsets, members < SHARING, 0)
        key = tl.load(keys + (row * heads + head) * SIZE + columns)
        value = tl.load(values + (row * heads + head) * SIZE + columns)
        written, own = tl.load(position).to(tl.int32), (slot * heads + head) * answer_room * SIZE
        tl.store(answer_keys + own + written * SIZE + columns, key)
        tl.store(answer_values + own + written * SIZE + columns, value)

        # The softmax starts from the new token, which is not read back from memory.
        top = tl.sum(query.to(tl.float32) * key.to(tl.float32), 1) * scale
        total, mixed = tl.full((PADDED,), 1, tl.float32), result + value.to(tl.float32)
        shared = (tl.load(rows + 3 * row + 1) * heads + head) * prompt_room * SIZE
        length = tl.load(rows + 3 * row + 2).to(tl.int32)
        top, total, mixed = _absorb(
            query, prompt_keys + shared, prompt_values + shared, length,
            scale, top, total, mixed, SIZE, BLOCK,
        )  # fmt: skip
        top, total, mixed = _absorb(
            query, answer_keys + own, answer_values + own, written,
            scale, top, total, mixed, SIZE, BLOCK,
        )  # fmt: skip
        result = mixed / total[:, None]
    tl.store(out + offsets, result, members < SHARING)


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float, cache: Cached) -> Tensor:
    out, (rows, heads, size) = query.new_empty(query.shape), key.shape
    sharing = query.shape[1] // heads
    _kernel[rows, heads](
        *(x.contiguous() for x in (query, key, value)),
        *cache.prompts,
        *cache.answers,
        cache.rows,
        cache.position,
        out,
        scale,
        cache.prompts.shape[3],
        cache.answers.shape[3],
        sharing,
        PADDED=max(16, triton.next_power_of_2(sharing)),  # The smallest matrix product.
        SIZE=size,
        BLOCK=128 // query.element_size(),
    )
    return out
