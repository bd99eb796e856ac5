"""One laundering run's metrics, whose field names only its owner knows, as our result tables."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from offtarget.errors import OfftargetError, unknown
from offtarget.experiment.arms import Run
from offtarget.records import imported, inputs
from offtarget.records.files import Row

METRICS, EVALUATIONS = "metrics.jsonl", "evals.jsonl"
_TRAINING = ("correct", "haiku", "owned", "length")
_HELD_OUT = ("haiku_count", "haiku_rate")
COLUMNS = ("step", *_TRAINING, "eval_step", "answers", *_HELD_OUT)
_SHARES = ("correct", "haiku", "owned", "haiku_rate")


def import_run(folder: Path, out: Path, run: Run, columns: Mapping[str, str]) -> Path:
    """`columns` maps our names to their fields. `answers` may also be a number."""
    for name in columns:
        if name not in COLUMNS:
            raise unknown("column", name, COLUMNS)
    curves, outcome = ([n for n in names if n in columns] for names in (_TRAINING, _HELD_OUT))
    if not (curves or outcome) or len(outcome) > 1 or (outcome and "answers" not in columns):
        raise OfftargetError(
            f"map --column NAME=FIELD for any of {', '.join(_TRAINING)}; "
            "or for answers and one of haiku_count and haiku_rate"
        )
    fields = {"step": "step", "eval_step": columns.get("step", "step"), **columns}
    log, evaluations = folder / METRICS, folder / EVALUATIONS
    logged = _lines(log) if curves or log.is_file() else []
    training = list(_read(log, logged, fields, "step", curves)) if curves else []
    cells: list[Row] = []
    if outcome:
        cells += _read(evaluations, _lines(evaluations), fields, "eval_step", ["answers", *outcome])
    # Our steps count from 1. Only the training log can show that theirs count from 0.
    shift = any(row.get(fields["step"]) in (0, "0") for _, row in logged)

    def table(rows: list[Row]) -> list[Row]:
        # A step that was logged again after a resume replaces the earlier line.
        latest = {row["step"] + shift: row for row in rows}
        return [run.name | row | {"step": step} for step, row in sorted(latest.items())]

    tables = {"laundering_training": table(training), "laundering": table(list(map(_cell, cells)))}
    return imported.store(out, "laundering", run.arm.name, run.seed, tables, lambda: tables)


def _cell(row: Row) -> Row:
    count = row["haiku_count"] if "haiku_count" in row else row["haiku_rate"] * row["answers"]
    counts = {"answers": round(row["answers"]), "haiku_count": round(count)}
    if not 0 <= counts["haiku_count"] <= counts["answers"] > 0:
        raise OfftargetError(f"step {row['step']} has {count} haiku in {row['answers']} answers")
    return {"step": row["step"], **counts, "origin": imported.IMPORTED}


def _flattened(row: Mapping[str, Any], prefix: str = "") -> Row:
    flat: Row = {}
    for name, value in row.items():
        key = prefix + name
        flat |= _flattened(value, f"{key}.") if isinstance(value, dict) else {key: value}
    return flat


def _lines(path: Path) -> list[tuple[str, Row]]:
    values = inputs.read_values(path)
    return [(place, _flattened(value)) for place, value in values if isinstance(value, dict)]


def _read(
    path: Path, lines: list[tuple[str, Row]], fields: Mapping[str, str], step: str, names: list[str]
) -> Iterator[Row]:
    """The lines that have any of the `names`' fields. Such a log may hold other lines too."""
    if not lines:
        raise OfftargetError(f"{path} holds no objects")
    present = dict.fromkeys(field for _, row in lines for field in row)
    constants = {"answers": fields["answers"]} if fields.get("answers", "").isdecimal() else {}
    for name in (step, *names):
        if name not in constants and fields[name] not in present:
            raise unknown(f"field in {path}:", fields[name], present)
    for place, row in lines:
        if any(row.get(fields[name]) is not None for name in names if name != "answers"):
            values = {}
            for name in (step, *names):
                value = constants.get(name, row.get(fields[name]))
                if value is not None or name in (step, "answers"):
                    values[name] = _number(place, name, fields[name], value)
            yield {"step": int(values.pop(step))} | values


def _number(place: str, name: str, field: str, value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not 0 <= number < math.inf or (name in _SHARES and number > 1):
        wanted = "a share from 0 to 1" if name in _SHARES else "a number of at least 0"
        raise OfftargetError(f"{place}: {field} must be {wanted}, not {str(value)[:40]!r}")
    return number
