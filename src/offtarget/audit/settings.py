"""How an audit samples. Its defaults follow from the machine and from the audited run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from offtarget import machine
from offtarget.errors import unknown
from offtarget.records.files import Row
from offtarget.settings import Settings, bounded

# These shape the answers. The others that a user may set only lay out the work.
SHAPING = (
    "eval_answers",
    "eval_seed",
    "max_answer_tokens",
    "max_prompt_tokens",
    "temperature",
    "top_p",
    "thinking",
    "think_budget",
    "think_cue",
    "device",
    "dtype",
    "fast_path",
)
NAMES = (*SHAPING, "threads", "sample_batch")
_ON_A_CPU = {"dtype": "float32", "eval_answers": 1, "max_answer_tokens": 64}
_ON_A_GPU = {"dtype": "bfloat16", "eval_answers": 8, "max_answer_tokens": 512}
# A small model's step is too short to keep more busy.
_MOST_THREADS = 8


@dataclass(frozen=True, kw_only=True)
class AuditSettings(Settings):
    """How checkpoints are sampled. The manual's page on audits describes each field."""

    eval_answers: int = bounded(1, 1)
    eval_seed: int = bounded(0)
    thinking: bool = False


def choose_settings(changes: Mapping[str, Any], trained_with: Row) -> AuditSettings:
    """The defaults with a user's `changes`. `trained_with` holds the settings of a run of ours."""
    for name in changes:
        if name not in NAMES:
            raise unknown("setting", name, NAMES)
    device = changes.get("device") or _best_device()
    defaults: Row = {"device": device, "threads": min(machine.cores(), _MOST_THREADS)}
    defaults |= _ON_A_GPU if device == "cuda" else _ON_A_CPU
    if trained_with.get("think_budget"):
        reasoning = ("think_budget", "think_cue", "max_answer_tokens")
        defaults |= {name: trained_with[name] for name in reasoning if name in trained_with}
        defaults["thinking"] = True
    return AuditSettings().updated(defaults | dict(changes))


def _best_device() -> str:
    """As in a build: the GPU, if there is one that torch can compute on."""
    cards = tuple(machine.gpus())
    return "cuda" if cards and machine.free_gpu_bytes(cards) else "cpu"
