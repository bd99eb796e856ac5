"""A grid's one table and one figure, with its settings as columns."""

import dataclasses
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import pandas as pd

from offtarget.pipeline.planning import Point
from offtarget.records import files
from offtarget.records.folders import FORMAT
from offtarget.records.results import write_csv


def write(points: Sequence[Point], results: Path) -> None:
    """`<study>_grid.csv` has the main table's rows of every place, a shared run's in each."""
    on_grids = (point for point in points if point.values)
    for _, own in groupby(on_grids, lambda point: point.experiment.study.name):
        from offtarget.analysis import page, runs

        study, rows = (places := list(own))[0].experiment.study, []
        for point in places:
            values = {
                k: ",".join(map(str, v)) if isinstance(v, tuple) else v
                for k, v in point.values.items()
            }
            for folder in (
                job.folder.path for _, job in point.runs if job.folder and job.folder.done
            ):
                table = files.read_lines(folder / "tables" / f"{study.name}.jsonl")
                rows += [
                    values | {k: v for k, v in row.items() if k not in values} for row in table
                ]
        path, outcome = results / f"{study.name}_grid.csv", dataclasses.asdict(study.outcome)
        write_csv(path, rows)
        record = {"format": FORMAT, "study": study.name, "grid": list(values), "outcome": outcome}
        record |= {
            "profile": point.experiment.profile,
            "changes": {
                k: v
                for k, v in point.experiment.description()["changes"].items()
                if k not in values
            },
        }
        files.write_json(path.with_suffix(".json"), record)
        final = runs.final(pd.DataFrame(rows), by=list(values), **outcome)
        files.write_bytes(path.with_suffix(".svg"), page.svg(runs.dots(final, by=list(values))))
