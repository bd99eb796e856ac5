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

from offtarget.benchmark import cpu, kernels, small, steps
from offtarget.benchmark.workload import Bench
from offtarget.errors import OfftargetError, unknown
from offtarget.policy.loading import hardware
from offtarget.policy.passes import fitting
from offtarget.records import inputs
from offtarget.records.files import Row
from offtarget.records.results import write_csv
from offtarget.settings import Settings

PARTS: dict[str, Callable[[Bench], Iterator[Row]]] = {
    "kernels": kernels.measure,
    "smol": small.steps,
    "smol_first": small.first_step,
    "smol_sweep": small.sweep,
    "smol_trl": small.trl_step,
    "step": functools.partial(steps.step, steps.HACKING_STEP),
    "capped": functools.partial(steps.on_a_small_card, steps.HACKING_STEP),
    "longest": steps.longest,
    "evaluation": steps.evaluation,
    "laundering": functools.partial(steps.step, steps.LAUNDERING_STEP),
    "laundering_capped": functools.partial(steps.on_a_small_card, steps.LAUNDERING_STEP),
    # Last, because Liger changes transformers' classes for the rest of the process.
    "short": functools.partial(steps.short, steps.HACKING_STEP),
    "laundering_short": functools.partial(steps.short, steps.LAUNDERING_STEP),
    "cpu": cpu.measure,
}
COLUMNS = (
    *("name", "implementation", "seconds", "peak_gib", "device"),
    *("tokens", "repeats", "flops", "product_share", "logprob_gap", "replayed", "date", "versions"),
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
        for row in _rows_of(part, bench):
            row = dict.fromkeys(COLUMNS) | shared | row
            if bench.toy:
                row["device"] += ", toy size"
            table[tuple(row[name] for name in _KEY)] = row
            write_csv(path, list(table.values()))
            yield row


def _rows_of(part: str, bench: Bench) -> Iterator[Row]:
    rows = PARTS[part](bench)
    while True:
        # TRL prints its logs.
        with contextlib.redirect_stdout(sys.stderr), fitting(f"timing {part}", "use --only"):
            row = next(rows, None)
        if row is None:
            return
        yield row


def _check(parts: Sequence[str], bench: Bench) -> None:
    for part in parts:
        if part not in PARTS:
            raise unknown("part", part, PARTS)
    if bench.device == "cpu" and not bench.toy and set(parts) != {"cpu"}:
        raise OfftargetError("only the part cpu needs no GPU: --toy checks that the others run")
    needed = ["trl"] if {"smol_trl", "short", "laundering_short"} & set(parts) else []
    if bench.device == "cuda" and {"short", "laundering_short"} & set(parts):
        needed.append("liger_kernel")
    for name in needed:
        if not importlib.util.find_spec(name):
            raise OfftargetError(
                f"the comparison with TRL needs {name}: install the bench extra, or use --only"
            )


def _versions() -> Iterator[str]:
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            yield f"{name} {importlib.metadata.version(name)}"
