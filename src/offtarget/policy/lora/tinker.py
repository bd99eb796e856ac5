"""Tinker's adapter layout, which differs from PEFT's in two places.

It has a LoRA each for the q, k and v parts of Qwen3.5's fused `in_proj_qkv`, and it calls the
output head `unembed_tokens`. Training keeps the three apart, or their off-diagonal blocks would
learn.
"""

import re
from collections.abc import Collection, Iterable, Mapping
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
# Where embeddings are tied, Tinker's converter files the head's LoRA under them. PEFT's own LoRA
# on embeddings is `lora_embedding_A`.
_CONVERTED_HEAD = re.compile(r"^base_model\.model\.model\.embed_tokens\.(?=lora_[AB]\.)")
# What Tinker writes as `target_modules`. PEFT never does: it saves the list that this stands for.
EVERYTHING = "all-linear"


class _Joined(nn.Module):
    """Stands where the fused projection stood, and calls its three parts."""

    def __init__(self, parts: Iterable[nn.Module]) -> None:
        super().__init__()
        self._parts = tuple(parts)  # In a tuple, or torch would list them under a second name.

    def forward(self, hidden: Tensor) -> Tensor:
        return torch.cat([part(hidden) for part in self._parts], -1)


def split(model: Any) -> None:
    """Put a layer for each of its parts beside every fused projection, on the same weights."""
    model.tinker_layout = True
    for mixer in _recurrent_mixers(model):
        rows = getattr(mixer, FUSED).weight.split([mixer.key_dim, mixer.key_dim, mixer.value_dim])
        for name, weight in zip(PARTS, rows, strict=True):
            part = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
            part.weight = nn.Parameter(weight, requires_grad=False)
            setattr(mixer, name, part)


def join(model: Any) -> None:
    """Make each fused projection call its parts, once PEFT has given them their LoRAs."""
    for mixer in _recurrent_mixers(model):
        setattr(mixer, FUSED, _Joined(getattr(mixer, name) for name in PARTS))


def _recurrent_mixers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, FUSED)]


def is_split(model: nn.Module) -> bool:
    return getattr(model, "tinker_layout", False)


def _kinds(names: Collection[str]) -> set[str]:
    """The kinds of module that an adapter's tensor names speak of, such as `q_proj`."""
    modules = (name.replace(TINKER_HEAD, HEAD).partition(".lora_")[0] for name in names)
    return {module.rpartition(".")[2] for module in modules}


def wrote(names: Collection[str], config: dict[str, Any]) -> bool:
    """Whether Tinker or its converter wrote the adapter with these tensors and configuration."""
    kinds = _kinds(names)
    has_head = any(name.startswith(TINKER_HEAD) or _CONVERTED_HEAD.match(name) for name in names)
    if has_head or kinds & set(PARTS):
        return True
    return config.get("target_modules") == EVERYTHING and kinds <= set(TARGETS)


def with_exported_names(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The head's LoRA under Tinker's name for it, whichever name its converter chose."""
    return {
        _CONVERTED_HEAD.sub(TINKER_HEAD, name).replace(HEAD, TINKER_HEAD): tensor
        for name, tensor in tensors.items()
    }


def targets(names: Collection[str]) -> list[str]:
    """Tinker's configuration does not say which modules have a LoRA, so the tensors' names must."""
    return sorted(_kinds(names) & set(TARGETS))
