"""A grid's one table and one figure, with its settings as columns."""

import dataclasses
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import pandas as pd

from offtarget.pipeline.planning import Point
from offtarget.records import files, written
from offtarget.records.files import Row
from offtarget.records.folders import FORMAT
from offtarget.records.results import as_csv


def write(points: Sequence[Point], results: Path) -> None:
    """Write `<study>_grid.csv`, `.json` and `.svg` for each study that was built on a grid."""
    on_grids = (point for point in points if point.values)
    for study, its_points in groupby(on_grids, lambda point: point.experiment.study.name):
        name = f"{study}_grid"
        contents = {f"{name}.{ending}": each for ending, each in _files(list(its_points)).items()}
        # Earlier releases kept no list of their files, and always wrote these three together.
        unlisted = list(contents) if all((results / each).exists() for each in contents) else []
        written.replace(results, f"{study} grid", contents, unlisted)


def _files(points: Sequence[Point]) -> dict[str, bytes]:
    from offtarget.analysis import page, runs

    experiment, varied = points[0].experiment, list(points[0].values)
    rows = [row for point in points for row in _rows(point)]
    outcome = dataclasses.asdict(experiment.study.outcome)
    changes = experiment.description()["changes"]
    record = {
        "format": FORMAT,
        "study": experiment.study.name,
        "grid": varied,
        "outcome": outcome,
        "profile": experiment.profile,
        "changes": {name: value for name, value in changes.items() if name not in varied},
    }
    final = runs.final(pd.DataFrame(rows), by=varied, **outcome)
    figure = page.svg(runs.dots(final, by=varied))
    return {"csv": as_csv(rows), "json": files.as_json(record), "svg": figure}


def _rows(point: Point) -> list[Row]:
    """The main table's rows of a point's runs, each beginning with the point's values."""
    values = {
        name: ",".join(map(str, value)) if isinstance(value, tuple) else value
        for name, value in point.values.items()
    }
    table = Path("tables", f"{point.experiment.study.name}.jsonl")
    folders = [job.folder.path for _, job in point.runs if job.folder and job.folder.done]
    rows = [row for folder in folders for row in files.read_lines(folder / table)]
    return [values | {k: v for k, v in row.items() if k not in values} for row in rows]
