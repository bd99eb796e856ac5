"""LoRA adapters in PEFT's layout: made from a seed, loaded strictly, and saved."""

import warnings
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from offtarget import seeds
from offtarget.errors import OfftargetError, first_line
from offtarget.policy.tensors import check_tensors, read_tensors, write_tensors
from offtarget.records import files

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."


def trainable(model: nn.Module) -> dict[str, Tensor]:
    """The parameters that training changes, under the names that their file uses."""
    return {
        _PREFIX + name.replace(".default.", "."): parameter
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }


def add_adapter(model: Any, rank: int, alpha: int, seed: int) -> None:
    """A fresh LoRA on every projection in the blocks. Its start depends on `seed` alone."""
    targets = {
        name.rpartition(".")[2]
        for name, module in model.base_model.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
    }
    _inject(model, peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=sorted(targets)))
    for name, parameter in trainable(model).items():
        if ".lora_A." in name:
            # PEFT's own distribution, but not drawn from the global stream.
            bound = parameter.shape[1] ** -0.5
            draw = seeds.generator(seed, "lora", name).uniform(-bound, bound, parameter.shape)
            parameter.data.copy_(torch.from_numpy(draw))


def load_adapter(model: Any, folder: Path) -> None:
    """Give a bare model the adapter in `folder`, with that adapter's own rank and targets."""
    stored = files.read_json(folder / CONFIG)
    if not isinstance(stored, dict) or stored.get("peft_type") != "LORA":
        raise OfftargetError(f"{folder / CONFIG} does not describe a LoRA adapter")
    try:
        config: Any = peft.LoraConfig.from_pretrained(str(folder))
        config.inference_mode = False
        _inject(model, config)
    except (ValueError, TypeError) as error:
        raise OfftargetError(f"{folder} does not fit the model: {first_line(error)}") from error
    load_weights(model, folder)


def _inject(model: Any, config: Any) -> None:
    if hasattr(model, "peft_config"):
        raise OfftargetError("the model has an adapter already: load the base model again")
    config.task_type = "CAUSAL_LM"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*(fan_in_fan_out|tie_word_embeddings)")
        peft.inject_adapter_in_model(config, model)
    for module in model.modules():
        if isinstance(module, LoraLayer):
            # bf16 would round a small update away.
            module.lora_A.float()
            module.lora_B.float()
    model.eval()


def read_weights(model: nn.Module, folder: Path) -> dict[str, Tensor]:
    path = folder / _weights_file(model)
    found, wanted = read_tensors(path), trainable(model)
    check_tensors(found, wanted, path)
    return {name: found[name].to(parameter) for name, parameter in wanted.items()}


def load_weights(model: nn.Module, folder: Path) -> None:
    weights = read_weights(model, folder)
    for name, parameter in trainable(model).items():
        parameter.data.copy_(weights[name])


def save_weights(model: Any, folder: Path) -> None:
    """Write what training changes: an adapter for stock PEFT, or a miniature's every weight."""
    write_tensors(folder / _weights_file(model), trainable(model))
    if hasattr(model, "peft_config"):
        config = model.peft_config["default"].to_dict() | {"inference_mode": True}
        files.write_json(
            folder / CONFIG, {k: sorted(v) if isinstance(v, set) else v for k, v in config.items()}
        )


def _weights_file(model: nn.Module) -> str:
    return WEIGHTS if hasattr(model, "peft_config") else "weights.safetensors"
