"""What an output folder holds: one row for each folder of results, and each that a build awaits."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from offtarget.errors import OfftargetError
from offtarget.records import files, progress
from offtarget.records.files import Row
from offtarget.records.folders import lost_tables, read_record

COLUMNS = ("study", "arm", "seed", "stage", "state", "step", "steps", "seconds_left", "folder")
WAITING = ".waiting-{}.json"


def rows(out: Path) -> list[Row]:
    """A state is done, running, stopped, failed, damaged or waiting. A shared stage has no arm."""
    found = [_row(path.parent) for path in sorted(out.glob("runs/*/*/run.json"))]
    begun = {(r["study"], r["arm"], r["seed"]) for r in found if r["state"] != "failed"}
    found = [
        r for r in found if r["state"] != "failed" or (r["study"], r["arm"], r["seed"]) not in begun
    ]
    found = [dict.fromkeys(COLUMNS) | row for row in (*found, *_waiting(out))]
    return sorted(found, key=lambda r: (r["study"], r["arm"] or "", r["seed"] or 0))


def _row(folder: Path) -> Row:
    record = read_record(folder / "run.json")
    row = {name: record.get(name) for name in ("study", "arm", "seed")} | {"folder": folder.name}
    stages = list(record["identity"].get("stages", [record["kind"]]))
    if (folder / "manifest.json").exists():
        logs = sorted(folder.glob("metrics.jsonl")) or sorted(folder.glob("*/metrics.jsonl"))
        steps = logs[0].read_bytes().count(b"\n") if logs else None
        state = "damaged" if lost_tables(folder) else "done"
        return row | {"stage": stages[-1], "state": state, "step": steps, "steps": steps}
    state = "failed" if record.get("never_began") else "running" if _held(folder) else "stopped"
    now = {k: v for k, v in progress.read(folder).items() if k in COLUMNS}
    if state != "running":
        now.pop("seconds_left", None)
    return row | {"stage": stages[0], "state": state} | now


def _held(folder: Path) -> bool:
    try:
        with FileLock(folder / ".lock", timeout=0):
            return False
    except OSError as error:  # In a folder that cannot be written, nothing runs.
        return isinstance(error, Timeout)


def _waiting(out: Path) -> Iterator[Row]:
    for path in out.glob(WAITING.format("*")):
        with contextlib.suppress(OfftargetError):  # Its build has just ended.
            plan = files.read_json(path)
            yield from plan["rows"] if psutil.pid_exists(plan["process"]) else ()
