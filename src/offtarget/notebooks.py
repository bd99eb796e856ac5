"""What notebooks call to read their parameters and their run's tables.

papermill itself only warns about an unknown name, so we check them.
"""

import ast
import contextlib
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from offtarget.errors import OfftargetError, unknown
from offtarget.experiment import Experiment, Study, registry, runs
from offtarget.records import files, results
from offtarget.records.files import Row
from offtarget.records.folders import lost_tables, read_record
from offtarget.settings import convert

# How our parameters cells begin, and also the cell that papermill injects.
_HEADING = "# Parameters"


def _assigned(cell: str) -> list[str]:
    """The names that a cell gives values to, in any of Python's ways."""
    names: list[str] = []
    with contextlib.suppress(SyntaxError):  # Such a cell never ran.
        for statement in ast.parse(cell).body:
            match statement:
                case ast.Assign(targets):
                    nodes = [node for target in targets for node in ast.walk(target)]
                case ast.AnnAssign(target, value=ast.expr()) | ast.AugAssign(target):
                    nodes = [target]
                case _:
                    nodes = []
            names += [n.id for n in nodes if isinstance(n, ast.Name) and type(n.ctx) is ast.Store]
    return names


def read_parameters(
    namespace: Mapping[str, Any], names: Collection[str], settings: Collection[str] = ()
) -> dict[str, Any]:
    """The values that a notebook's parameters cells defined, without those left at None.

    A name must be one of the notebook's `names` or one of `settings`. Settings may also come in
    one mapping named `settings`. Variables from the notebook's other cells are not looked at.
    """
    cells = [_assigned(cell) for cell in namespace["In"] if cell.lstrip().startswith(_HEADING)]
    if not cells:
        raise OfftargetError(f"no parameters cell has run: it must begin with {_HEADING!r}")
    known = [*names, *settings, "settings"] if settings else [*names]
    # Only the latest cell, so that a typo which was mended in a live kernel is forgotten.
    for name in cells[-1]:
        if name not in known:
            raise unknown("parameter", name, known)
    given = {name: namespace.get(name) for cell in cells for name in cell if name in known}

    together = given.pop("settings", None) or {}
    if not isinstance(together, dict):
        raise OfftargetError("settings must be a mapping: give it with -y, or each setting with -p")
    for name in together:
        if name not in settings:
            raise unknown("setting", name, settings)
    return together | {name: value for name, value in given.items() if value is not None}


def experiment_and_run(
    namespace: Mapping[str, Any], experiment: Any, *run_names: str
) -> tuple[Any, Row]:
    """A study's `Experiment` as the parameters describe it, and those that name one of its runs."""
    values, run = _values_and_run(namespace, experiment().study, run_names)
    return experiment(**values), run


def study_and_run(namespace: Mapping[str, Any], *run_names: str) -> tuple[Any, Row]:
    """Likewise, for the study that the parameter `study` names."""
    study = registry.find(convert("study", namespace.get("study"), str))
    values, run = _values_and_run(namespace, study, ("study", *run_names))
    del run["study"]
    return Experiment(study, **values), run


def _values_and_run(
    namespace: Mapping[str, Any], study: Study, run_names: Collection[str]
) -> tuple[Row, Row]:
    """An experiment's arguments, its profile among them, and the parameters in `run_names`."""
    values = read_parameters(namespace, ("profile", "out", *run_names), study.setting_names)
    run = {name: values.pop(name) for name in run_names if name in values}
    if "profile" not in values:
        given = {name: run[name] for name in study.given if name in run}
        arm, seed = run.get("arm"), run.get("seed")
        values["profile"] = runs.fitting_profile(study, values, arm, seed, given)
    return values, run


def table(folder: Path, name: str) -> pd.DataFrame:
    """One of a folder's tables, which is empty if the folder has no rows of it."""
    path = folder / "tables" / f"{name}.jsonl"
    return pd.DataFrame(files.read_lines(path) if path.exists() else [])


def checks_of(experiment: Experiment, folder: Path) -> pd.DataFrame:
    """The study's checks on one finished run, beside any finished runs of untrained arms."""
    study, found = experiment.study, {}
    untrained = [arm.name for arm in study.arms if not arm.trains]
    for path in results.members(experiment.home, experiment.id):
        arm = read_record(path / "run.json")["arm"]
        if arm in untrained and not lost_tables(path):
            found[arm] = path
    found[read_record(folder / "run.json")["arm"]] = folder
    with tempfile.TemporaryDirectory() as scratch:
        results.export(list(found.values()), Path(scratch), experiment.description())
        return pd.DataFrame(study.checks(Path(scratch), study.name))
