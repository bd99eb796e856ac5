"""The fast path on CUDA: which models take it, and their pass over tokens packed into one row."""

import functools
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

import offtarget.policy.passes as passes
from offtarget.kernels import delta_rule, lora, packed, pointwise
from offtarget.kernels.lora import Part, Stacked
from offtarget.memory import Shape
from offtarget.policy.edits.edit import Edits, each_of, edits_at
from offtarget.policy.fast import blocks
from offtarget.policy.fast.blocks import RECURRENT, head_size
from offtarget.policy.fast.layout import Layout
from offtarget.policy.fast.packed_row import Keep, PackedRow, Stretch
from offtarget.policy.fast.replay import Replays
from offtarget.policy.groups import Group
from offtarget.policy.tensors import on_device

# A row that may be replayed is padded to a multiple of this, so that few graphs are captured.
_REPLAYED_TOKENS = 256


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
    alone: bool = False,
) -> Tensor:
    """Last hidden states [tokens, width], edited where `mask` [tokens] is true.

    A recurrent block reads a prompt and what follows it as one text, so there a prompt has at most
    one answer. A pass that is `alone`, as `Policy.logprobs` describes, may be replayed. It then has
    padding after its tokens, and its result lasts only until the next pass.
    """
    may_replay = alone and layout.shape.is_replayed and not layout.trains_base
    # Whether it is replayed or not, so that the rounding does not depend on earlier passes.
    if may_replay and len(ids) % _REPLAYED_TOKENS:
        padding = -len(ids) % _REPLAYED_TOKENS
        ids, lengths = [*ids, *[0] * padding], [*lengths, (padding, ())]
        mask = None if mask is None else pad(mask, (0, padding))
    row, stretches = _row(model, layout, lengths, keep), _stretches(len(layout.blocks), edit)
    # Rounding the residual stream after every block would be most of bf16's error.
    hidden = model.get_input_embeddings()(on_device(np.array(ids), model.device)).float()

    run = None
    if may_replay and hidden.is_cuda:
        run = Replays.of(layout).find(row, stretches, hidden)
    elif torch.is_grad_enabled():
        Replays.forget(layout)  # This pass was sized for the whole card.
    if run is None:
        recomputed = 0
        if torch.is_grad_enabled():
            recomputed = blocks_to_recompute(layout.shape, len(ids), model.dtype, model.device)
        run = functools.partial(row.stretch, recomputed=recomputed)

    for stretch in stretches:
        hidden = run(stretch, hidden)
        if mask is not None and not stretch.is_last:
            for each in edits_at(edit, stretch.end - 1):
                hidden = each.masked(hidden, mask, stretch.end - 1)
    return hidden.to(model.dtype)


def _row(
    model: Any, layout: Layout, lengths: Sequence[packed.Lengths], keep: Keep | None
) -> PackedRow:
    device, dtype, places = model.device, model.dtype, []
    for prompt, answers in lengths:
        places += [np.arange(prompt), *(np.arange(prompt, prompt + length) for length in answers)]
    positions = on_device(np.concatenate(places), device)
    texts = delta_rule.Texts.of([prompt + sum(answers) for prompt, answers in lengths], device)
    rule = delta_rule.plain if dtype == torch.float32 else delta_rule.chunked
    return PackedRow(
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


def _stretches(block_count: int, edit: Edits) -> tuple[Stretch, ...]:
    cuts = [0, *sorted({block + 1 for each in each_of(edit) for block in each.blocks})]
    edited = [Stretch(first, end, is_last=False) for first, end in pairwise(cuts)]
    return (*edited, Stretch(cuts[-1], block_count, is_last=True))


def hidden(model: Any, groups: Sequence[Group], edit: Edits, alone: bool = False) -> Tensor:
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
    states = forward(model, Layout.of(model), ids, lengths, edit, mask, alone=alone)
    return states.index_select(0, rows)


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
