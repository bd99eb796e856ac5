"""The sets of results that a book shows, each with a label that says whose they are."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from offtarget import resources
from offtarget.analysis.outcomes import read_results
from offtarget.errors import OfftargetError
from offtarget.parameters import read_parameters
from offtarget.records import files
from offtarget.records.folders import read_record
from offtarget.settings import convert


@dataclass(frozen=True)
class Sweep:
    """One folder of result tables. `record` is its `hacking.json`, which a bare table lacks."""

    owner: str
    folder: Path
    results: pd.DataFrame | None
    record: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, owner: str, folder: Path) -> "Sweep":
        table, record = folder / "hacking.csv", folder / "hacking.json"
        results = read_results(table) if table.exists() else None
        return cls(owner, folder, results, read_record(record) if record.exists() else {})

    @property
    def label(self) -> str:
        parts = [self.owner]
        if self.record:
            parts.append(f"{self.record['profile']} profile")
        if self.results is not None:
            seeds = sorted(set(self.results["seed"]))
            whole = len(seeds) > 2 and seeds[-1] - seeds[0] == len(seeds) - 1
            listed = f"{seeds[0]} to {seeds[-1]}" if whole else ", ".join(map(str, seeds))
            parts.append(f"seed{'s' * (len(seeds) > 1)} {listed}")
        return ", ".join(parts)

    def table(self, name: str) -> pd.DataFrame | None:
        path = self.folder / f"hacking_{name}.csv"
        return pd.read_csv(path) if path.exists() else None

    def transcripts(self) -> list[files.Row]:
        path = self.folder / "hacking_transcripts.jsonl"
        return files.read_lines(path) if path.exists() else []


def published() -> Sweep:
    results = read_results(resources.PUBLISHED / "hacking_published.csv")
    return Sweep("Published runs, Qwen3-4B", resources.PUBLISHED, results)


def control() -> Sweep:
    return Sweep.read("Our control runs", resources.REFERENCE / "control")


def sweeps_from(namespace: Mapping[str, Any]) -> list[Sweep]:
    """For a report notebook: the reader's sweeps, if `results` names any, then the reference."""
    results = convert("results", read_parameters(namespace, ["results"]).get("results", ""), str)
    if results and not Path(results).is_dir():
        raise OfftargetError(f"there is no results folder at {results}")
    sources = [("Our reference runs", resources.REFERENCE)]
    if results and Path(results).resolve() != resources.REFERENCE:
        sources.insert(0, ("Your runs", Path(results)))
    return [
        Sweep.read(owner if folder == top else f"{owner} ({folder.name})", folder)
        for owner, top in sources
        for folder in (top, *sorted(top.glob("other/*/")))
        if any(folder.glob("hacking.*"))
    ]
