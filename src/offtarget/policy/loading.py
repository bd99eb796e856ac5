"""Loading a base model strictly, and setting up the process that runs it."""

import contextlib
import ctypes
import platform
import threading
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from offtarget.errors import OfftargetError, first_line
from offtarget.settings import Settings

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
# While it loads a model, transformers switches off the tying of weights for every thread.
_LOADING = threading.Lock()


def set_up(settings: Settings) -> None:
    """Set this process's threads, memory and attention kernels for the settings' device."""
    torch.set_num_threads(settings.threads)
    transformers.logging.disable_progress_bar()
    if settings.device == "cpu" and platform.libc_ver()[0] == "glibc":
        # Keep freed memory until the next model, or the kernel would zero it again for every pass.
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
    if settings.device == "cuda":
        if not torch.cuda.is_available():
            check_driver(int((torch.version.cuda or "0").partition(".")[0]), "torch")
            raise OfftargetError("device is cuda but torch finds no GPU: set device=cpu")
        _check_kernels()
        # cuDNN plans afresh for each new shape, and decoding gives it one for every token.
        torch.backends.cuda.enable_cudnn_sdp(False)


def _check_kernels() -> None:
    """Refuse a card that this build of torch has no code for."""
    try:
        torch.ones(1, device="cuda").item()
    except RuntimeError as error:
        if not any(words in str(error) for words in ("no kernel image", "invalid device function")):
            raise
        major, minor = torch.cuda.get_device_capability()
        raise OfftargetError(
            f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name()} "
            f"(sm_{major}{minor}): install a build of torch for that card, or set device=cpu"
        ) from error


def check_driver(needed: int, library: str) -> None:
    """Refuse an NVIDIA driver that is older than the major version of CUDA that `library` needs."""
    version = ctypes.c_int()
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    found = version.value // 1000
    if 0 < found < needed:
        raise OfftargetError(
            f"{library} is built for CUDA {needed}, and the GPU's driver runs only CUDA {found}: "
            f"upgrade the driver, or install a build of {library} for CUDA {found}"
        )


def hardware(settings: Settings) -> str:
    """The name of the GPU or CPU that the settings run on."""
    set_up(settings)
    if settings.device == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return (
        f"{names[0] if names else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"
    )


def load_base(folder: Path, settings: Settings) -> tuple[Any, Any]:
    """The frozen model on its device, and its tokenizer."""
    set_up(settings)
    model, tokenizer = read_model(folder, settings.dtype)
    return model.requires_grad_(False).to(settings.device), tokenizer


def read_model(folder: Path, dtype: str) -> tuple[Any, Any]:
    """A model and its tokenizer. Of a multimodal checkpoint, only the text part is read."""
    if not getattr(read_config(folder), "quantization_config", None):
        return _read_strictly(folder, dtype)
    # transformers turns a few formats, such as gpt-oss's, back into plain weights as it reads them.
    refusal = OfftargetError(
        f"the model in {folder} is quantised: set model to the one that it was made from, "
        "which its adapters also fit"
    )
    try:
        model, tokenizer = _read_strictly(folder, dtype)
    except (OfftargetError, ImportError, RuntimeError, TypeError) as error:
        raise refusal from error
    if getattr(model, "is_quantized", False):
        raise refusal
    return model, tokenizer


def _read_strictly(folder: Path, dtype: str) -> tuple[Any, Any]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # Its table of faults would repeat our one line.
    try:
        with _LOADING:
            loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
                folder,
                dtype=dtype,
                use_safetensors=True,
                trust_remote_code=False,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, SafetensorError) as error:
        raise OfftargetError(f"cannot load the model in {folder}: {first_line(error)}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
    model, report = loaded
    for fault, names in (
        ("lacks", report["missing_keys"]),
        ("has extra", report["unexpected_keys"]),
        ("has the wrong shape for", [name for name, *_ in report["mismatched_keys"]]),
    ):
        if names:
            raise OfftargetError(f"the model in {folder} {fault} {min(names)}")
    return model, tokenizer


def read_config(folder: Path) -> Any:
    try:
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise OfftargetError(f"cannot read the model in {folder}: {first_line(error)}") from error


def without_weights(folder: Path) -> torch.nn.Module:
    """The model on the meta device, where its modules and their shapes are enough."""
    config = read_config(folder)
    try:
        with torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    except ValueError as error:
        raise OfftargetError(f"cannot read the model in {folder}: {first_line(error)}") from error
