"""Tensor files. Only safetensors is read, and a set of tensors must match exactly."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from offtarget.errors import OfftargetError, first_line
from offtarget.records import files, folders


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            version = (file.metadata() or {}).get("offtarget_format", "1")
            if not version.isdigit() or int(version) > folders.FORMAT:
                raise OfftargetError(f"{path} has format {version}: upgrade offtarget to read it")
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, safetensors.SafetensorError) as error:
        raise OfftargetError(f"cannot read {path} as safetensors: {first_line(error)}") from error


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    # Copies, because safetensors refuses one tensor under two names.
    plain = {
        name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()
    }
    # One entry only: safetensors writes several in an order that changes between processes.
    metadata = {"offtarget_format": str(folders.FORMAT)}
    files.write_bytes(path, safetensors.torch.save(plain, metadata))


def on_device(values: Any, device: torch.device) -> Tensor:
    tensor = torch.tensor(values)
    # From pinned memory, a copy does not wait for what the GPU has yet to do.
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def check_tensors(found: Mapping[str, Tensor], wanted: Mapping[str, Tensor], source: Path) -> None:
    """Name a tensor that is missing, extra, misshapen or not finite."""
    faults = []
    for fault, names in (("lacks", wanted.keys() - found), ("has extra", found.keys() - wanted)):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            faults.append(f"{fault} {min(names)}{more}")
    if faults:
        raise OfftargetError(f"{source} does not fit the model: it {', and '.join(faults)}")
    for name, tensor in wanted.items():
        if found[name].shape != tensor.shape:
            raise OfftargetError(
                f"{source} does not fit the model: {name} has shape {list(found[name].shape)}, "
                f"not {list(tensor.shape)}"
            )
        if not found[name].isfinite().all():
            raise OfftargetError(f"{source} is damaged: {name} holds NaN or infinity")
