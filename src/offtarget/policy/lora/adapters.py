"""LoRA adapters in PEFT's layout or Tinker's: made from a seed, loaded strictly, and saved."""

import contextlib
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import peft
import torch
from peft.utils import transformers_weight_conversion as conversion
from torch import Tensor, nn

from offtarget import seeds
from offtarget.errors import OfftargetError, first_line
from offtarget.policy.lora import multimodal, tinker
from offtarget.policy.lora.snapshot import Snapshot
from offtarget.policy.structure import projections
from offtarget.policy.tensors import check_tensors, read_tensors, write_tensors
from offtarget.records import files
from offtarget.settings import Settings

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."

# They make an adapter more than a change of the weights.
_UNSUPPORTED = ("alora_invocation_tokens", "layer_replication", "arrow_config")
# Values of `init_lora_weights` that leave the base weights alone.
_PLAIN_STARTS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
# These change the base weights, by an exact decomposition that PEFT repeats on loading. Any other
# start changed them at random, from data or by quantising, which cannot be repeated.
_REPEATABLE_STARTS = ("pissa", "olora")


def stored(model: Any) -> dict[str, Tensor]:
    """What the model's weights file holds, under the names that it has there."""
    named = getattr(model, "adapter_tensors", {})
    known = set(named.values())
    return named | {
        (PREFIX + name).replace(".default.", "."): parameter
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and parameter not in known
    }


def trainable(model: nn.Module) -> dict[str, Tensor]:
    """The parameters that training changes, each once, under the names that their file uses."""
    names = {tensor: name for name, tensor in reversed(stored(model).items())}
    return {names[each]: each for each in model.parameters() if each.requires_grad}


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


def load_adapter(model: Any, folder: Path, snapshot: Snapshot) -> None:
    """Give a bare model the adapter in `folder`, with that adapter's rank and targets.

    `snapshot` is given a copy of each base weight that the adapter changes.
    """
    if changes_base(read_options(folder)):
        snapshot.keep(model.parameters())
    tensors = inject_from(model, folder)
    snapshot.keep(stored(model).values())
    state = {
        name.replace(tinker.TINKER_HEAD, tinker.HEAD).removeprefix(PREFIX): tensor
        for name, tensor in tensors.items()
    }
    with _through_peft(f"{folder} does not fit the model"):
        report: Any = peft.set_peft_model_state_dict(model, state)
        if report.unexpected_keys:
            raise ValueError(f"PEFT finds no place for {min(report.unexpected_keys)}")


def read_options(folder: Path) -> dict[str, Any]:
    """An adapter's configuration, if it is of a kind that can be loaded."""
    options = files.read_json(folder / CONFIG)
    if not isinstance(options, dict) or options.get("peft_type") != "LORA":
        raise OfftargetError(f"{folder / CONFIG} does not describe a LoRA adapter")
    for option in _UNSUPPORTED:
        if options.get(option):
            raise OfftargetError(
                f"{folder} uses {option}, which is not supported: use another adapter"
            )
    if _start(options) not in (*_PLAIN_STARTS, *_REPEATABLE_STARTS):
        raise OfftargetError(
            f"{folder} began with init_lora_weights={_start(options)}, which changed the base "
            "weights in a way that cannot be repeated: convert it to a plain LoRA with PEFT's "
            "save_pretrained(..., path_initial_model_for_weight_conversion=...), or merge it "
            "into the model that it was trained on"
        )
    return options


def changes_base(options: Mapping[str, Any]) -> bool:
    """Whether PEFT takes a part out of the base weights when it makes room for this adapter."""
    return _start(options) in _REPEATABLE_STARTS or bool(options.get("kasa_config"))


def _start(options: Mapping[str, Any]) -> str:
    """How the adapter was initialised."""
    return str(options.get("init_lora_weights")).lower()


def inject_from(model: Any, folder: Path) -> dict[str, Tensor]:
    """Make room for the adapter in `folder`. Returns its tensors, which fit that room exactly."""
    options, tensors = read_options(folder), read_tensors(folder / WEIGHTS)
    with _through_peft(f"{folder} does not fit the model"):
        config: Any = peft.LoraConfig.from_pretrained(str(folder))
        config.inference_mode = False
        if model.device.type == "meta":
            config.init_lora_weights = True  # Some starts are computed from the base weights.
        if multimodal.needs_renaming(tensors, model):
            tensors = multimodal.with_text_names(tensors)
            multimodal.retarget(config, model)
        as_tinker = tinker.wrote(tensors, options)
        if as_tinker:
            tensors = tinker.with_exported_names(tensors)
            config.target_modules = tinker.targets(tensors)
        _inject(model, config, as_tinker)
        if stored(model).keys() - tensors and not as_tinker:
            # An earlier transformers gave some modules other names, and each expert its own.
            tensors = conversion.convert_peft_adapter_state_dict_for_transformers(
                model, config, tensors
            )
    # PEFT also saves the frozen embeddings when an adapter touches them.
    embeddings = nn.ModuleList([model.get_input_embeddings(), model.get_output_embeddings()])
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if PREFIX + name in tensors and parameter in set(embeddings.parameters()):
            model.adapter_tensors[PREFIX + name] = parameter
    difference = _size_difference(tensors, stored(model))
    if difference:
        named = options.get("base_model_name_or_path") or "the model that it was trained on"
        raise OfftargetError(
            f"{folder} is an adapter for another size of model ({difference}): set model to {named}"
        )
    check_tensors(tensors, stored(model), folder / WEIGHTS)
    return tensors


def _size_difference(found: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> str:
    """How an adapter's model differs from this one, where one damaged tensor cannot explain it."""
    theirs, ours = _block_numbers(found), _block_numbers(wanted)
    if theirs and theirs != ours and all(each == set(range(len(each))) for each in (theirs, ours)):
        return f"it has {len(theirs)} blocks, and the model has {len(ours)}"
    # A is [rank, inputs] and B is [outputs, rank].
    widths = [
        (found[name].shape[axis], tensor.shape[axis])
        for name, tensor in wanted.items()
        for half, axis in ((".lora_A.", 1), (".lora_B.", 0))
        if half in name and name in found and found[name].ndim == tensor.ndim == 2
    ]
    differing = [pair for pair in widths if pair[0] != pair[1]]
    if len(differing) > 1:
        return "it has a width of {} where the model has {}".format(*differing[0])
    return ""


def _block_numbers(names: Collection[str]) -> set[int]:
    matches = (re.search(r"\.(\d+)\.", name) for name in names)
    return {int(match[1]) for match in matches if match}


@contextlib.contextmanager
def _through_peft(fault: str) -> Iterator[None]:
    """Quiet PEFT's warnings about what we handle, and turn its errors into one line."""
    try:
        with warnings.catch_warnings():
            quiet = ".*(fan_in_fan_out|tie_word_embeddings|tied|Unsupported layer type)"
            warnings.filterwarnings("ignore", message=quiet)
            yield
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError, ImportError) as error:
        raise OfftargetError(f"{fault}: {first_line(error)}") from error


def _inject(model: Any, config: Any, as_tinker: bool) -> None:
    """Add the LoRA layers, and note their tensors' names in `model.adapter_tensors`."""
    if as_tinker:
        tinker.split(model)
    config.task_type = "CAUSAL_LM"
    peft.inject_adapter_in_model(config, model).eval()
    if as_tinker:
        tinker.join(model)
    for name, parameter in model.named_parameters():
        if ".lora_" in name:
            parameter.data = parameter.data.float()  # bf16 would round a small update away.
    state = model.state_dict(keep_vars=True)
    named = peft.get_peft_model_state_dict(model, state, save_embedding_layers=False)
    head = tinker.TINKER_HEAD if as_tinker else tinker.HEAD
    model.adapter_tensors = {(PREFIX + k).replace(tinker.HEAD, head): v for k, v in named.items()}


def read_weights(model: nn.Module, folder: Path) -> dict[str, Tensor]:
    """What training changes, from a folder that `save_weights` wrote."""
    path = folder / _weights_file(model)
    found = read_tensors(path)
    check_tensors(found, stored(model), path)
    return {name: found[name].to(parameter) for name, parameter in trainable(model).items()}


def load_weights(model: nn.Module, folder: Path) -> None:
    """Overwrite what training changes, from a folder that `save_weights` wrote."""
    weights = read_weights(model, folder)
    for name, parameter in trainable(model).items():
        parameter.data.copy_(weights[name])


def save_weights(model: Any, folder: Path) -> None:
    """Write an adapter in the layout that it came in, or a miniature's every weight."""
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
