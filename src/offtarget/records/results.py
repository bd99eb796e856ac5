"""From run folders to result tables.

`results/` holds one sweep of each study, and `results/other/<name>/` each of the rest, so that no
table mixes settings. Beside a sweep's tables, `<study>.json` records its settings and runs.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

import pandas as pd
from filelock import FileLock

from offtarget import addresses
from offtarget.errors import OfftargetError
from offtarget.records import files, written
from offtarget.records.files import Row
from offtarget.records.folders import FORMAT, addendum, lost_tables, read_record
from offtarget.records.sweeps import Member, members_in, sweeps_in

_RUN_FACTS = ("arm", "seed", "origin", "source", "hardware", "sandbox", "long_prompts")
_MAY_CHANGE = ("experiment", "question", "outcome", "versus")
_SWEEP_FACTS = (
    *("study", "experiment", "profile", "changes", "settings", "versions", "commits"),
    *("question", "outcome", "versus", "heldout_in_training", "unsolvable"),
)


def share(folder: Path, description: Row) -> None:
    """Put a run in the sweep of an experiment whose settings all give this run's keys.

    If it is there already, only what no key holds is brought up to date, such as its `versus`.
    """
    path = folder.parent / "shared" / description["experiment"] / f"{folder.name}.json"
    record = read_record(folder / "run.json") | (read_record(path) if path.exists() else {})
    if any(record.get(name) != description[name] for name in _MAY_CHANGE):
        files.write_json(path, {"format": FORMAT} | description)


def members(home: Path, experiment: str) -> list[Path]:
    """An experiment's finished runs."""
    return [m.path for m in members_in(home) if m.experiment == experiment and m.finished]


def collect(out: Path, wanted: Collection[Path] = (), experiments: Collection[str] = ()) -> None:
    """Rewrite `out/results` from every run under `out/runs`.

    The sweep on top is of one of the `experiments`, or has the `wanted` runs or else the newest.
    """
    results = out / "results"
    for home in sorted(out.glob("runs/*/")):
        study = home.name
        contents: dict[str, bytes] = {}
        # Rendering holds the same lock, so no chapter reads tables that are being replaced.
        with FileLock(out / ".lock"):
            for index, sweep in enumerate(sweeps_in(home, wanted, experiments)):
                key = files.hash_value([[member.path.name, *member.place] for member in sweep])[:12]
                folder = f"other/{study}-{key}/" if index else ""
                contents |= {folder + name: each for name, each in files_of(sweep).items()}
            if contents:
                _replace(results, study, contents)


def export(folders: Sequence[Path], target: Path, description: Row | None = None) -> None:
    """Write the tables of these runs, as one sweep."""
    runs = [Member(path, read_record(path / "run.json") | (description or {})) for path in folders]
    _replace(target, runs[0].record["study"], files_of(runs))


def write_checks(results: Path, study: str, rows: Sequence[Row]) -> None:
    """Store the checks of the sweep on top, or with no rows remove them."""
    path = results / f"{study}_checks.csv"
    contents = {path.name: as_csv(rows)} if rows else {}
    # Earlier releases listed this file nowhere, so it is known by its columns.
    is_ours = path.is_file() and b"check,value,low,high,state\n" in path.read_bytes()
    written.replace(results, f"{study} checks", contents, [path.name] if is_ours else [])


def write_tests(results: Path, study: str, rows: Sequence[Row]) -> None:
    """Store the tests of the sweep on top, or with no rows remove them."""
    written.replace(results, f"{study} tests", {f"{study}_tests.csv": as_csv(rows)} if rows else {})


def _replace(results: Path, study: str, contents: dict[str, bytes]) -> None:
    main = results / f"{study}.csv"
    same_runs = main.is_file() and main.read_bytes() == contents.get(main.name)
    written.replace(results, study, contents, _recorded_files(results, study))
    if not same_runs:
        write_checks(results, study, [])
        write_tests(results, study, [])


def _recorded_files(results: Path, study: str) -> list[str]:
    """The study's files in `results`, as its sweeps' records name them."""
    others = results.glob(f"other/{study}-{'[0-9a-f]' * 12}/{study}.json")
    return [
        (record.parent / Path(name).name).relative_to(results).as_posix()
        for record in (*results.glob(f"{study}.json"), *others)
        for name in (record.name, *read_record(record).get("files", []))
    ]


def sweep_folders(results: Path, study: str) -> list[Path]:
    """The folders in a user's `results` that hold the study's main table, the one on top first."""
    every = [results, *sorted(results.glob("other/*/"))]
    return [folder for folder in every if (folder / f"{study}.csv").exists()]


def unevaluated_folders(results: Path, study: str) -> list[Path]:
    """Those that hold a sweep's record and no main table: its runs failed, or were imported so."""
    records = (*results.glob(f"{study}.json"), *sorted(results.glob(f"other/*/{study}.json")))
    return [path.parent for path in records if not path.with_suffix(".csv").exists()]


def notebook_of(folder: Path, study: str, run: Row) -> Path | None:
    """The notebook that a build executed for a finished run of the sweep in `folder`."""
    out = folder.resolve().parents[2 if folder.parent.name == "other" else 0]
    path = out / "notebooks" / study / f"{run['folder']}.ipynb"
    return path if run["finished"] and path.exists() else None


def tables_of(folders: Sequence[Path]) -> dict[str, bytes]:
    """By its file's name, each table with the rows of all these folders."""
    tables: dict[str, list[Row]] = defaultdict(list)
    for path in folders:
        lost = lost_tables(path) if (path / "manifest.json").exists() else []
        if lost:
            raise OfftargetError(
                f"{path / lost[0]} is missing or damaged: the command that made it makes it again"
            )
        for table in sorted(path.glob("tables/*.jsonl")):
            tables[table.stem] += files.read_lines(table)

    contents = {}
    for name, rows in tables.items():
        # Models' text stays out of CSV, where a spreadsheet would run it as a formula.
        if name.endswith("_transcripts"):
            contents[f"{name}.jsonl"] = files.as_lines(rows)
        else:
            contents[f"{name}.csv"] = as_csv(rows)
    return contents


def files_of(sweep: Sequence[Member]) -> dict[str, bytes]:
    """A sweep's record, and the tables of its finished runs and of the stages that they used."""
    ordered = sorted(sweep, key=lambda member: member.arm_and_seed)
    finished = [member.path for member in ordered if member.finished]
    used = {m.path.parent / name for m in ordered if m.finished for name in m.record["uses"]}
    tables = tables_of([*finished, *sorted(used), *map(addendum, finished)])

    first = ordered[0].record
    record: Row = {"format": FORMAT, "heldout_in_training": 0}
    record |= {name: first[name] for name in _SWEEP_FACTS if name in first}
    # Each run says what its arm is tested against, since it may be from a study with more arms.
    for member in ordered:
        arm, versus = member.record["arm"], member.record.get("versus", {})
        if arm in versus:
            record["versus"] = record.get("versus", {}) | {arm: versus[arm]}
    record["files"] = sorted(tables)
    record["runs"] = [
        {name: member.record[name] for name in _RUN_FACTS if name in member.record}
        | {"folder": member.path.name, "finished": member.finished, "given": member.given}
        for member in ordered
    ]
    return tables | {f"{first['study']}.json": files.as_json(addresses.hidden_in(record))}


def _cell(value: object) -> object:
    if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")):
        return f"'{value}"  # Or a spreadsheet would run it.
    return float(f"{value:.6g}") if isinstance(value, float) else value


def write_csv(path: Path, rows: Sequence[Row]) -> None:
    files.write_bytes(path, as_csv(rows))


def as_csv(rows: Sequence[Row]) -> bytes:
    cells = [{_cell(column): _cell(value) for column, value in row.items()} for row in rows]
    # As objects, or a column of counts with a gap in it would become floats.
    table = pd.DataFrame(cells, dtype=object)
    return table.to_csv(index=False, lineterminator="\n").encode(errors="replace")
