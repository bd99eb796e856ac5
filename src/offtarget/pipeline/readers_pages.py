"""The pages that a book gains from a reader's results: more chapters, and their runs' notebooks."""

import re
from collections.abc import Iterator
from pathlib import Path

from offtarget.experiment import registry
from offtarget.experiment.arms import check_name
from offtarget.pipeline.runners import Notebook
from offtarget.records import files
from offtarget.records.files import Row
from offtarget.records.results import notebook_of, sweep_folders, unevaluated_folders


def _records(folder: Path) -> Iterator[Row]:
    for path in sorted(folder.glob("*.json")):
        record = files.read_json(path)
        if isinstance(record, dict) and "study" in record and path.with_suffix(".csv").exists():
            check_name("the study", record["study"])
            yield record


def chapters(results: Path, reports: Path) -> Iterator[tuple[str, Notebook]]:
    """A title and a chapter for each sweep that our chapters do not show, and each grid."""

    def request(notebook: str, name: str, **more: object) -> Notebook:
        parameters = {"results": str(results)} | more
        return Notebook(notebook, reports / f"{name}.ipynb", parameters, Path.cwd())

    if (results / "audit_changes.jsonl").exists():
        yield "Your audit", request("audit_chapter.ipynb", "audit")
    for study in registry.built_in_names():
        for number in range(2, len(sweep_folders(results, study)) + 1):
            title, page = f"Your {study} runs, sweep {number}", f"{study}_yours"
            yield title, request(f"reports/{page}.ipynb", f"{page}_{number}", sweep=number)
        for number, folder in enumerate(unevaluated_folders(results, study), 1):
            if (folder / f"{study}_training.csv").exists():
                title, page = (
                    f"Your {study} training records, {number}",
                    f"{study}_training_{number}",
                )
                yield title, request("training_chapter.ipynb", page, study=study, sweep=number)
    for record in _records(results):
        if "grid" in record:
            name = record["study"]
            yield f"Your grid: {name}", request("grid_chapter.ipynb", f"grid_{name}", study=name)
    for name in _users_studies(results):
        yield f"Your study: {name}", request("study_chapter.ipynb", f"study_{name}", study=name)
        for number in range(2, len(sweep_folders(results, name)) + 1):
            # No study's name has two dashes in a row, so this is no other study's page.
            title, page = f"Your study: {name}, sweep {number}", f"study_{name}--{number}"
            yield title, request("study_chapter.ipynb", page, study=name, sweep=number)


def _users_studies(results: Path) -> list[str]:
    """The names of the studies, other than ours, that have an evaluated sweep."""
    folders = (results, *sorted(results.glob("other/*/")))
    records = (record for folder in folders for record in _records(folder))
    names = {record["study"] for record in records if "outcome" in record and "grid" not in record}
    return sorted(names - set(registry.built_in_names()))


def runs(results: Path) -> dict[str, tuple[str, Path]]:
    """By its page's name, the title and the executed notebook of each run that has one."""
    found = {}
    for folder in (results, *sorted(results.glob("other/*/"))):
        for record in _records(folder):
            for run in record.get("runs", []):
                if path := notebook_of(folder, record["study"], run):
                    title = f"A {record['study']} run: {run['arm']}, seed {run['seed']}"
                    as_text = re.sub(r"([^\w ])", r"\\\1", title)
                    found[f"{record['study']}-{path.stem}"] = as_text, path
    return found
