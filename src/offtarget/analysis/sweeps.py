"""The result tables that a chapter reads: ours, the published ones, and the reader's."""

import functools
import pkgutil
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from offtarget import resources
from offtarget.analysis.tables import read_frame
from offtarget.errors import OfftargetError
from offtarget.records import files
from offtarget.records.files import Row
from offtarget.records.folders import read_record
from offtarget.records.parts import PARTS, main_parts, stored
from offtarget.records.results import sweep_folders, unevaluated_folders
from offtarget.settings import convert

OURS, YOURS = "Our runs", "Your runs"


@dataclass(frozen=True)
class Sweep:
    """A study's tables, pooled over `folders`. Each row names its folder's key as its `part`."""

    study: str
    owner: str
    folders: Mapping[str, Path]

    def of_study(self, name: str) -> Any:
        """The study's version of a function, named as `module:function` in `analysis/<study>/`."""
        return pkgutil.resolve_name(f"offtarget.analysis.{self.study}.{name}")

    def _found(self, ending: str) -> dict[str, Path]:
        """By part, the file `<study><ending>` in each folder that has one."""
        paths = {part: folder / f"{self.study}{ending}" for part, folder in self.folders.items()}
        return {part: path for part, path in paths.items() if path.exists()}

    @functools.cached_property
    def cells(self) -> pd.DataFrame:
        """The main table: counts of held-out answers. It is empty if no run has finished."""
        read = self.of_study("outcomes:read_results")
        return _pooled([read(path).assign(part=part) for part, path in self._found(".csv").items()])

    def table(self, name: str) -> pd.DataFrame:
        """`<study>_<name>.csv`, which is empty if the runs have none."""
        found = self._found(f"_{name}.csv")
        return _pooled([read_frame(path).assign(part=part) for part, path in found.items()])

    @functools.cached_property
    def transcripts(self) -> pd.DataFrame:
        """The sample of answers that the runs kept, a row each."""
        endings = ("_transcripts.jsonl", "_forced_transcripts.jsonl")
        found = (each for ending in endings for each in self._found(ending).items())
        rows = (row | {"part": part} for part, path in found for row in files.read_lines(path))
        return pd.DataFrame(rows)

    def answers(self, arm: str) -> pd.DataFrame:
        """Every held-out answer of an arm's runs, from the parts that store them."""
        rows = (
            row | {"part": part, "seed": int(re.findall(r"seed(\d+)", path.name)[-1])}
            for part, folder in self.folders.items()
            for path in sorted(folder.glob(f"answers/{arm}-seed*.jsonl.gz"))
            for row in files.read_lines(path)
        )
        return pd.DataFrame(rows)

    @functools.cached_property
    def record(self) -> Row:
        """What `<study>.json` says of the settings and the runs. A bare table has none."""
        records = [read_record(path) for path in self._found(".json").values()]
        runs = [run for record in records for run in record.get("runs", [])]
        return records[0] | {"runs": runs} if records else {}

    @property
    def versus(self) -> dict[str, str]:
        """For each arm that ran, the arm that it is tested against, if there is one.

        The record says so. A bare table gets the study's usual comparisons.
        """
        arms = list(self.cells["arm"].unique())
        versus = self.record.get("versus") or self.of_study("outcomes:usual_versus")(arms)
        return {arm: other for arm, other in versus.items() if arm in arms and other}

    def unfinished(self, *arms: str) -> list[str]:
        """The runs of these arms, or of any, that did not finish, as in "joint seed 7"."""
        return [
            f"{run['arm']} seed {run['seed']}"
            for run in self.record.get("runs", [])
            if not run.get("finished", True) and (run["arm"] in arms or not arms)
        ]

    @functools.cached_property
    def checks(self) -> pd.DataFrame:
        """The checks that these runs must pass to have tested anything."""
        return pd.DataFrame(self.of_study("checks:of_sweep")(self) if len(self.cells) else [])


def _pooled(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()


def ours(*names: str) -> Sweep:
    """Parts of the book's own experiments, by their names in `data/reference/parts.yaml`."""
    for name in names:
        if not stored(name).is_dir():
            raise OfftargetError(f"the reference results lack {name}")
    return Sweep(PARTS[names[0]].study, OURS, {name: stored(name) for name in names})


def earlier_pairs() -> Sweep:
    """Our first two laundering pairs. They are no part, since their habit data is not made now."""
    return Sweep("laundering", OURS, {"smol/earlier": resources.REFERENCE / "smol/earlier"})


def published(study: str) -> pd.DataFrame:
    """The authors' figures, as `data/published` holds them."""
    return read_frame(resources.PUBLISHED / f"{study}_published.csv")


def yours(results: object, study: str) -> list[Sweep]:
    """The sweeps in a folder of result tables: the latest build's, and then those under `other`.

    Those with no evaluated run come last.
    """
    given = convert("results", results or "", str)
    if not given:
        return []
    top = Path(given)
    if not top.is_dir():
        raise OfftargetError(f"there is no results folder at {top}")
    folders = sweep_folders(top, study) + unevaluated_folders(top, study)
    return [Sweep(study, YOURS, {f"yours-{n}": each}) for n, each in enumerate(folders, 1)]


def yours_or_ours(results: object, study: str, number: int = 1) -> Sweep:
    """The reader's sweep of that number, or else our runs of the default profile."""
    sweeps = [sweep for sweep in yours(results, study) if len(sweep.cells)]
    number = convert("sweep", number, int)
    if not 1 <= number <= max(len(sweeps), 1):
        raise OfftargetError(
            f"there is no sweep {number} of {study}: the results hold {len(sweeps)}"
        )
    return sweeps[number - 1] if sweeps else ours(*main_parts(study, "smol"))
