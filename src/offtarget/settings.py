"""The settings that every study shares, and how a user's values become typed ones.

A setting's field says what it affects, and nothing else lists that:

- `result`, as most do. The key of each stage that reads it holds its value.
- `rounding` alone. Keys hold it, but what we ship was made on one machine and serves on any.
- `layout` of the work alone. Every stage may read it, no key holds it, and a resume may change it.

pydantic checks and converts each value by its field's type. The classes are plain dataclasses,
since pydantic's own would leave unchecked the fields that a user adds in a plain subclass.
"""

import contextlib
import dataclasses
import functools
import json
import math
import os
import re
import typing
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NoReturn, Self

import pydantic

from offtarget import addresses
from offtarget.errors import OfftargetError, first_line, unknown

MINIATURE, GENERATED = "miniature", "generated"
THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
Effect = Literal["result", "rounding", "layout"]
# From pydantic's messages to ours.
_WORDS = {
    "Input should": "must",
    "a valid integer": "a whole number",
    "a valid number": "a number",
    "a valid string": "text",
    "a valid boolean": "true or false",
    "greater than or equal to": "at least",
    "less than or equal to": "at most",
}


def bounded(default: Any, low: float = 0, high: float = math.inf, *, keyed: bool = True) -> Any:
    """A numeric setting that must lie from `low` to `high`, both included.

    One that is not `keyed` only lays out the work.
    """
    metadata = {"range": (low, high), "effect": "result" if keyed else "layout"}
    return field(default=default, metadata=metadata)


def unkeyed(default: Any) -> Any:
    """A setting that only lays out the work."""
    return field(default=default, metadata={"effect": "layout"})


def rounding(default: Any, low: float | None = None) -> Any:
    """A setting that changes a result by rounding alone."""
    limits = {} if low is None else {"range": (low, math.inf)}
    return field(default=default, metadata={"effect": "rounding", **limits})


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
    effect = "result" if keyed else "layout"
    metadata = {"source": kind, "unless": unless, "read": read, "effect": effect}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A model, and how it is sampled and trained. The manual describes each field."""

    # The stage that was handed these settings, if they are `restricted` to those that it reads.
    reading_stage: ClassVar[str] = ""

    model: str = source(MINIATURE, "model", unless=MINIATURE)
    revision: str = ""
    device: Literal["cpu", "cuda"] = rounding("cpu")
    dtype: Literal["float32", "bfloat16"] = rounding("float32")
    fast_path: bool = rounding(True)
    threads: int = rounding(1, low=1)
    shipped: bool = rounding(True)

    temperature: float = bounded(0.7, 1e-3)
    top_p: float = bounded(0.95, 1e-3, 1)
    max_prompt_tokens: int = bounded(1536, 1)
    max_answer_tokens: int = bounded(1536, 1)
    think_budget: int = bounded(0)
    think_cue: str = "The answer is"
    sample_batch: int = bounded(256, 1, keyed=False)
    sampler: Literal["torch", "vllm"] = rounding("torch")
    vllm_memory: float = bounded(0.0, 0, 0.95, keyed=False)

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
    pass_tokens: int = bounded(0, keyed=False)
    gradient_checkpointing: bool = unkeyed(False)
    checkpoint_every: int = bounded(10, 1, keyed=False)
    eval_steps: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        kinds = self._kinds()
        for entry in dataclasses.fields(self):
            value = convert(entry.name, getattr(self, entry.name), kinds[entry.name])
            if "source" in entry.metadata and not re.fullmatch(entry.metadata["unless"], value):
                value = addresses.public(value)
            object.__setattr__(self, entry.name, value)
        if any(not 1 <= step <= self.steps for step in self.eval_steps):
            raise OfftargetError(f"eval_steps must lie from 1 to steps ({self.steps})")

    @classmethod
    @functools.cache
    def _kinds(cls) -> dict[str, Any]:
        """Each setting's type, with its range."""
        try:
            kinds = typing.get_type_hints(cls, include_extras=True)
        except NameError as error:
            raise OfftargetError(
                f"a setting of {cls.__name__} has a type that its module does not define "
                f"({error}): import that at the top of the file"
            ) from error
        for entry in dataclasses.fields(cls):
            if "range" in entry.metadata:
                low, high = entry.metadata["range"]
                limits = pydantic.Field(ge=low, le=high if high < math.inf else None)
                kinds[entry.name] = Annotated[kinds[entry.name], limits]
        return kinds

    @classmethod
    def names(cls, effect: Effect | None = None) -> list[str]:
        """Of all the settings, or of those with one effect."""
        fields = dataclasses.fields(cls)
        return [f.name for f in fields if effect in (None, f.metadata.get("effect", "result"))]

    def updated(self, changes: Mapping[str, Any]) -> Self:
        for name in changes:
            if name not in self.names():
                raise unknown("setting", name, self.names())
        return dataclasses.replace(self, **changes)

    def typed(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Values for some settings, each converted and checked alone."""
        kinds = self._kinds()
        return {name: convert(name, value, kinds[name]) for name, value in values.items()}

    def differences(self, other: Self) -> dict[str, Any]:
        """The values that differ from `other`'s."""
        theirs = dataclasses.asdict(other)
        return {k: v for k, v in dataclasses.asdict(self).items() if v != theirs[k]}

    def identity(self) -> dict[str, Any]:
        """The value of each setting that can be read and can shape a result."""
        layout = self.names("layout")
        return {name: getattr(self, name) for name in self._readable() if name not in layout}

    def _readable(self) -> list[str]:
        return self.names()

    def restricted(self, names: Collection[str], stage: str) -> Self:
        """As a stage gets them: to read another is an error, since its key would not hold that."""
        whole = self.unrestricted()
        readable = [name for name in self.names() if name in {*names, *self.names("layout")}]
        members: dict[str, Any] = {"reading_stage": stage, "_whole": whole, "_names": readable}
        for name in self.names():
            get = _value_of if name in readable else _refuse
            members[name] = property(functools.partial(get, name))
        return object.__new__(type(type(whole).__name__, (_Restricted, type(whole)), members))

    def unrestricted(self) -> Self:
        """All the settings, even in a stage. Use them only for how the work is laid out."""
        return self

    @property
    def longest(self) -> int:
        """The most tokens in a prompt and its answer. A stage that samples nothing has no such
        limits among its settings, and so gets room for their defaults."""
        limits = "max_prompt_tokens", "max_answer_tokens"
        readable = self._readable()
        return sum(getattr(self if name in readable else Settings, name) for name in limits)

    def closing(self, prompt: str, written: str) -> str:
        """What is inserted into an answer at its think budget, if it is still reasoning."""
        return "" if THINK_CLOSE in written else f"\n{THINK_CLOSE}\n\n{self.think_cue}"

    def evaluated_steps(self) -> list[int]:
        """`eval_steps`, or else half and three quarters of the run; and always the last step."""
        chosen = self.eval_steps or (self.steps // 2, self.steps * 3 // 4)
        return sorted({*chosen, self.steps} - {0})


class _Restricted:
    """Comes before a settings class in the subclass that `Settings.restricted` makes."""

    reading_stage: str
    _whole: Any
    _names: list[str]

    def __repr__(self) -> str:
        values = ", ".join(f"{name}={getattr(self, name)!r}" for name in self._names)
        return f"{type(self).__name__}({values})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Restricted) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return Settings.restricted, (self._whole, self._names, self.reading_stage)

    def _readable(self) -> list[str]:
        return self._names

    def unrestricted(self) -> Any:
        return self._whole

    def updated(self, changes: Mapping[str, Any]) -> Any:
        return self._whole.updated(changes).restricted([*self._names, *changes], self.reading_stage)


def _value_of(name: str, settings: _Restricted) -> Any:
    return getattr(settings.unrestricted(), name)


def _refuse(name: str, settings: _Restricted) -> NoReturn:
    raise OfftargetError(
        f"the stage {settings.reading_stage} uses the setting {name}, which its key does not "
        "hold: add that to the stage's `reads`"
    )


def convert(name: str, value: Any, kind: Any) -> Any:
    """`value` as a `kind`, whether it came typed, as text, or as papermill's guess at a type."""
    bare = typing.get_args(kind)[0] if typing.get_origin(kind) is Annotated else kind
    if bare == tuple[int, ...]:
        return tuple(whole_numbers(name, value))
    if typing.get_origin(bare) is Literal and value not in typing.get_args(bare):
        raise unknown(name, value, map(str, typing.get_args(bare)))
    if isinstance(value, bool) and bare in (int, float):
        raise OfftargetError(f"{name} must be a number, not {value!r}")
    try:
        converted = _validated(os.fspath(value) if isinstance(value, os.PathLike) else value, kind)
        json.dumps(converted)
    except pydantic.ValidationError as error:
        demand = error.errors()[0]["msg"].partition(", unable")[0].partition(", got")[0]
        for theirs, ours in _WORDS.items():
            demand = demand.replace(theirs, ours)
        fix = ": quote it, or give it to papermill with -r" if bare is str else ""
        raise OfftargetError(f"{name} {demand}, not {value!r}{fix}") from error
    except (pydantic.PydanticUserError, TypeError) as error:
        raise OfftargetError(
            f"{name} has a type that a run's record cannot hold ({first_line(error)[:80]}): "
            "use numbers, text, true or false, None, and lists or dictionaries of those"
        ) from error
    return converted


def _validated(value: Any, kind: Any) -> Any:
    try:
        return _validator(kind).validate_python(value)
    except pydantic.ValidationError:
        # From a command line, a list or None comes as text.
        for text in _as_json(value) if isinstance(value, str) else ():
            with contextlib.suppress(pydantic.ValidationError):
                return _validator(kind).validate_json(text, strict=text == value or None)
        raise


def _as_json(text: str) -> list[str]:
    """What text may mean: `["a", "b"]` as it is, `None`, or the list `a,b`."""
    if text.lower() == "none":
        return ["null"]
    return [text, json.dumps([part.strip() for part in text.strip("[]").split(",")])]


@functools.cache
def _validator(kind: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(kind, config=pydantic.ConfigDict(allow_inf_nan=False))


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
