"""What this machine has."""

import importlib.metadata
import os

from offtarget.errors import OfftargetError

VLLM_VERSION = "0.32.0"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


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
