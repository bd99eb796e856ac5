"""The fast path on CUDA: which models take it, and their pass over tokens packed into one row."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import offtarget.policy.passes as passes
from offtarget.kernels import delta_rule, lora, packed, pointwise
from offtarget.kernels.decoding import Attention, Recurrence
from offtarget.kernels.lora import Part, Stacked
from offtarget.memory import Shape
from offtarget.policy.edits.edit import Edits, edits_at
from offtarget.policy.fast import blocks
from offtarget.policy.fast.blocks import RECURRENT, head_size
from offtarget.policy.fast.layout import Layout
from offtarget.policy.groups import Group
from offtarget.policy.tensors import on_device

# Is given a block's index, and then its keys and values, or its convolution's inputs and each
# text's last state.
Keep = Callable[[int, Tensor, Tensor], None]


def obstacle(model: Any) -> str:
    """Why the fast path does not cover this model with its adapter, if it does not."""
    config = model.config.get_text_config()
    if shared := blocks.obstacle(model.base_model):
        return shared
    if head_size(config) not in (16, 32, 64, 128, 256):
        return f"its heads have size {head_size(config)}"
    if config.model_type == RECURRENT:
        for size in (config.linear_key_head_dim, config.linear_value_head_dim):
            if size not in (8, 16, 32, 64, 128):
                return f"its recurrent heads have size {size}"
    # A build of torch for AMD calls its GPU `cuda`, and reports a capability like Hopper's.
    if torch.version.hip:
        return "the GPU is not NVIDIA's"
    if model.device.type == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        return "the GPU is older than Ampere"
    return ""


def shares_prompts(model: Any) -> bool:
    """A recurrent model reads a prompt before each answer, so that no state passes between them."""
    return model.config.get_text_config().model_type != RECURRENT


def logits(head: Any, hidden: Tensor) -> Tensor:
    """The output layer. Its LoRA is stored in fp32, and multiplied in the model's own type."""
    adapted = blocks.adapted(head)
    if not adapted or head.bias is not None or head.weight.requires_grad or blocks.is_variant(head):
        with torch.autocast(
            hidden.device.type, torch.bfloat16, hidden.dtype == torch.bfloat16, False
        ):
            return head(hidden)
    down, up = adapted.down.detach().to(hidden), (adapted.up.detach() * adapted.scale).to(hidden)
    stacked = Stacked(head.weight, down, up, [Part(adapted, slice(None), slice(None))])
    return lora.project(hidden.flatten(0, -2), stacked).unflatten(0, hidden.shape[:-1])


@dataclass
class _Pass:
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


def _kernels(device: torch.device, layout: Layout) -> Any:
    """Only the references give a gradient to a norm's gain."""
    if device.type != "cuda" or layout.trains_base:
        return pointwise
    from offtarget.kernels import pointwise_triton

    return pointwise_triton


def forward(
    model: Any,
    layout: Layout,
    ids: Sequence[int],
    lengths: Sequence[packed.Lengths],
    edit: Edits = None,
    mask: Tensor | None = None,
    keep: Keep | None = None,
) -> Tensor:
    """Last hidden states [tokens, width], edited where `mask` [tokens] is true.

    A recurrent block reads a prompt and what follows it as one text, so there a prompt has at most
    one answer.
    """
    device, dtype, places = model.device, model.dtype, []
    for prompt, answers in lengths:
        places += [np.arange(prompt), *(np.arange(prompt, prompt + length) for length in answers)]
    positions = on_device(np.concatenate(places), device)
    texts = delta_rule.Texts.of([prompt + sum(answers) for prompt, answers in lengths], device)
    rule = delta_rule.plain if dtype == torch.float32 else delta_rule.chunked
    row = _Pass(
        layout,
        layout.stacks(),
        _kernels(device, layout),
        positions,
        *layout.rotary(positions),
        packed.attention_for(lengths, device, dtype),
        functools.partial(rule, texts=texts),
        model.config.get_text_config().rms_norm_eps,
        keep,
    )
    # Rounding the residual stream after every block would be most of bf16's error.
    hidden = model.get_input_embeddings()(on_device(np.array(ids), device)).float()
    change = torch.zeros_like(hidden, dtype=layout.blocks[0].dtype)
    recomputed = 0
    if torch.is_grad_enabled():
        recomputed = blocks_to_recompute(layout.shape, len(ids), dtype, device)
    for index, block in enumerate(layout.blocks):
        if change.dtype != block.dtype:
            hidden, change = hidden + change, torch.zeros_like(hidden, dtype=block.dtype)
        if index < recomputed:
            hidden, change = checkpoint(
                row.block, index, hidden, change, use_reentrant=False, preserve_rng_state=False
            )
        else:
            hidden, change = row.block(index, hidden, change)
        if mask is not None:
            for each in edits_at(edit, index):
                hidden, change = each.masked(hidden + change, mask, index), torch.zeros_like(change)
    return row.kernels.add_and_norm(hidden, change, layout.gain, row.epsilon)[1].to(dtype)


def hidden(model: Any, groups: Sequence[Group], edit: Edits) -> Tensor:
    """As `Policy.hidden`. A prompt is there without its last token, where edits begin."""
    groups = [group for group in groups if group.answers]
    if not shares_prompts(model):
        groups = [Group(g.prompt, (answer,)) for g in groups for answer in g.answers]
    ids: list[int] = []
    predicts: list[int] = []
    for group in groups:
        *shared, last = group.prompt.tokens
        ids += shared
        for answer in group.answers:
            predicts += range(len(ids), len(ids) + len(answer.tokens))
            ids += (last, *answer.tokens[:-1])
    lengths = [(len(g.prompt.tokens) - 1, [len(a.tokens) for a in g.answers]) for g in groups]
    rows = on_device(np.array(predicts), model.device)
    mask = rows.new_zeros(len(ids), dtype=torch.bool).index_fill_(0, rows, True)
    return forward(model, Layout.of(model), ids, lengths, edit, mask).index_select(0, rows)


def has_room_for_logits(model: Any, tokens: int) -> bool:
    """Whether they can be kept for the backward pass, and not recomputed. It changes no result."""
    size = tokens * model.get_output_embeddings().weight.shape[0] * model.dtype.itemsize
    return torch.is_grad_enabled() and size < passes.spare_now()


def blocks_to_recompute(shape: Shape, tokens: int, dtype: torch.dtype, device: torch.device) -> int:
    """As few as leave room for the others' activations. It changes no result."""
    if device.type != "cuda":
        return 0
    values = passes.spare_now() / tokens / dtype.itemsize
    fitting = (count for count in range(shape.blocks) if shape.token_values(count) <= values)
    return next(fitting, shape.blocks)
