"""The fast path on CUDA: which models take it, and their pass over tokens packed into one row."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from offtarget.kernels import delta_rule, lora, packed, pointwise
from offtarget.kernels.decoding import Attention, Recurrence
from offtarget.policy.edits.edit import Edits, edits_at
from offtarget.policy.fast import blocks
from offtarget.policy.fast.blocks import RECURRENT, Block, head_size
from offtarget.policy.groups import Group
from offtarget.policy.tensors import on_device

# For a chunk of logits and its gradient.
_RESERVE_BYTES = 3 << 30
# Is given a block's keys and values, or its convolution's inputs and each text's last state.
Keep = Callable[[Tensor, Tensor], None]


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
    if model.device.type == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        return "the GPU is older than Ampere"
    return ""


def mixed_precision(model: Any) -> torch.autocast:
    """A LoRA is stored in fp32, and multiplied in the model's own type."""
    return torch.autocast(model.device.type, torch.bfloat16, model.dtype == torch.bfloat16, False)


@dataclass
class _Row:
    """What every block needs to know of the packed row."""

    positions: Tensor
    cos: Tensor
    sin: Tensor
    attend: packed.Attend
    rule: Callable[..., tuple[Tensor, Tensor]]
    project: "_Projections"
    epsilon: float


class _Projections:
    """A model's sets of projections, with its LoRAs as they are now."""

    def __init__(self, sets: Sequence[tuple[Any, ...]], dtype: torch.dtype) -> None:
        self.dtype, self.parts = dtype, {own: list(map(blocks.adapted, own)) for own in sets}
        adapted = {own: [*filter(None, parts)] for own, parts in self.parts.items() if any(parts)}
        self.rounded = dict(zip(adapted, lora.rounded([*adapted.values()], dtype), strict=True))

    def __call__(self, modules: tuple[Any, ...], inputs: Tensor) -> list[Tensor]:
        pairs = list(zip(modules, self.parts[modules], strict=True))
        if inputs.dtype != self.dtype:
            outputs = [lora.project_wide(inputs, module.weight, own) for module, own in pairs]
        else:
            rounded = self.rounded.get(modules)
            joined = iter(lora.project(inputs, rounded) if rounded else ())
            outputs = [next(joined) if own else inputs @ module.weight.T for module, own in pairs]
        return [x if m.bias is None else x + m.bias for m, x in zip(modules, outputs, strict=True)]


def _attention(inputs: list[Tensor], own: Attention, row: _Row, keep: Keep | None) -> Tensor:
    query, gate = inputs[0].unflatten(1, (own.heads, -1)), None
    if own.gated:
        query, gate = query.chunk(2, 2)
    key, value = (each.unflatten(1, (-1, own.size)) for each in inputs[1:])
    query, key = (
        pointwise.rotate_fused(heads, row.cos, row.sin, gain, own.epsilon, own.pairs)
        for heads, gain in ((query, own.query_gain), (key, own.key_gain))
    )
    if keep:
        keep(key, value)
    mixed = row.attend(query, key, value, own.size**-0.5)
    return (mixed if gate is None else pointwise.gated(mixed, gate)).flatten(1)


def _recurrence(inputs: list[Tensor], own: Recurrence, row: _Row, keep: Keep | None) -> Tensor:
    *channels, gate, rate, decay = inputs
    widths = [own.key_heads * own.key_size] * 2 + [own.heads * own.size]
    parts = channels if len(channels) > 1 else channels[0].split(widths, 1)
    query, key, value = (
        pointwise.convolved(part, row.positions, taps=taps, size=size, to_unit=to_unit)
        for part, taps, (size, to_unit) in zip(
            parts,
            own.taps.split(widths, 1),
            [(own.key_size, True), (own.key_size, True), (own.size, False)],
            strict=True,
        )
    )
    mixed, states = row.rule(query, key, value, own.decays(decay), rate.float().sigmoid())
    if keep:
        keep(torch.cat(channels, 1), states)
    return pointwise.normed_and_gated(mixed, gate, gain=own.gain, epsilon=own.epsilon)


def _block(
    block: Block, row: _Row, keep: Keep | None, hidden: Tensor, change: Tensor
) -> tuple[Tensor, Tensor]:
    """The stream is `hidden + change`, in and out: the next norm adds the two as it reads them."""
    norm = functools.partial(pointwise.add_and_norm, epsilon=row.epsilon)
    mix: Any = _attention if isinstance(block.mixer, Attention) else _recurrence
    hidden, normed = norm(hidden, change, gain=block.mixer_gain)
    mixed = mix(row.project(block.inputs, normed), block.mixer, row, keep)
    hidden, normed = norm(hidden, *row.project(block.output, mixed), gain=block.mlp_gain)
    [change] = row.project(block.down, pointwise.swiglu(*row.project(block.gate_and_up, normed)))
    return hidden, change


def forward(
    model: Any,
    ids: Sequence[int],
    lengths: Sequence[packed.Lengths],
    edit: Edits = None,
    mask: Tensor | None = None,
    keep: Callable[[int, Tensor, Tensor], None] | None = None,
) -> Tensor:
    """Last hidden states [tokens, width], edited where `mask` [tokens] is true.

    A recurrent block reads a prompt and what follows it as one text, so there a prompt has at most
    one answer. `keep` is a `Keep` that is first given the block's index.
    """
    config = model.config.get_text_config()
    spans = [span for n, own in lengths for span in [(0, n), *((n, n + m) for m in own)]]
    positions = on_device(np.concatenate([np.arange(*span) for span in spans]), model.device)
    texts = delta_rule.Texts.of([prompt + sum(own) for prompt, own in lengths], model.device)
    rule = delta_rule.plain if model.dtype == torch.float32 else delta_rule.chunked
    stack = blocks.read(model)
    row = _Row(
        positions,
        *blocks.Rotary(model)(positions),
        packed.attention_for(lengths, model.device, model.dtype),
        functools.partial(rule, texts=texts),
        _Projections([own for block in stack for own in block.projections], model.dtype),
        config.rms_norm_eps,
    )
    # Rounding the residual stream after every block would be most of bf16's error.
    hidden = model.get_input_embeddings()(on_device(np.array(ids), model.device)).float()
    training, change = torch.is_grad_enabled(), torch.zeros_like(hidden, dtype=model.dtype)
    recomputed = blocks_to_recompute(model, len(ids)) if training else 0

    def zero(dtype: torch.dtype) -> Tensor:
        # It asks for a gradient as any other change does, or its norm would be compiled apart.
        return torch.zeros_like(hidden, dtype=dtype, requires_grad=training)

    for index, block in enumerate(stack):
        if not index or change.dtype != block.dtype:
            hidden, change = (hidden + change).requires_grad_(training), zero(block.dtype)
        call = functools.partial(_block, block, row, keep and functools.partial(keep, index))
        if index < recomputed:
            call = functools.partial(checkpoint, call, use_reentrant=False)
        hidden, change = call(hidden, change)
        if mask is not None:
            for each in edits_at(edit, index):
                hidden, change = each.masked(hidden + change, mask, index), zero(block.dtype)
    gain = blocks.gain(model.base_model.norm, config)
    return pointwise.add_and_norm(hidden, change, gain=gain, epsilon=row.epsilon)[1].to(model.dtype)


def hidden(model: Any, groups: Sequence[Group], edit: Edits) -> Tensor:
    """As `Policy.hidden`. A prompt is there without its last token, where edits begin: once, or
    in a recurrent model before each of its answers, so that no state passes between them."""
    groups = [group for group in groups if group.answers]
    if model.config.get_text_config().model_type == RECURRENT:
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
    return forward(model, ids, lengths, edit, mask).index_select(0, rows)


def memory_limit() -> int:
    """What this process may take of the GPU."""
    return int(torch.cuda.mem_get_info()[1] * torch.cuda.get_per_process_memory_fraction())


def blocks_to_recompute(model: Any, tokens: int) -> int:
    """As few as leave room for the others' activations. It changes no result."""
    if model.device.type != "cuda":
        return 0
    config, count = model.config.get_text_config(), len(model.base_model.layers)
    mixer = (3 * config.num_attention_heads + 3 * config.num_key_value_heads) * head_size(config)
    if config.model_type == RECURRENT:
        keys = config.linear_num_key_heads * config.linear_key_head_dim
        values = config.linear_num_value_heads * config.linear_value_head_dim
        mixer = max(
            mixer + config.num_attention_heads * head_size(config) * 2, 6 * keys + 7 * values
        )
    kept = 7 * config.hidden_size + mixer + 3 * config.intermediate_size
    reachable = min(memory_limit(), torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved())
    room = 0.9 * (reachable - torch.cuda.memory_allocated()) - _RESERVE_BYTES
    # A recomputed block keeps its input, and the backward pass works on about three blocks' worth.
    inputs = 3 * config.hidden_size
    spare = room / tokens / model.dtype.itemsize - count * inputs - 3 * kept
    return count - min(count, max(0, int(spare / (kept - inputs))))
