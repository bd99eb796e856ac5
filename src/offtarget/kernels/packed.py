"""Attention over groups packed into one row, where answers share their prompt's keys and values.

Queries, keys and values are [tokens, heads, size]. A segment is a prompt or an answer. It sees its
own past and, if it is an answer, all of its prompt.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

# A prompt's length, and its answers' lengths.
Lengths = tuple[int, Sequence[int]]


class Attend(Protocol):
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor: ...

    def tables_for(self, mixer: Any, learns: bool) -> list[Tensor]:
        """All that its kernels will read of the row's layout, for a block's `Attention` and with or
        without a backward pass. Rows of one length mostly get tables of the same shapes."""


def attention_for(groups: Sequence[Lengths], device: torch.device, dtype: torch.dtype) -> Attend:
    if device.type == "cuda" and dtype == torch.bfloat16:
        from offtarget.kernels import packed_triton

        return packed_triton.Tiled(groups, device)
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
        segment, prompt = (
            torch.from_numpy(np.repeat(each, lengths)).to(device)
            for each in (range(len(lengths)), prompts)
        )
        seen = ((segment[:, None] == segment) | (prompt[:, None] == segment)).tril()
        # The fused kernel wants rows that start at a multiple of 16.
        bias = torch.zeros(len(segment), len(segment) // 16 * 16 + 16, device=device, dtype=dtype)
        return cls(bias[:, : len(segment)].masked_fill_(~seen, -torch.inf).detach())

    def tables_for(self, mixer: Any, learns: bool) -> list[Tensor]:
        return [self.bias]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
        out = scaled_dot_product_attention(query, key, value, self.bias, scale=scale)
        return out[0].transpose(0, 1)
