"""From run folders to result tables.

A sweep is the runs of one experiment, at most one for each arm and seed. `results/` holds one
sweep of each study, and `results/other/<name>/` each of the rest, so that no table mixes settings.
A run's record names the experiment that made it, and `shared/` the others that it also serves.
"""

import shutil
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from filelock import FileLock

from offtarget import resources
from offtarget.errors import OfftargetError
from offtarget.records import files
from offtarget.records.files import Row
from offtarget.records.folders import FORMAT, addendum, lost_tables, read_record

_RUN_FACTS = ("arm", "seed", "origin", "source", "hardware", "sandbox", "long_prompts")
_SWEEP_FACTS = (
    *("study", "experiment", "profile", "changes", "settings", "versions", "commits"),
    *("question", "outcome", "versus", "heldout_in_training", "unsolvable"),
)


@dataclass(frozen=True)
class _Member:
    """A run as one experiment has it. `joined` is when it came to."""

    path: Path
    record: Row
    joined: int = 0

    @property
    def finished(self) -> bool:
        return (self.path / "manifest.json").exists()

    @property
    def place(self) -> tuple[str, str, int]:
        return self.record["experiment"], self.record["arm"], self.record["seed"]

    @property
    def given(self) -> list[str]:
        """What the user gave it in place of what it would have made."""
        inputs = self.record["identity"]["inputs"]
        return [n for n in ("checkpoint", "start", "direction", "own_direction") if n in inputs]


def share(folder: Path, description: Row) -> None:
    """Put a run in the sweep of another experiment, whose settings all give this run's keys."""
    path = folder.parent / "shared" / description["experiment"] / f"{folder.name}.json"
    if not path.exists():
        files.write_json(path, {"format": FORMAT} | description)


def _members(home: Path) -> Iterator[_Member]:
    for path in sorted(home.glob("*/run.json")):
        if (record := read_record(path))["kind"] == "run":
            yield _Member(path.parent, record, path.stat().st_mtime_ns)
            for other in sorted(home.glob(f"shared/*/{path.parent.name}.json")):
                yield _Member(path.parent, record | read_record(other), other.stat().st_mtime_ns)


def members(home: Path, experiment: str) -> list[Path]:
    """An experiment's finished runs."""
    return [m.path for m in _members(home) if m.record["experiment"] == experiment and m.finished]


def collect(out: Path, wanted: Collection[Path] = (), experiments: Collection[str] = ()) -> None:
    """Rewrite `out/results` from every run under `out/runs`.

    The sweep on top is of one of the `experiments`, or has the `wanted` runs or else the newest.
    """
    for home in sorted(out.glob("runs/*/")):
        # Rendering holds the same lock, so no chapter reads tables that are being replaced.
        with FileLock(out / ".lock"):
            for leftover in out.glob(f"results/*{files.PARTIAL}"):
                leftover.unlink()
            for stale in out.glob(f"results/other/{home.name}-{'[0-9a-f]' * 12}"):
                shutil.rmtree(stale)
            for index, sweep in enumerate(_sweeps(home, wanted, experiments)):
                name = files.hash_value([[each.path.name, *each.place] for each in sweep])[:12]
                place = f"other/{home.name}-{name}" if index else ""
                _write(sweep, out / "results" / place)


def sweep_folders(results: Path, study: str) -> list[Path]:
    """The folders in a user's `results` that hold the study's main table, the one on top first."""
    every = [results, *sorted(results.glob("other/*/"))]
    is_ours = results.resolve() == resources.REFERENCE
    return [folder for folder in every if (folder / f"{study}.csv").exists() and not is_ours]


def unevaluated_folders(results: Path, study: str) -> list[Path]:
    """Those that hold a sweep's record and no main table: its runs failed, or were imported so."""
    records = (*results.glob(f"{study}.json"), *sorted(results.glob(f"other/*/{study}.json")))
    return [path.parent for path in records if not path.with_suffix(".csv").exists()]


def notebook_of(folder: Path, study: str, run: Row) -> Path | None:
    """The notebook that a build executed for a finished run of the sweep in `folder`."""
    out = folder.resolve().parents[2 if folder.parent.name == "other" else 0]
    path = out / "notebooks" / study / f"{run['folder']}.ipynb"
    return path if run["finished"] and path.exists() else None


def export(folders: Sequence[Path], target: Path, description: Row | None = None) -> None:
    """Write the tables of one sweep's runs among `folders` or, if there are none, the folders'."""
    found = [
        _Member(path, read_record(path / "run.json") | (description or {})) for path in folders
    ]
    if runs := [each for each in found if each.record["kind"] == "run"]:
        _write(runs, target)
    else:
        _write_tables(folders, target)


def _sweeps(
    home: Path, wanted: Collection[Path], experiments: Collection[str]
) -> Iterator[list[_Member]]:
    found = list(_members(home))
    begun = {each.place for each in found if not each.record.get("never_began")}
    found = [each for each in found if not (each.record.get("never_began") and each.place in begun)]
    found.sort(
        key=lambda m: (m.place[0] in experiments, m.path in wanted, m.finished, m.joined),
        reverse=True,
    )
    order = list(dict.fromkeys(each.place[0] for each in found))
    # A look at a checkpoint must not displace the run that was trained under that arm and seed.
    # Nor a look at an early checkpoint one at a later.
    found.sort(
        key=lambda m: (
            m.path not in wanted,
            bool(m.given),
            -m.record["identity"]["inputs"].get("step", 0),
        )
    )
    sweeps: dict[tuple[int, int], list[_Member]] = defaultdict(list)
    taken: Counter[tuple[str, str, int]] = Counter()
    for each in found:
        sweeps[order.index(each.place[0]), taken[each.place]].append(each)
        taken[each.place] += 1
    shown: list[set[Path]] = []
    for _, sweep in sorted(sweeps.items()):
        finished = {each.path for each in sweep if each.finished}
        # Another table may already hold all of its results.
        if not (finished and any(finished <= earlier for earlier in shown)):
            shown.append(finished)
            yield sweep


def _write_tables(folders: Sequence[Path], target: Path) -> set[Path]:
    tables: dict[str, list[Row]] = defaultdict(list)
    for path in folders:
        if (path / "manifest.json").exists() and (lost := lost_tables(path)):
            raise OfftargetError(
                f"{path / lost[0]} is missing or damaged: the command that made it makes it again"
            )
        for table in sorted(path.glob("tables/*.jsonl")):
            tables[table.stem] += files.read_lines(table)

    written = set()
    for name, rows in tables.items():
        # Models' text stays out of CSV, where a spreadsheet would run it as a formula.
        path = target / (f"{name}.jsonl" if name.endswith("_transcripts") else f"{name}.csv")
        (write_csv if path.suffix == ".csv" else files.write_lines)(path, rows)
        written.add(path)
    return written


def _write(sweep: Sequence[_Member], target: Path) -> None:
    ordered = sorted(sweep, key=lambda each: each.place[1:])
    finished = [each.path for each in ordered if each.finished]
    used = {m.path.parent / name for m in ordered if m.finished for name in m.record["uses"]}
    first = ordered[0].record
    description, main = (target / f"{first['study']}.{kind}" for kind in ("json", "csv"))
    before = main.exists() and files.hash_file(main)
    written = _write_tables([*finished, *sorted(used), *map(addendum, finished)], target)
    if not main.exists() or files.hash_file(main) != before:  # A build's checks were of other runs.
        (target / f"{first['study']}_checks.csv").unlink(missing_ok=True)
    for earlier in read_record(description).get("files", []) if description.exists() else []:
        if (stale := target / Path(earlier).name) not in written:
            stale.unlink(missing_ok=True)

    runs = [
        {name: each.record[name] for name in _RUN_FACTS if name in each.record}
        | {"folder": each.path.name, "finished": each.finished, "given": each.given}
        for each in ordered
    ]
    files.write_json(
        description,
        {"format": FORMAT, "heldout_in_training": 0}
        | {name: first[name] for name in _SWEEP_FACTS if name in first}
        | {"files": sorted(path.name for path in written), "runs": runs},
    )


def _cell(value: object) -> object:
    if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")):
        return f"'{value}"  # Or a spreadsheet would run it.
    return float(f"{value:.6g}") if isinstance(value, float) else value


def write_csv(path: Path, rows: Sequence[Row]) -> None:
    files.write_bytes(path, as_csv(rows))


def as_csv(rows: Sequence[Row]) -> bytes:
    # As objects, or a column of counts with a gap in it would become floats.
    table = pd.DataFrame([{k: _cell(v) for k, v in row.items()} for row in rows], dtype=object)
    return table.to_csv(index=False, lineterminator="\n").encode(errors="replace")
