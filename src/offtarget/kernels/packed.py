"""Attention over groups packed into one row, where answers share their prompt's keys and values.

Queries, keys and values are [tokens, heads, size]. A segment is a prompt or an answer. It sees its
own past and, if it is an answer, all of its prompt.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]
# A prompt's length, and its answers' lengths.
Lengths = tuple[int, Sequence[int]]


def attention_for(groups: Sequence[Lengths], device: torch.device, dtype: torch.dtype) -> Attend:
    if device.type == "cuda" and dtype == torch.bfloat16:
        return Varlen.of(groups, device)
    return Masked.of(groups, device, dtype)


@dataclass
class Masked:
    """The plain reference, which also serves fp32: one square mask."""

    bias: Tensor

    @classmethod
    def of(cls, groups: Sequence[Lengths], device: torch.device, dtype: torch.dtype) -> "Masked":
        lengths = [length for prompt, answers in groups for length in (prompt, *answers)]
        prompts: list[int] = []
        for _, answers in groups:
            prompts += [len(prompts)] * (1 + len(answers))
        own, prompt = (
            torch.from_numpy(np.repeat(each, lengths)).to(device)
            for each in (range(len(lengths)), prompts)
        )
        seen = ((own[:, None] == own) | (prompt[:, None] == own)).tril()
        # The fused kernel wants rows that start at a multiple of 16.
        bias = torch.zeros(len(own), len(own) // 16 * 16 + 16, device=device, dtype=dtype)
        return cls(bias[:, : len(own)].masked_fill_(~seen, -torch.inf).detach())

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
        out = scaled_dot_product_attention(query, key, value, self.bias, scale=scale)
        return out[0].transpose(0, 1)


@dataclass
class Varlen:
    """torch's variable-length FlashAttention, with a prompt's keys copied before each answer's.

    `spread` lists each segment's keys as tokens. `own` is a token's place in that list, and
    `copies` [prompt tokens, answers] the other places of the `shared` tokens, or -1.
    """

    query_starts: Tensor
    key_starts: Tensor
    spread: Tensor
    own: Tensor
    shared: Tensor
    copies: Tensor
    longest: tuple[int, int]  # The most queries, and the most keys, of a segment.

    @classmethod
    def of(cls, groups: Sequence[Lengths], device: torch.device) -> "Varlen":
        queries, keys, spread, own, shared, copies = [0], [0], [], [], [], []
        most = max(len(answers) for _, answers in groups)
        for prompt, answers in groups:
            tokens, places = queries[-1] + np.arange(prompt), np.full((prompt, most), -1)
            for index, length in enumerate((prompt, *answers)):
                before = tokens if index else tokens[:0]
                if index:
                    places[:, index - 1] = keys[-1] + np.arange(prompt)
                if length:
                    spread += [before, queries[-1] + np.arange(length)]
                    own.append(keys[-1] + len(before) + np.arange(length))
                    queries.append(queries[-1] + length)
                    keys.append(keys[-1] + len(before) + length)
            shared.append(tokens)
            copies.append(places)
        arrays = queries, keys, *map(np.concatenate, (spread, own, shared, copies))
        tables = (torch.tensor(array, dtype=torch.int32, device=device) for array in arrays)
        longest = int(np.diff(queries).max()), int(np.diff(keys).max())
        return cls(*tables, longest=longest)  # type: ignore[misc]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        return _Flash.apply(query.contiguous(), key, value, scale, self)

    def gathered(self, gradient: Tensor) -> Tensor:
        """The gradient of `x[spread]`, summed in fp32 and in a fixed order, unlike autograd's."""
        copied = pad(gradient, (0, 0, 0, 0, 0, 1))[self.copies].sum(1, dtype=torch.float32)
        total = gradient[self.own]
        total[self.shared] = (total[self.shared] + copied).to(total.dtype)
        return total

    def arguments(self) -> tuple[Any, ...]:
        """Without dropout, and causal: FlashAttention aligns the last query with the last key."""
        return self.query_starts, self.key_starts, *self.longest, 0.0, True


class _Flash(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, layout: Varlen
    ) -> Tensor:
        out, normalisers, *_ = torch.ops.aten._flash_attention_forward(
            query, key[layout.spread], value[layout.spread], *layout.arguments(), False, scale=scale
        )
        ctx.save_for_backward(query, key, value, out, normalisers)
        ctx.scale, ctx.layout = scale, layout
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *results = ctx.saved_tensors
        layout, unused = ctx.layout, query.new_zeros(2, dtype=torch.int64)
        saved = query, key[layout.spread], value[layout.spread], *results
        was = torch.are_deterministic_algorithms_enabled()
        warned = torch.is_deterministic_algorithms_warn_only_enabled()
        filled = torch._C._get_deterministic_fill_uninitialized_memory()
        # Or it would add the queries' gradients in whatever order its blocks finish.
        torch._C._set_deterministic_algorithms(True)
        torch._C._set_deterministic_fill_uninitialized_memory(False)
        try:
            queries, keys, values = torch.ops.aten._flash_attention_backward(
                gradient.contiguous(), *saved, *layout.arguments(), unused, unused, scale=ctx.scale
            )
        finally:
            torch._C._set_deterministic_algorithms(was, warn_only=warned)
            torch._C._set_deterministic_fill_uninitialized_memory(filled)
        return queries, layout.gathered(keys), layout.gathered(values), None, None
