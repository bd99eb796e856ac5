"""`offtarget export`: the book's figures and tables, as files for a paper."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from offtarget.analysis import page, sweeps
from offtarget.errors import OfftargetError
from offtarget.experiment.registry import built_in_names
from offtarget.pipeline.render import execute_chapters
from offtarget.records import files, written
from offtarget.records.results import as_csv

CAPTIONS = "captions.csv"


def export(results: Path | None, out: Path, target: Path) -> int:
    """Write what each chapter offers for download to a folder of its name under `target`.

    Returns the number of figures and tables.
    """
    if target.exists() and not target.is_dir():
        raise OfftargetError(f"{target} is a file: give --to a folder")
    # A study's page for a reader's runs shows ours while there are none.
    unused = [
        f"{study}_yours"
        for study in built_in_names()
        if not any(len(sweep.cells) for sweep in sweeps.yours(str(results or ""), study))
    ]
    contents: dict[str, bytes] = {}
    captions = []
    for notebook in execute_chapters(results, out):
        chapter = notebook.name.partition(".")[0]
        if chapter in unused:
            continue
        for offer in offered_by(notebook):
            stem = f"{chapter}/{offer.name}"
            contents |= {f"{stem}.{ending}": content for ending, content in offer.files.items()}
            kind = "figure" if "svg" in offer.files else "table"
            captions.append({"name": stem, "kind": kind, "caption": offer.caption})
    written.replace(target, "export", contents | {CAPTIONS: as_csv(captions)})
    return len(captions)


def offered_by(notebook: Path) -> Iterator[page.Offer]:
    """An executed notebook's figures and tables. A name that recurs is numbered from 2."""
    cells = files.read_json(notebook)["cells"]
    outputs = [output.get("data", {}) for cell in cells for output in cell.get("outputs", [])]
    taken: set[str] = set()
    for output in outputs:
        for offer in page.offers("".join(output.get("text/html", ""))):
            numbered = (f"{offer.name}-{number}" for number in itertools.count(2))
            name = next(n for n in itertools.chain([offer.name], numbered) if n not in taken)
            taken.add(name)
            yield offer._replace(name=name)
