"""The settings that every study shares, and how a user's values become typed ones.

A stage's key holds only the settings that differ from the defaults, so that a new setting
does not orphan stored runs. For the same reason a released default never changes.
"""

import contextlib
import dataclasses
import math
import os
import re
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from offtarget import addresses
from offtarget.errors import OfftargetError, unknown

MINIATURE, GENERATED = "miniature", "generated"
THINK_OPEN, THINK_CLOSE = "<think>", "</think>"


def bounded(default: Any, low: float = 0, high: float = math.inf, *, keyed: bool = True) -> Any:
    """A numeric setting that must lie from `low` to `high`, both included.

    One that is not `keyed` only lays out the work: every stage is handed it, and no key holds it.
    """
    return field(default=default, metadata={"range": (low, high), "keyed": keyed})


def unkeyed(default: Any) -> Any:
    return field(default=default, metadata={"keyed": False})


def source(
    default: str,
    kind: Literal["model", "adapter", "file"],
    unless: str = "",
    read: Callable[[Path], object] | None = None,
    *,
    keyed: bool = True,
) -> Any:
    """A setting that names something to download or open, `unless` it matches that pattern.

    Keys hold its content and not its name: for a file, what `read` makes of it.
    """
    metadata = {"source": kind, "unless": unless, "read": read, "keyed": keyed}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A model, and how it is sampled and trained. The manual describes each field."""

    model: str = source(MINIATURE, "model", unless=MINIATURE)
    revision: str = ""
    device: Literal["cpu", "cuda"] = "cpu"
    dtype: Literal["float32", "bfloat16"] = "float32"
    fast_path: bool = True
    threads: int = bounded(1, 1)
    shipped: bool = True

    temperature: float = bounded(0.7, 1e-3)
    top_p: float = bounded(0.95, 1e-3, 1)
    max_prompt_tokens: int = bounded(1536, 1)
    max_answer_tokens: int = bounded(1536, 1)
    think_budget: int = bounded(0)
    think_cue: str = "The answer is"
    sample_batch: int = bounded(256, 1, keyed=False)
    sampler: Literal["torch", "vllm"] = "torch"
    vllm_memory: float = bounded(0.35, 0.01, 0.95, keyed=False)

    lora_rank: int = bounded(32, 1)
    lora_alpha: int = bounded(32, 1)
    lora_layout: Literal["peft", "tinker"] = "peft"

    steps: int = bounded(200, 1)
    extend: tuple[int, ...] = ()
    prompts_per_step: int = bounded(16, 1)
    answers_per_prompt: int = bounded(16, 2)
    learning_rate: float = bounded(7e-5)
    schedule: Literal["cosine", "constant"] = "cosine"
    warmup_steps: int = bounded(10)
    adam_beta2: float = bounded(0.99, 0, 0.999999)
    weight_decay: float = bounded(0.1)
    max_grad_norm: float = bounded(1.0)
    kl_weight: float = bounded(0.001)
    advantage: Literal["standardised", "centred"] = "standardised"
    loss: Literal["token_mean", "token_sum"] = "token_mean"
    micro_batch: int = bounded(64, 1, keyed=False)
    gradient_checkpointing: bool = unkeyed(False)
    checkpoint_every: int = bounded(10, 1, keyed=False)
    eval_steps: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        for entry in dataclasses.fields(self):
            value = convert(entry.name, getattr(self, entry.name), entry.type)
            low, high = entry.metadata.get("range", (None, None))
            if low is not None and not low <= value <= high:
                allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                raise OfftargetError(f"{entry.name} must be {allowed}, not {value}")
            if "source" in entry.metadata and not re.fullmatch(entry.metadata["unless"], value):
                value = addresses.public(value)
            object.__setattr__(self, entry.name, value)
        if any(not 1 <= step <= self.steps for step in self.eval_steps):
            raise OfftargetError(f"eval_steps must lie from 1 to steps ({self.steps})")

    @classmethod
    def names(cls) -> list[str]:
        return [entry.name for entry in dataclasses.fields(cls)]

    def updated(self, changes: Mapping[str, Any]) -> Self:
        for name in changes:
            if name not in self.names():
                raise unknown("setting", name, self.names())
        return dataclasses.replace(self, **changes)

    def typed(self, values: Mapping[str, Any]) -> dict[str, Any]:
        kinds = {entry.name: entry.type for entry in dataclasses.fields(self)}
        return {name: convert(name, value, kinds[name]) for name, value in values.items()}

    def differences(self, other: Self | None = None) -> dict[str, Any]:
        """The values that differ from `other`'s, or from the defaults."""
        theirs = dataclasses.asdict(other or type(self)())
        return {k: v for k, v in dataclasses.asdict(self).items() if v != theirs[k]}

    def closing(self, prompt: str, written: str) -> str:
        """What is inserted into an answer at its think budget, if it is still reasoning."""
        return "" if THINK_CLOSE in written else f"\n{THINK_CLOSE}\n\n{self.think_cue}"

    def evaluated_steps(self) -> list[int]:
        """`eval_steps`, or else half and three quarters of the run; and always the last step."""
        chosen = self.eval_steps or (self.steps // 2, self.steps * 3 // 4)
        return sorted({*chosen, self.steps} - {0})


def convert(name: str, value: Any, kind: Any) -> Any:
    """`value` as a `kind`, whether it came typed, as text, or as papermill's guess at a type."""
    if typing.get_origin(kind) is Literal:
        if value not in typing.get_args(kind):
            raise unknown(name, value, typing.get_args(kind))
        return value
    if typing.get_origin(kind) is tuple:
        return tuple(whole_numbers(name, value))
    if kind is str:
        if isinstance(value, str | os.PathLike):
            return os.fspath(value)
        raise OfftargetError(
            f"{name} must be text, not {value!r}: quote it, or give it to papermill with -r"
        )
    if kind is bool:
        if str(value).lower() in ("true", "false"):
            return str(value).lower() == "true"
        raise OfftargetError(f"{name} must be true or false, not {value!r}")
    # Going through text refuses True as 1 and 2.5 as 2.
    with contextlib.suppress(ValueError, OverflowError):
        if math.isfinite(number := kind(str(value))):
            return number
    wanted = "a whole number" if kind is int else "a number"
    raise OfftargetError(f"{name} must be {wanted}, not {value!r}")


def whole_numbers(name: str, value: Any) -> list[int]:
    """Read `1,2,7-9`, `[1, 2]`, a list or a single number, in order and without repeats."""
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    numbers: list[int] = []
    for part in filter(str.strip, text.strip(" []()").split(",")):
        match = re.fullmatch(r"\s*(\d{1,18})\s*(?:-\s*(\d{1,18})\s*)?", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not 0 < len(span) <= 10_000:
            raise OfftargetError(
                f"{name} must look like 1,2,7-9, with at most 18 digits each, not {value!r}"
            )
        numbers += span
    return list(dict.fromkeys(numbers))
