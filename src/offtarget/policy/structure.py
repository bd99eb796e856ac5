"""The parts of a transformers model, found by what they hold and never by its family's name."""

import logging
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from offtarget.errors import OfftargetError

log = logging.getLogger(__name__)


def find_blocks(model: Any, count: int = 0) -> nn.ModuleList:
    """The text model's stack of blocks. A model that is not transformers' gives their `count`."""
    text = model if count else model.get_decoder()
    count = count or getattr(model.config.get_text_config(), "num_hidden_layers", 0)
    for module in text.modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return module
    raise OfftargetError(f"{type(model).__name__} is not a plain stack of decoder blocks")


def find_decoder(model: Any) -> Any:
    """The text model without its head: the innermost model that holds the blocks."""
    blocks = find_blocks(model)
    inner = (module for module in model.modules() if isinstance(module, PreTrainedModel))
    return [module for module in inner if blocks in module.modules()][-1]


def projections(model: Any) -> tuple[list[str], list[str]]:
    """The text model's linear layers and its stacks of experts, as PEFT's two kinds of target.

    A router is left out, and so is whatever a state-space layer reads without calling it.
    """
    inside = set(find_decoder(model).modules())
    layers, experts = [], []
    for prefix, parent in model.named_modules():
        if parent not in inside:
            continue
        experts += [f"{prefix}.{name}" for name in _stacked(parent)]
        # A router is the layer with one output for each expert.
        expert_counts = {len(p) for child in parent.children() for p in _stacked(child).values()}
        state_space = hasattr(parent, "A_log") and hasattr(parent, "D")
        layers += [
            f"{prefix}.{name}"
            for name, child in parent.named_children()
            if isinstance(child, nn.Linear | Conv1D)
            and len(child.weight) not in expert_counts
            and (name == "in_proj" or not state_space)
        ]
    # Short names such as `q_proj`, unless they would also match a layer that was left out.
    kinds = {name.rpartition(".")[2] for name in layers}
    matched = [name for name, _ in model.named_modules() if name.rpartition(".")[2] in kinds]
    return sorted(kinds if len(matched) == len(layers) else layers), experts


def _stacked(module: nn.Module) -> dict[str, Tensor]:
    """The parameters of the shape [experts, rows, columns] that a module holds directly."""
    held = () if isinstance(module, nn.Conv1d) else module.named_parameters(recurse=False)
    return {name: p for name, p in held if p.ndim == 3 and min(p.shape) > 1}


def position_limit(config: Any) -> int | None:
    """How many positions the model has a table for. None if it computes them, or has none."""
    if getattr(config, "rope_parameters", None):
        return None
    return getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)


def apply_attention_cap(model: Any) -> None:
    """Use eager attention where the scores have a soft cap, which transformers' default ignores."""
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")


def fix_rotation(model: Any, length: int) -> None:
    """Give every pass the rotary frequencies of a text of `length` tokens.

    `longrope` and `dynamic` scaling choose them by a pass's longest row. A token's probability
    would then depend on its batch, and on whether it is being sampled or scored.
    """
    for module in model.modules():
        kinds = getattr(module, "rope_type", None)
        # Some models have one kind of rotation for each type of layer.
        by_layer = kinds if isinstance(kinds, dict) else {None: kinds}
        for layer, kind in by_layer.items():
            if kind not in ("longrope", "dynamic"):
                continue
            log.warning("the model's %s scaling is fixed at that of %d tokens", kind, length)
            # One call sets the frequencies, and as `default` the module never changes them again.
            position = torch.tensor([[length - 1]], device=model.device)
            if layer:
                module(position.float(), position, layer_type=layer)
                module.rope_type = module.rope_type | {layer: "default"}
            else:
                module(position.float(), position)
                module.rope_type = "default"
