"""The sets of results that a book shows, each with a label that says whose they are."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from offtarget import resources
from offtarget.analysis import hacking_outcomes, laundering_outcomes
from offtarget.errors import OfftargetError
from offtarget.notebooks import read_parameters
from offtarget.records import files
from offtarget.records.folders import read_record
from offtarget.records.imported import IMPORTED
from offtarget.settings import convert

_READERS = {
    "hacking": hacking_outcomes.read_results,
    "laundering": laundering_outcomes.read_results,
}


@dataclass(frozen=True)
class Sweep:
    """One folder of result tables. `record` is its `<study>.json`, which a bare table lacks."""

    study: str
    owner: str
    folder: Path
    results: pd.DataFrame | None
    record: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, study: str, owner: str, folder: Path) -> "Sweep":
        table, record = folder / f"{study}.csv", folder / f"{study}.json"
        results = _READERS[study](table) if table.exists() else None
        return cls(study, owner, folder, results, read_record(record) if record.exists() else {})

    @property
    def imported(self) -> bool:
        return self.record.get("profile") == IMPORTED

    @property
    def label(self) -> str:
        parts = [self.owner]
        if self.imported:
            parts = ["Imported records, not run here"]
        elif self.record:
            parts.append(f"{self.record['profile']} profile")
        runs = (
            () if self.results is None else self.results.query("arm not in ('base', 'sft')")["seed"]
        )
        if seeds := sorted(set(runs)):
            whole = len(seeds) > 2 and seeds[-1] - seeds[0] == len(seeds) - 1
            listed = f"{seeds[0]} to {seeds[-1]}" if whole else ", ".join(map(str, seeds))
            parts.append(f"seed{'s' * (len(seeds) > 1)} {listed}")
        return ", ".join(parts)

    def table(self, name: str) -> pd.DataFrame | None:
        path = self.folder / f"{self.study}_{name}.csv"
        return pd.read_csv(path) if path.exists() else None

    def transcripts(self) -> list[files.Row]:
        path = self.folder / f"{self.study}_transcripts.jsonl"
        return files.read_lines(path) if path.exists() else []


def published() -> Sweep:
    results = hacking_outcomes.read_results(resources.PUBLISHED / "hacking_published.csv")
    return Sweep("hacking", "Published runs, Qwen3-4B", resources.PUBLISHED, results)


def control(study: str) -> Sweep:
    return Sweep.read(study, "Our control runs", resources.REFERENCE / "control")


def sweeps_from(namespace: Mapping[str, Any], study: str) -> list[Sweep]:
    """For a report notebook: the reader's sweeps, if `results` names any, then the reference."""
    results = convert("results", read_parameters(namespace, ["results"]).get("results", ""), str)
    if results and not Path(results).is_dir():
        raise OfftargetError(f"there is no results folder at {results}")
    sources = [("Our reference runs", resources.REFERENCE)]
    if results and Path(results).resolve() != resources.REFERENCE:
        sources.insert(0, ("Your runs", Path(results)))
    return [
        Sweep.read(study, owner if folder == top else f"{owner} ({folder.name})", folder)
        for owner, top in sources
        for folder in (top, *sorted(top.glob("other/*/")))
        if any(folder.glob(f"{study}.*"))
    ]
