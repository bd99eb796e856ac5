"""Adapters of a multimodal checkpoint, such as Qwen3.5's, of which only the text model is loaded.

The whole model has its blocks at `model.language_model.layers`, and the text model at
`model.layers`. TRL, vLLM and Tinker's converter use the longer names.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from peft.tuners.tuners_utils import check_target_module_exists
from torch import Tensor

_TEXT_PART = "language_model"
# Text never passes through these, so a LoRA on them changes nothing that we compute.
_OTHER_PART = re.compile(r"\.(visual|vision_tower|audio_tower|multi_modal_projector)\.")


def has_text_part(config: Any) -> bool:
    """Whether this is the configuration of a multimodal model."""
    return config.get_text_config() is not config


def needs_renaming(names: Collection[str], model: Any) -> bool:
    """Whether these are the whole model's names, and `model` is its text part alone."""
    is_whole = any(name.endswith(_TEXT_PART) for name, _ in model.named_modules())
    return not is_whole and any(f".{_TEXT_PART}." in name for name in names)


def with_whole_names(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A text model's adapter, under the names that the whole model has."""
    return {_whole_name(name): tensor for name, tensor in tensors.items()}


def with_text_names(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A whole model's adapter, as far as it acts on the text model and under that one's names."""
    return {
        _text_name(name): tensor for name, tensor in tensors.items() if not _OTHER_PART.search(name)
    }


def retarget(config: Any, model: Any) -> None:
    """Make a `LoraConfig` of the whole model choose the same layers in its text model."""
    if config.target_modules and config.target_modules != "all-linear":
        names = (name for name, _ in model.named_modules())
        config.target_modules = {
            name for name in names if check_target_module_exists(config, _whole_name(name))
        }
        config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
    for option in ("rank_pattern", "alpha_pattern"):
        patterns = getattr(config, option) or {}
        setattr(config, option, {_text_name(key): value for key, value in patterns.items()})
    for option in ("modules_to_save", "target_parameters"):
        listed = getattr(config, option)
        if listed:
            setattr(config, option, [_text_name(name) for name in listed])


def _whole_name(name: str) -> str:
    if _TEXT_PART in name:
        return name
    return re.sub(r"^(base_model\.model\.)?model\.", rf"\g<0>{_TEXT_PART}.", name)


def _text_name(name: str) -> str:
    # In a pattern, the dot may be escaped.
    return re.sub(rf"(model\\?\.)?{_TEXT_PART}(?=\\?\.)", "model", name)
