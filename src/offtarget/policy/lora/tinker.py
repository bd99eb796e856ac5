"""Tinker's adapter layout, which differs from PEFT's in two places.

It has a LoRA each for the q, k and v parts of Qwen3.5's fused `in_proj_qkv`, and it calls the
output head `unembed_tokens`. Training keeps the three apart, or their off-diagonal blocks would
learn.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

PARTS = ("in_proj_q", "in_proj_k", "in_proj_v")
FUSED = "in_proj_qkv"
TARGETS = (
    *PARTS,
    *("in_proj_z", "out_proj", "q_proj", "k_proj", "v_proj", "o_proj"),
    *("gate_proj", "up_proj", "down_proj", "lm_head"),
)
HEAD, TINKER_HEAD = "base_model.model.lm_head.", "base_model.model.model.unembed_tokens."
# What Tinker writes as `target_modules`. PEFT never does: it saves the list that this stands for.
EVERYTHING = "all-linear"


class _Joined(nn.Module):
    """Stands where the fused projection stood, and calls its owner's three parts."""

    def __init__(self, owner: nn.Module) -> None:
        super().__init__()
        self._owner = (owner,)  # In a tuple, or torch would take the parent for a child.

    def forward(self, hidden: Tensor) -> Tensor:
        return torch.cat([getattr(self._owner[0], part)(hidden) for part in PARTS], -1)


def split(model: Any) -> None:
    """Give the model Tinker's modules and names. It computes the same, from the same weights."""
    model.tinker_layout = True
    for owner in [module for module in model.modules() if hasattr(module, FUSED)]:
        rows = getattr(owner, FUSED).weight.split([owner.key_dim, owner.key_dim, owner.value_dim])
        for name, weight in zip(PARTS, rows, strict=True):
            part = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
            part.weight = nn.Parameter(weight, requires_grad=False)
            setattr(owner, name, part)
        setattr(owner, FUSED, _Joined(owner))


def is_split(model: nn.Module) -> bool:
    return getattr(model, "tinker_layout", False)


def _kinds(names: Collection[str]) -> set[str]:
    """The kinds of module that an adapter's tensor names speak of, such as `q_proj`."""
    modules = (name.replace(TINKER_HEAD, HEAD).partition(".lora_")[0] for name in names)
    return {module.rpartition(".")[2] for module in modules}


def wrote(names: Collection[str], config: dict[str, Any]) -> bool:
    kinds = _kinds(names)
    if any(name.startswith(TINKER_HEAD) for name in names) or kinds & set(PARTS):
        return True
    return config.get("target_modules") == EVERYTHING and kinds <= set(TARGETS)


def targets(names: Collection[str]) -> list[str]:
    """Tinker's configuration does not say which modules have a LoRA, so the tensors' names must."""
    return sorted(_kinds(names) & set(TARGETS))
