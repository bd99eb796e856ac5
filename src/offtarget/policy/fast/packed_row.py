"""The GPU's pass over tokens that are packed into one row, from block to block."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from offtarget.kernels import lora, packed
from offtarget.kernels.decoding import Attention, Recurrence
from offtarget.kernels.lora import Stacked
from offtarget.policy.fast.layout import Layout

# Is given a block's index, and then its keys and values, or its convolution's inputs and each
# text's last state.
Keep = Callable[[int, Tensor, Tensor], None]


class Stretch(NamedTuple):
    """The blocks from `first` up to `end`, with no edit between them. The last stretch also has
    the final norm, and no block at all if the model's last one is edited."""

    first: int
    end: int
    is_last: bool


@dataclass
class PackedRow:
    """What every block needs to know of one packed row. `kernels` has `pointwise`'s functions."""

    layout: Layout
    stacks: list[list[Stacked]]
    kernels: Any
    positions: Tensor
    cos: Tensor
    sin: Tensor
    attend: packed.Attend
    rule: Callable[..., tuple[Tensor, Tensor]]
    epsilon: float
    keep: Keep | None

    def stretch(self, stretch: Stretch, hidden: Tensor, recomputed: int = 0) -> Tensor:
        """The stream [tokens, width] after those blocks, or at the model's end its last states.

        The model's first `recomputed` blocks keep only their inputs for the backward pass.
        """
        blocks = self.layout.blocks
        change = torch.zeros_like(hidden, dtype=blocks[min(stretch.first, len(blocks) - 1)].dtype)
        for index in range(stretch.first, stretch.end):
            if change.dtype != blocks[index].dtype:
                hidden = hidden + change
                change = torch.zeros_like(hidden, dtype=blocks[index].dtype)
            if index < recomputed:
                hidden, change = checkpoint(
                    self.block, index, hidden, change, use_reentrant=False, preserve_rng_state=False
                )
            else:
                hidden, change = self.block(index, hidden, change)
        if stretch.is_last:
            return self.kernels.add_and_norm(hidden, change, self.layout.gain, self.epsilon)[1]
        return hidden + change

    def block(self, index: int, hidden: Tensor, change: Tensor) -> tuple[Tensor, Tensor]:
        """The stream is `hidden + change`, in and out: the next norm adds them as it reads them."""
        block, norm = self.layout.blocks[index], self.kernels.add_and_norm
        inputs, output, gate_and_up, down = (
            functools.partial(self._project, index, number) for number in range(4)
        )
        hidden, normed = norm(hidden, change, block.mixer_gain, self.epsilon)
        if isinstance(block.mixer, Attention):
            mixed = self._attention(index, block.mixer, inputs(normed))
        else:
            mixed = self._recurrence(index, block.mixer, inputs(normed))
        hidden, normed = norm(hidden, output(mixed.flatten(1)), block.mlp_gain, self.epsilon)
        return hidden, down(self.kernels.swiglu(gate_and_up(normed)))

    def _project(self, index: int, number: int, inputs: Tensor) -> Tensor:
        joined, stacked = self.layout.joined[index][number], self.stacks[index][number]
        if self.layout.trains_base or inputs.dtype != stacked.weight.dtype:
            return joined.project_apart(inputs)
        outputs = lora.project(inputs, stacked)
        return outputs if joined.bias is None else outputs + joined.bias.to(outputs)

    def _attention(self, index: int, mixer: Attention, projected: Tensor) -> Tensor:
        widths = [end - start for start, end in pairwise(self.layout.joined[index][0].bounds)]
        query, key, value = projected.split(widths, 1)
        query, gate = query.unflatten(1, (mixer.heads, -1)), None
        if mixer.gated:
            query, gate = query.chunk(2, 2)
        key, value = (each.unflatten(1, (-1, mixer.size)) for each in (key, value))
        query, key = (
            self.kernels.rotate(heads, self.cos, self.sin, gain, mixer.epsilon, mixer.pairs)
            for heads, gain in ((query, mixer.query_gain), (key, mixer.key_gain))
        )
        if self.keep:
            self.keep(index, key, value)
        mixed = self.attend(query, key, value, mixer.size**-0.5)
        return mixed if gate is None else self.kernels.gated(mixed, gate)

    def _recurrence(self, index: int, mixer: Recurrence, projected: Tensor) -> Tensor:
        keys, values = mixer.key_heads * mixer.key_size, mixer.heads * mixer.size
        widths = [keys, keys, values, values, mixer.heads, mixer.heads]
        *channels, gate, rate, decay = projected.split(widths, 1)
        query, key, value = (
            self.kernels.convolved(part, self.positions, taps, size, to_unit)
            for part, taps, (size, to_unit) in zip(
                channels,
                mixer.taps.split(widths[:3], 1),
                [(mixer.key_size, True), (mixer.key_size, True), (mixer.size, False)],
                strict=True,
            )
        )
        mixed, states = self.rule(query, key, value, mixer.decays(decay), rate.float().sigmoid())
        if self.keep:
            self.keep(index, projected[:, : sum(widths[:3])], states)
        gate = gate.unflatten(1, (mixer.heads, -1))
        return self.kernels.normed_and_gated(mixed, gate, mixer.gain, mixer.epsilon)
