"""What this machine has."""

import functools
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from offtarget.errors import OfftargetError

VLLM_VERSION = "0.32.0"
# The sum fails where the driver is too old, or torch has no kernels for the card.
_PROBE = """import torch
torch.ones(1, device="cuda").sum().item()
print([torch.cuda.mem_get_info(card)[0] for card in range(torch.cuda.device_count())])"""


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def gpus() -> list[str]:
    """The GPUs that this process may use, as `CUDA_VISIBLE_DEVICES` names them."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        found = subprocess.run(query, capture_output=True, text=True, check=False)
        listed = "" if found.returncode else found.stdout
    return [name for name in (listed or "").replace(",", " ").split() if name != "-1"]


def has_amd_gpu() -> bool:
    """ROCm's torch also calls its device cuda, and `nvidia-smi` does not list it."""
    return Path("/dev/kfd").exists()


@functools.cache
def free_gpu_bytes(names: tuple[str, ...]) -> list[int]:
    """The free memory of each of these GPUs. The list is empty if torch cannot compute on them.

    Another process asks, so that this one neither imports torch nor holds memory on a GPU.
    """
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(names)}
    asked = subprocess.run(
        [sys.executable, "-Pc", _PROBE], capture_output=True, env=environment, check=False
    )
    return [] if asked.returncode else json.loads(asked.stdout.splitlines()[-1])


def free_host_bytes() -> int:
    """What the machine has free, or its container's limit if that is less."""
    limit = Path("/sys/fs/cgroup/memory.max")
    allowed = limit.read_text().strip() if limit.exists() else "max"
    free = psutil.virtual_memory().available
    return min(free, int(allowed)) if allowed.isdigit() else free


def check_vllm() -> None:
    try:
        found = importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        raise OfftargetError(
            "sampler=vllm needs vLLM: install offtarget's vllm extra, or set sampler=torch"
        ) from None
    if found.partition("+")[0] != VLLM_VERSION:
        raise OfftargetError(
            f"vLLM {found} is not supported: install vllm=={VLLM_VERSION}, or set sampler=torch"
        )
