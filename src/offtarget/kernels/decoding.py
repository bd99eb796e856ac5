"""One token's attention, or its recurrence, for each row of a decoding step."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from offtarget.kernels import pointwise
from offtarget.kernels.products import Product

# The recurrence's kernel writes a state back once in this many tokens.
STATE_PERIOD = 8


class Rows(NamedTuple):
    """Where a step's rows keep their past. Each entry is [rows], and an idle row's is never read.

    A row's prompt has `prompt_length` places in the cache from `prompt` on, shared with its group,
    and its answer has `written` from `answer` on. Its recurrent state is in `slot`.

    A tile is neighbouring rows that have one prompt, at most `tile_rows` of them. The first
    `tiles[0]` entries of `tile_start` and `tile_size` list the tiles.
    """

    going: Tensor
    slot: Tensor
    prompt: Tensor
    prompt_length: Tensor
    answer: Tensor
    written: Tensor
    tile_start: Tensor
    tile_size: Tensor
    tiles: Tensor


class Store(NamedTuple):
    """A tensor that kernels find by its `address` [1], so that a graph can outlive it."""

    tensor: Tensor
    address: Tensor


class Attention(NamedTuple):
    """With `gated`, the query's projection gives each head a gate after its query."""

    heads: int
    key_heads: int
    size: int
    pairs: int
    gated: bool
    epsilon: float
    query_gain: Tensor | None
    key_gain: Tensor | None

    @property
    def tile_rows(self) -> int:
        """As many as keep their queries' running sums in registers."""
        return max(1, min(64, 8192 // self.size) * self.key_heads // self.heads)


class Recurrence(NamedTuple):
    """taps: [width, channels]; gain: [size]; steepness and offset: [heads], of the decay."""

    heads: int
    key_heads: int
    size: int
    key_size: int
    epsilon: float
    taps: Tensor
    gain: Tensor
    steepness: Tensor
    offset: Tensor

    @property
    def state_shape(self) -> tuple[int, int, int]:
        """A head's `key_size` rows of state, and rows for the kernel's notes of later tokens."""
        notes = STATE_PERIOD * (self.key_size + self.size + 1)
        return self.heads, self.key_size + -(-notes // self.size), self.size

    def decays(self, raw: Tensor) -> Tensor:
        return -self.steepness * softplus(raw.float() + self.offset)


def attend(
    product: Product, mixer: Attention, cos: Tensor, sin: Tensor, rows: Rows, cache: Store
) -> Tensor:
    """From the product of q, k and v to [rows, heads * size], storing the new keys and values.

    cache: [places, 2, key heads, size], keys and then values.
    """
    query, key, value = product.parts()
    query, gate = query.unflatten(1, (mixer.heads, -1)).tensor_split([mixer.size], 2)
    key, value = (each.unflatten(1, (-1, mixer.size)) for each in (key, value))
    query, key = (
        pointwise.rotate(heads, cos, sin, gain, mixer.epsilon, mixer.pairs)
        for heads, gain in ((query, mixer.query_gain), (key, mixer.key_gain))
    )
    out, past = torch.zeros_like(query), cache.tensor
    for row, (going, _, prompt, length, answer, written, *_) in enumerate(_listed(rows)):
        if going:
            past[answer + written] = torch.stack([key[row], value[row]])
            seen = torch.cat([past[prompt : prompt + length], past[answer : answer + written + 1]])
            keys, values = seen.float().permute(1, 2, 0, 3)
            scores = query[row].unflatten(0, (mixer.key_heads, -1)) @ keys.mT * mixer.size**-0.5
            out[row] = (scores.softmax(-1) @ values).flatten(0, 1)
    return (out * gate.sigmoid() if mixer.gated else out).flatten(1).to(past.dtype)


def recur(
    product: Product,
    mixer: Recurrence,
    rows: Rows,
    recent: Store,
    states: Store,
    dtype: torch.dtype,
) -> Tensor:
    """From the product of q, k, v, the gate, the rate and the decay to [rows, heads * size].

    recent: [slots, width, channels], the convolution's inputs, position p's at p % width;
    states: [slots, *state_shape]. Both are in fp32, and are updated in place.
    """
    *channels, gate, rate, decay = product.parts()
    going = rows.going.bool()
    slots, keys = rows.slot[going], mixer.key_heads * mixer.key_size
    position, width = (rows.prompt_length + rows.written)[going], len(mixer.taps)
    recent.tensor[slots, position % width] = torch.cat(channels, 1)[going]
    places = (position[:, None] + 1 + torch.arange(width).to(position)) % width
    window = recent.tensor[slots[:, None], places]
    query, key, value = silu((window * mixer.taps).sum(1)).tensor_split([keys, 2 * keys], 1)
    query, key = (
        pointwise.unit(each.unflatten(1, (-1, 1, mixer.key_size))).repeat_interleave(
            mixer.heads // mixer.key_heads, 1
        )
        for each in (query, key)
    )
    matrices = states.tensor[:, :, : mixer.key_size]
    state = matrices[slots] * mixer.decays(decay)[going, :, None, None].exp()
    missing = value.unflatten(1, (-1, 1, mixer.size)) - key @ state
    matrices[slots] = state = state + key.mT * missing * rate[going, :, None, None].sigmoid()
    heads = pointwise.normed(query @ state * mixer.key_size**-0.5, mixer.gain, mixer.epsilon)
    out = torch.zeros_like(gate).index_put((going,), heads.flatten(1)) * silu(gate)
    return out.to(dtype)


def _listed(rows: Rows) -> list[list[int]]:
    return torch.stack(rows, 1).tolist()
