"""What this machine has."""

import importlib.metadata
import os
import shutil
import subprocess

from offtarget.errors import OfftargetError

VLLM_VERSION = "0.32.0"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def gpus() -> list[str]:
    """The GPUs that this process may use, as `CUDA_VISIBLE_DEVICES` names them."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        found = subprocess.run(query, capture_output=True, text=True, check=False)
        listed = "" if found.returncode else found.stdout
    return (listed or "").replace(",", " ").split()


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
