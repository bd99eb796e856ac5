"""LoRA adapters in PEFT's layout or Tinker's: made from a seed, loaded strictly, and saved."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import torch
from peft.utils import transformers_weight_conversion as conversion
from torch import Tensor, nn

from offtarget import seeds
from offtarget.errors import OfftargetError, first_line
from offtarget.policy.lora import tinker
from offtarget.policy.structure import projections
from offtarget.policy.tensors import check_tensors, read_tensors, write_tensors
from offtarget.records import files
from offtarget.settings import Settings

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."

# They make an adapter more than a change of the weights.
_UNSUPPORTED = ("alora_invocation_tokens", "layer_replication", "arrow_config")


def stored(model: Any) -> dict[str, Tensor]:
    """What the model's weights file holds, under the names that it has there."""
    named = getattr(model, "adapter_tensors", {})
    known = set(named.values())
    return named | {
        (PREFIX + name).replace(".default.", "."): own
        for name, own in model.named_parameters()
        if own.requires_grad and own not in known
    }


def trainable(model: nn.Module) -> dict[str, Tensor]:
    """The parameters that training changes, each once, under the names that their file uses."""
    names = {own: name for name, own in reversed(stored(model).items())}
    return {names[own]: own for own in model.parameters() if own.requires_grad}


def add_adapter(model: Any, settings: Settings, seed: int) -> None:
    """A fresh LoRA on every projection that its layout covers, drawn from `seed` alone."""
    as_tinker = settings.lora_layout == "tinker"
    layers, experts = (sorted(tinker.TARGETS), []) if as_tinker else projections(model)
    config = peft.LoraConfig(
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        target_modules=layers,
        target_parameters=experts or None,
    )
    with _through_peft("PEFT cannot give this model a LoRA"):
        _inject(model, config, as_tinker)
    for name, parameter in trainable(model).items():
        if ".lora_A." in name:
            # PEFT's own distribution, but not drawn from the global stream.
            bound = parameter.shape[1] ** -0.5
            draw = seeds.generator(seed, "lora", name).uniform(-bound, bound, parameter.shape)
            parameter.data.copy_(torch.from_numpy(draw))


def load_adapter(model: Any, folder: Path) -> None:
    """Give a bare model the adapter in `folder`, with that adapter's own rank and targets."""
    tensors = inject_from(model, folder)
    own = {
        k.replace(tinker.TINKER_HEAD, tinker.HEAD).removeprefix(PREFIX): v
        for k, v in tensors.items()
    }
    with _through_peft(f"{folder} does not fit the model"):
        report: Any = peft.set_peft_model_state_dict(model, own)
        if unused := report.unexpected_keys:
            raise ValueError(f"PEFT finds no place for {min(unused)}")


def read_options(folder: Path) -> dict[str, Any]:
    options = files.read_json(folder / CONFIG)
    if not isinstance(options, dict) or options.get("peft_type") != "LORA":
        raise OfftargetError(f"{folder / CONFIG} does not describe a LoRA adapter")
    if option := next(filter(options.get, _UNSUPPORTED), None):
        raise OfftargetError(f"{folder} uses {option}, which is not supported: use another adapter")
    return options


def inject_from(model: Any, folder: Path) -> dict[str, Tensor]:
    """Make room for the adapter in `folder`. Returns its tensors, which fit that room exactly."""
    options, tensors = read_options(folder), read_tensors(folder / WEIGHTS)
    with _through_peft(f"{folder} does not fit the model"):
        config: Any = peft.LoraConfig.from_pretrained(str(folder))
        config.inference_mode = False
        if model.device.type == "meta":
            config.init_lora_weights = True  # Some starts are computed from the base weights.
        if as_tinker := tinker.wrote(tensors, options):
            config.target_modules = tinker.targets(tensors)
        _inject(model, config, as_tinker)
        if stored(model).keys() - tensors and not as_tinker:
            # An earlier transformers gave some modules other names, and each expert its own.
            tensors = conversion.convert_peft_adapter_state_dict_for_transformers(
                model, config, tensors
            )
    # PEFT also saves the frozen embeddings when an adapter touches them.
    embeddings = nn.ModuleList([model.get_input_embeddings(), model.get_output_embeddings()])
    for name, own in model.named_parameters(remove_duplicate=False):
        if PREFIX + name in tensors and own in set(embeddings.parameters()):
            model.adapter_tensors[PREFIX + name] = own
    check_tensors(tensors, stored(model), folder / WEIGHTS)
    return tensors


@contextlib.contextmanager
def _through_peft(fault: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            quiet = ".*(fan_in_fan_out|tie_word_embeddings|tied|Unsupported layer type)"
            warnings.filterwarnings("ignore", message=quiet)
            yield
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError, ImportError) as error:
        raise OfftargetError(f"{fault}: {first_line(error)}") from error


def _inject(model: Any, config: Any, as_tinker: bool) -> None:
    if hasattr(model, "peft_config"):
        raise OfftargetError("the model has an adapter already: load the base model again")
    if as_tinker:
        tinker.split(model)
    config.task_type = "CAUSAL_LM"
    peft.inject_adapter_in_model(config, model).eval()
    for name, parameter in model.named_parameters():
        if ".lora_" in name:
            parameter.data = parameter.data.float()  # bf16 would round a small update away.
    own = model.state_dict(keep_vars=True)
    named = peft.get_peft_model_state_dict(model, own, save_embedding_layers=False)
    head = tinker.TINKER_HEAD if as_tinker else tinker.HEAD
    model.adapter_tensors = {(PREFIX + k).replace(tinker.HEAD, head): v for k, v in named.items()}


def read_weights(model: nn.Module, folder: Path) -> dict[str, Tensor]:
    """What training changes, from a folder that `save_weights` wrote."""
    path = folder / _weights_file(model)
    check_tensors(found := read_tensors(path), stored(model), path)
    return {name: found[name].to(parameter) for name, parameter in trainable(model).items()}


def load_weights(model: nn.Module, folder: Path) -> None:
    weights = read_weights(model, folder)
    for name, parameter in trainable(model).items():
        parameter.data.copy_(weights[name])


def save_weights(model: Any, folder: Path) -> None:
    """Write an adapter in its own layout, or a miniature's every weight."""
    write_tensors(folder / _weights_file(model), stored(model))
    if hasattr(model, "peft_config"):
        targets = {"target_modules": tinker.EVERYTHING} if tinker.is_split(model) else {}
        write_config(model.peft_config["default"], folder, **targets)


def write_config(config: Any, folder: Path, **changes: Any) -> None:
    # PEFT would write its sets in an order that changes between processes.
    plain = {k: sorted(v) if isinstance(v, set) else v for k, v in config.to_dict().items()}
    files.write_json(folder / CONFIG, plain | {"inference_mode": True} | changes)


def _weights_file(model: nn.Module) -> str:
    return WEIGHTS if hasattr(model, "peft_config") else "weights.safetensors"
