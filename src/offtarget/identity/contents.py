"""What stands for a file, an array, a table or a loaded model. Nothing here imports torch."""

import hashlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from offtarget.errors import OfftargetError
from offtarget.records import files

_SAMPLED_WEIGHTS = 1 << 16


def is_a(value: object, module: str, name: str) -> bool:
    """`isinstance`, for a library that need not have been imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def of_bytes(content: Any) -> str:
    return hashlib.sha256(content).hexdigest()


def of_path(path: Path) -> object:
    """A file's bytes, or the names and bytes of the files under a folder."""
    try:
        if path.is_file():
            return files.hash_file(path)
        inside = (each for each in path.rglob("*") if each.is_file())
        return {each.relative_to(path).as_posix(): files.hash_file(each) for each in inside}
    except OSError as error:
        raise OfftargetError(f"cannot read {error.filename}: {error.strerror}") from error


def of_array(array: np.ndarray) -> object:
    return [str(array.dtype), array.shape, of_bytes(array.tobytes())]


def of_tensor(tensor: Any) -> object:
    """The same on any device."""
    kind = [str(tensor.dtype), list(tensor.shape)]
    if tensor.is_meta or not tensor.numel():
        return kind
    flat = tensor.detach().to_dense().reshape(-1).cpu().contiguous()
    return [*kind, of_bytes(flat.view(sys.modules["torch"].uint8).numpy())]


def of_weights(tensors: Mapping[str, Any]) -> object:
    """Evenly spaced weights of each tensor, since a loaded model is large and is hashed often."""
    found = {}
    for name, tensor in tensors.items():
        if is_a(tensor, "torch", "Tensor"):
            stride = tensor.numel() // _SAMPLED_WEIGHTS | 1  # Odd, so as to meet every column.
            found[name] = [list(tensor.shape), of_tensor(tensor.reshape(-1)[::stride].clone())]
    return found
