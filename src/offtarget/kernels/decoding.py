"""Attention for one decoding step, over a prompt that is stored once for all of its answers."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Cached:
    """One block's keys and values, and which of them a step's rows read.

    prompts: [2, prompts, heads, positions, size], keys and then values; answers: likewise, with a
    slot for each answer. rows: [rows, 3], a row's slot or -1 if it is idle, its prompt, and that
    prompt's length. position: [1], how many tokens every answer has so far.
    """

    prompts: Tensor
    answers: Tensor
    rows: Tensor
    position: Tensor

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        state = self.prompts, self.answers, self.rows, self.position
        return _attend(query, key, value, scale, *state)


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float, cache: Cached) -> Tensor:
    """Store each row's key and value [rows, heads, size], and attend over all that it has."""
    out, position = query.new_zeros(query.shape), int(cache.position)
    for row, (slot, prompt, length) in enumerate(cache.rows.tolist()):
        if slot >= 0:
            cache.answers[:, slot, :, position] = torch.stack([key[row], value[row]])
            parts = cache.prompts[:, prompt, :, :length], cache.answers[:, slot, :, : position + 1]
            keys, values = torch.cat(parts, 2)
            weights = (query[row].unflatten(0, (len(keys), -1)) @ keys.mT * scale).softmax(-1)
            out[row] = (weights @ values).flatten(0, 1)
    return out


# It does write to `answers`. Nothing else in a compiled block reads them, and to declare the write
# would let the compiler copy the whole cache.
@torch.library.custom_op("offtarget::attend_cached", mutates_args=())
def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    prompts: Tensor,
    answers: Tensor,
    rows: Tensor,
    position: Tensor,
) -> Tensor:
    cache = Cached(prompts, answers, rows, position)
    if not query.is_cuda:
        return attend(query, key, value, scale, cache)
    from offtarget.kernels import decoding_triton

    return decoding_triton.attend(query, key, value, scale, cache)


_attend.register_fake(lambda query, *_: query.new_empty(query.shape))
