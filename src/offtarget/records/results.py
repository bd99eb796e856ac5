"""From run folders to result tables.

A sweep is the runs of one experiment, at most one for each arm and seed. `results/` holds one
sweep of each study, and `results/other/<name>/` each of the rest, so that no table mixes settings.
"""

import csv
import io
import shutil
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from filelock import FileLock

from offtarget.records import files
from offtarget.records.files import Row
from offtarget.records.folders import FORMAT, addendum, read_record

_RUN_FACTS = ("arm", "seed", "origin", "source", "hardware", "sandbox")
_SWEEP_FACTS = ("study", "experiment", "profile", "changes", "settings", "versions")
Sweep = dict[Path, Row]


def collect(out: Path, wanted: Collection[Path] = ()) -> None:
    """Rewrite `out/results` from every run under `out/runs`.

    The sweep on top is the one with the `wanted` runs, or else with the newest run.
    """
    for home in sorted(out.glob("runs/*/")):
        # Rendering holds the same lock, so no chapter reads tables that are being replaced.
        with FileLock(out / ".lock"):
            for leftover in out.glob(f"results/*{files.PARTIAL}"):
                leftover.unlink()
            for stale in out.glob(f"results/other/{home.name}-*"):
                shutil.rmtree(stale)
            for index, sweep in enumerate(_sweeps(home, wanted)):
                name = f"{home.name}-{min(sweep).name.rpartition('-')[2]}"
                _write(sweep, home.name, out / "results" / (f"other/{name}" if index else ""))


def export(folders: Sequence[Path], target: Path) -> None:
    """Write the tables of one sweep's runs among `folders` or, if there are none, the folders'."""
    records = {path: read_record(path / "run.json") for path in folders}
    if runs := {path: record for path, record in records.items() if record["kind"] == "run"}:
        _write(runs, records[folders[0]]["study"], target)
    else:
        _write_tables(folders, target)


def _sweeps(home: Path, wanted: Collection[Path]) -> list[Sweep]:
    records = {path.parent: read_record(path) for path in home.glob("*/run.json")}
    places = {
        path: [r.get(k) for k in ("experiment", "arm", "seed")] for path, r in records.items()
    }
    begun = {str(places[path]) for path in records if not records[path].get("never_began")}
    records = {
        path: record
        for path, record in records.items()
        if not (record.get("never_began") and str(places[path]) in begun)
    }

    def priority(path: Path) -> tuple[bool, bool, int]:
        return path in wanted, _finished(path), (path / "run.json").stat().st_mtime_ns

    runs = sorted((p for p in records if records[p]["kind"] == "run"), key=priority, reverse=True)
    experiments = list(dict.fromkeys(records[path]["experiment"] for path in runs))
    # A look at a checkpoint must not displace the run that was trained under that arm and seed.
    # Nor a look at an early checkpoint one at a later.
    steps = {path: records[path]["identity"]["inputs"].get("step", 0) for path in runs}
    runs.sort(key=lambda path: (path not in wanted, bool(_given(records[path])), -steps[path]))
    sweeps: dict[tuple[str, int], Sweep] = defaultdict(dict)
    taken: dict[tuple[str, str, int], int] = defaultdict(int)
    for path in runs:
        record = records[path]
        place = record["experiment"], record["arm"], record["seed"]
        sweeps[record["experiment"], taken[place]][path] = record
        taken[place] += 1
    return [sweeps[key] for key in sorted(sweeps, key=lambda k: (experiments.index(k[0]), k[1]))]


def _given(record: Row) -> list[str]:
    """What the user gave a run in place of what it would have made."""
    inputs = record["identity"]["inputs"]
    return [
        name for name in ("checkpoint", "start", "direction", "own_direction") if name in inputs
    ]


def _finished(path: Path) -> bool:
    return (path / "manifest.json").exists()


def _write_tables(folders: Sequence[Path], target: Path) -> set[Path]:
    tables: dict[str, list[Row]] = defaultdict(list)
    for path in folders:
        for table in sorted(path.glob("tables/*.jsonl")):
            tables[table.stem] += files.read_lines(table)

    written = set()
    for name, rows in tables.items():
        # Models' text stays out of CSV, where a spreadsheet would run it as a formula.
        path = target / (f"{name}.jsonl" if name.endswith("_transcripts") else f"{name}.csv")
        (write_csv if path.suffix == ".csv" else files.write_lines)(path, rows)
        written.add(path)
    return written


def _write(sweep: Sweep, study: str, target: Path) -> None:
    ordered = sorted(sweep, key=lambda path: (sweep[path]["arm"], sweep[path]["seed"]))
    finished = [path for path in ordered if _finished(path)]
    used = sorted({path.parent / name for path in finished for name in sweep[path]["uses"]})
    written = _write_tables([*finished, *used, *map(addendum, finished)], target)
    description = target / f"{study}.json"
    for earlier in read_record(description).get("files", []) if description.exists() else []:
        if (stale := target / Path(earlier).name) not in written:
            stale.unlink(missing_ok=True)

    first = sweep[ordered[0]]
    runs = [
        {name: sweep[path][name] for name in _RUN_FACTS if name in sweep[path]}
        | {"folder": path.name, "finished": path in finished, "given": _given(sweep[path])}
        for path in ordered
    ]
    files.write_json(
        description,
        {"format": FORMAT}
        | {name: first[name] for name in _SWEEP_FACTS}
        | {"heldout_in_training": first.get("heldout_in_training", 0)}
        | {"files": sorted(path.name for path in written), "runs": runs},
    )


def _cell(value: object) -> object:
    if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")):
        return f"'{value}"  # Or a spreadsheet would run it.
    return float(f"{value:.6g}") if isinstance(value, float) else value


def write_csv(path: Path, rows: Sequence[Row]) -> None:
    files.write_bytes(path, as_csv(rows))


def as_csv(rows: Sequence[Row]) -> bytes:
    text = io.StringIO()
    columns = list(dict.fromkeys(name for row in rows for name in row))
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
    return text.getvalue().encode(errors="replace")
