"""LoRA adapters in PEFT's layout or Tinker's: made from a seed, loaded strictly, and saved."""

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
from offtarget.policy import tinker
from offtarget.policy.tensors import check_tensors, read_tensors, write_tensors
from offtarget.records import files
from offtarget.settings import Settings

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."


def trainable(model: nn.Module) -> dict[str, Tensor]:
    """The parameters that training changes, under the names that their file uses."""
    head = tinker.TINKER_HEAD if tinker.is_split(model) else tinker.HEAD
    return {
        (PREFIX + name).replace(".default.", ".").replace(tinker.HEAD, head): parameter
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }


def add_adapter(model: Any, settings: Settings, seed: int) -> None:
    """A fresh LoRA on every projection that its layout covers, drawn from `seed` alone."""
    targets = {
        name.rpartition(".")[2]
        for name, module in model.base_model.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
    }
    as_tinker = settings.lora_layout == "tinker"
    config = peft.LoraConfig(
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        target_modules=sorted(tinker.TARGETS if as_tinker else targets),
    )
    _inject(model, config, as_tinker)
    for name, parameter in trainable(model).items():
        if ".lora_A." in name:
            # PEFT's own distribution, but not drawn from the global stream.
            bound = parameter.shape[1] ** -0.5
            draw = seeds.generator(seed, "lora", name).uniform(-bound, bound, parameter.shape)
            parameter.data.copy_(torch.from_numpy(draw))


def load_adapter(model: Any, folder: Path) -> None:
    """Give a bare model the adapter in `folder`, with that adapter's own rank and targets."""
    inject_from(model, folder)
    load_weights(model, folder)


def inject_from(model: Any, folder: Path) -> Any:
    """Make room for the adapter in `folder`, without its weights. Returns its configuration."""
    stored = files.read_json(folder / CONFIG)
    if not isinstance(stored, dict) or stored.get("peft_type") != "LORA":
        raise OfftargetError(f"{folder / CONFIG} does not describe a LoRA adapter")
    names = list(read_tensors(folder / WEIGHTS))
    try:
        config: Any = peft.LoraConfig.from_pretrained(str(folder))
        config.inference_mode = False
        if as_tinker := tinker.wrote(names, stored):
            config.target_modules = tinker.targets(names)
        _inject(model, config, as_tinker)
    except (ValueError, TypeError) as error:
        raise OfftargetError(f"{folder} does not fit the model: {first_line(error)}") from error
    return config


def _inject(model: Any, config: Any, as_tinker: bool) -> None:
    if hasattr(model, "peft_config"):
        raise OfftargetError("the model has an adapter already: load the base model again")
    if as_tinker:
        tinker.split(model)
    config.task_type = "CAUSAL_LM"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*(fan_in_fan_out|tie_word_embeddings|tied)")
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
    """Write what training changes: an adapter in its own layout, or a miniature's every weight."""
    write_tensors(folder / _weights_file(model), trainable(model))
    if hasattr(model, "peft_config"):
        targets = {"target_modules": tinker.EVERYTHING} if tinker.is_split(model) else {}
        write_config(model.peft_config["default"], folder, **targets)


def write_config(config: Any, folder: Path, **changes: Any) -> None:
    # PEFT would write its sets in an order that changes between processes.
    plain = {k: sorted(v) if isinstance(v, set) else v for k, v in config.to_dict().items()}
    files.write_json(folder / CONFIG, plain | {"inference_mode": True} | changes)


def _weights_file(model: nn.Module) -> str:
    return WEIGHTS if hasattr(model, "peft_config") else "weights.safetensors"
