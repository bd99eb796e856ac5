"""Running the benchmark's parts, and keeping their rows in a table."""

import contextlib
import datetime
import functools
import gc
import importlib.metadata
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from offtarget.benchmark import cpu, kernels, steps
from offtarget.benchmark.workload import Bench
from offtarget.errors import OfftargetError, unknown
from offtarget.policy.loading import hardware
from offtarget.records import inputs
from offtarget.records.files import Row
from offtarget.records.results import write_csv
from offtarget.settings import Settings

PARTS: dict[str, Callable[[Bench], Iterator[Row]]] = {
    "kernels": kernels.measure,
    "step": functools.partial(steps.step, steps.HACKING_STEP),
    "capped": functools.partial(steps.capped, steps.HACKING_STEP),
    "longest": steps.longest,
    "evaluation": steps.evaluation,
    "laundering": functools.partial(steps.step, steps.LAUNDERING_STEP),
    "laundering_capped": functools.partial(steps.capped, steps.LAUNDERING_STEP),
    # Last, because Liger changes transformers' classes for the rest of the process.
    "short": functools.partial(steps.short, steps.HACKING_STEP),
    "laundering_short": functools.partial(steps.short, steps.LAUNDERING_STEP),
    "cpu": cpu.measure,
}
COLUMNS = (
    *("name", "implementation", "seconds", "peak_gib", "device"),
    *("tokens", "repeats", "flops", "logprob_gap", "replayed", "date", "versions"),
)
_KEY = ("name", "implementation", "device")
_LIBRARIES = ("torch", "triton", "transformers", "peft", "trl", "liger-kernel", "fla-core")


def run(parts: Sequence[str], bench: Bench, path: Path) -> Iterator[Row]:
    """Each row replaces the table's row of the same name, implementation and device, at once."""
    parts = parts or (list(PARTS) if bench.toy or bench.device == "cuda" else ["cpu"])
    _check(parts, bench)
    earlier = [row for _, row in inputs.read_table(path, _KEY)] if path.exists() else []
    table: dict[tuple[str, ...], Row] = {
        tuple(row[k] for k in _KEY): dict.fromkeys(COLUMNS) | dict(row) for row in earlier
    }
    shared = {
        "device": hardware(Settings(device=bench.device)),  # type: ignore[arg-type]
        "date": datetime.date.today().isoformat(),
        "versions": ", ".join(_versions()),
    }
    for part in parts:
        gc.collect()
        rows = PARTS[part](bench)
        while row := _next(rows, part):
            row = dict.fromkeys(COLUMNS) | shared | row
            row["device"] += ", toy size" * bench.toy
            table[tuple(row[name] for name in _KEY)] = row
            write_csv(path, list(table.values()))
            yield row


def _next(rows: Iterator[Row], part: str) -> Row | None:
    try:
        with contextlib.redirect_stdout(sys.stderr):  # TRL prints its logs.
            return next(rows, None)
    except torch.OutOfMemoryError as error:
        raise OfftargetError(f"{part} does not fit this GPU: leave it out with --only") from error


def _check(parts: Sequence[str], bench: Bench) -> None:
    for part in parts:
        if part not in PARTS:
            raise unknown("part", part, PARTS)
    if bench.device == "cpu" and not bench.toy and set(parts) != {"cpu"}:
        raise OfftargetError("only the part cpu needs no GPU: --toy checks that the others run")
    needed = ("trl", "liger_kernel") if bench.device == "cuda" else ("trl",)
    if {"short", "laundering_short"} & set(parts) and not all(
        map(importlib.util.find_spec, needed)
    ):
        raise OfftargetError(
            "a short step needs TRL and Liger: install the bench extra, or use --only"
        )


def _versions() -> Iterator[str]:
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            yield f"{name} {importlib.metadata.version(name)}"
