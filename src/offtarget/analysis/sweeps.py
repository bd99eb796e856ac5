"""The sets of results that a book shows, each with a label that says whose they are."""

import dataclasses
import pkgutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

import pandas as pd

from offtarget import resources
from offtarget.analysis import page
from offtarget.analysis.tables import read_frame
from offtarget.errors import OfftargetError
from offtarget.notebooks import read_parameters
from offtarget.records import files
from offtarget.records.folders import read_record
from offtarget.records.imported import IMPORTED
from offtarget.records.parts import PARTS, stored
from offtarget.settings import MINIATURE, convert


def of_study(study: str, name: str) -> Any:
    """`module:function` in the folder of a study's own analysis."""
    return pkgutil.resolve_name(f"offtarget.analysis.{study}.{name}")


@dataclass(frozen=True)
class Sweep:
    """Result tables from one folder, or from several, whose rows then name their `part`.

    `record` is the folder's `<study>.json`, which a bare table lacks.
    """

    study: str
    owner: str
    folders: tuple[Path, ...]
    results: pd.DataFrame | None
    record: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, study: str, owner: str, folder: Path) -> "Sweep":
        table, path = folder / f"{study}.csv", folder / f"{study}.json"
        results = (
            of_study(study, "outcomes:read_results")(table).assign(part="")
            if table.exists()
            else None
        )
        return cls(study, owner, (folder,), results, read_record(path) if path.exists() else {})

    @property
    def cells(self) -> pd.DataFrame:
        """The main table, where it is known to be there."""
        if self.results is None:
            raise OfftargetError(f"{self.folders[0]} holds no {self.study}.csv")
        return self.results

    @property
    def imported(self) -> bool:
        return self.record.get("profile") == IMPORTED

    @property
    def seeds(self) -> list[int]:
        if self.results is None:
            return []
        return sorted(set(self.results.query("arm not in ('base', 'sft')")["seed"]))

    @property
    def model(self) -> str:
        """Its name without its owner or folder. A miniature has none."""
        model = self.record.get("settings", {}).get("model", MINIATURE)
        return "" if model == MINIATURE else PurePath(model).name

    @property
    def label(self) -> str:
        parts = [self.owner]
        if self.imported:
            parts = ["Imported records, not run here"]
        elif self.record:
            parts += [self.model] * (self.model not in self.owner)
            parts.append(f"{self.record['profile']} profile")
        if self.seeds:
            parts.append(page.seeds(self.seeds))
        return ", ".join(parts)

    def has(self, *arms: str) -> bool:
        return self.results is not None and self.results["arm"].isin(arms).any()

    def table(self, name: str) -> pd.DataFrame | None:
        paths = [folder / f"{self.study}_{name}.csv" for folder in self.folders]
        tables = [
            read_frame(path).assign(part=path.parent.name * (len(paths) > 1))
            for path in paths
            if path.exists()
        ]
        return pd.concat(tables, ignore_index=True) if tables else None

    def transcripts(self) -> list[files.Row]:
        paths = (folder / f"{self.study}_transcripts.jsonl" for folder in self.folders)
        return [row for path in paths if path.exists() for row in files.read_lines(path)]


def published() -> Sweep:
    study = "hacking"
    results = of_study(study, "outcomes:read_results")(
        resources.PUBLISHED / f"{study}_published.csv"
    )
    return Sweep(study, "Published runs, Qwen3-4B", (resources.PUBLISHED,), results)


def control(study: str) -> Sweep:
    return Sweep.read(study, "Our control runs", resources.REFERENCE / "control")


def experiment(*names: str) -> Sweep:
    """Parts of the book's own experiments, pooled. The methods page gives their settings."""
    parts = {n: Sweep.read(PARTS[n].study, "", stored(n)) for n in names}
    first = parts[names[0]]
    owner = f"Our experiments on {first.model}" if first.model else "Our experiments"
    owner += of_study(first.study, "outcomes:condition")(first.record["settings"])
    return dataclasses.replace(
        first,
        owner=owner,
        folders=tuple(sweep.folders[0] for sweep in parts.values()),
        results=pd.concat(
            [
                each.cells.assign(part=each.folders[0].name * (len(names) > 1))
                for each in parts.values()
            ],
            ignore_index=True,
        ),
        record={
            **first.record,
            "changes": {},
            "runs": [run for sweep in parts.values() for run in sweep.record["runs"]],
        },
    )


def yours(namespace: Mapping[str, Any], study: str) -> list[Sweep]:
    """For a report notebook: the sweeps in the folder that its parameter `results` names."""
    results = convert("results", read_parameters(namespace, ["results"]).get("results", ""), str)
    if results and not Path(results).is_dir():
        raise OfftargetError(f"there is no results folder at {results}")
    if not results or Path(results).resolve() == resources.REFERENCE:
        return []
    return list(_under(Path(results), study, "Your runs"))


def sweeps_from(namespace: Mapping[str, Any], study: str) -> list[Sweep]:
    """The reader's sweeps, and then our reference runs at the profile's own settings."""
    return [*yours(namespace, study), *_under(resources.REFERENCE, study, "Our reference runs")]


def _under(top: Path, study: str, owner: str) -> Iterable[Sweep]:
    for folder in (top, *sorted(top.glob("other/*/"))):
        if any(folder.glob(f"{study}.*")):
            yield Sweep.read(study, owner if folder == top else f"{owner} ({folder.name})", folder)
