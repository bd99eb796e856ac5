"""`offtarget render`: execute the report notebooks on result tables, and build the HTML."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml
from filelock import FileLock

from offtarget import resources
from offtarget.errors import OfftargetError
from offtarget.experiment.registry import own_names
from offtarget.machine import cores
from offtarget.pipeline import own_pages
from offtarget.pipeline.runners import Notebook, Process
from offtarget.records import files, hub
from offtarget.records.files import Row
from offtarget.records.results import collect

_MARKER = ".offtarget-book"
_REPORTS, _YOURS = "notebooks/reports", "Your runs"


def check_target(out: Path) -> Path:
    """The folder that rendering replaces, which must hold nothing of the user's own."""
    book = out / "book"
    if book.exists() and any(book.iterdir()) and not (book / _MARKER).exists():
        raise OfftargetError(
            f"{book} holds files that are not a rendered book: choose another --out"
        )
    return book


def render(results: Path | None, out: Path) -> Path:
    """Write `out/book` from the reference results and those in `results`. Returns the front page.

    Every page is made afresh, so that neither changed data nor changed code can leave a stale one.
    """
    book = check_target(out)
    parameters = {"results": str(results.resolve()) if results else ""}
    reports = out / "notebooks" / "reports"
    contents = yaml.safe_load((resources.ROOT / "_toc.yml").read_text())
    pages = [each["file"] for part in contents.get("parts", []) for each in part["chapters"]]
    names = [Path(page).name for page in (contents["root"], *pages) if page.startswith(_REPORTS)]
    chapters = [
        Notebook(f"reports/{name}.ipynb", reports / f"{name}.ipynb", parameters, Path.cwd())
        for name in names
    ]
    out.mkdir(parents=True, exist_ok=True)
    with FileLock(out / ".lock"), tempfile.TemporaryDirectory() as scratch:
        own = dict(own_pages.chapters(results.resolve(), reports)) if results else {}
        chapters += own.values()
        print(f"rendering {len(chapters)} chapters", file=sys.stderr)
        reports.mkdir(parents=True, exist_ok=True)
        _execute(chapters)
        source = Path(scratch)
        titles = {request.output: title for title, request in own.items()}
        for path in (chapter.output for chapter in chapters):
            _stage_notebook(path, source / _REPORTS / path.name, titles.get(path))
        for name, (title, path) in own_pages.runs(results).items() if results else ():
            _stage_notebook(path, source / "notebooks" / "runs" / f"{name}.ipynb", title, True)
        for part in contents.get("parts", []):
            if part["caption"] == _YOURS:
                part["chapters"] += [{"file": f"{_REPORTS}/{path.stem}"} for path in titles]
        _stage_the_rest(source, contents, any(source.glob("notebooks/runs/*")))
        command = "from jupyter_book.cli.main import main; main()"
        built = subprocess.run(
            [sys.executable, "-c", command, "build", "--warningiserror", "--quiet", str(source)],
            capture_output=True,
            text=True,
            check=False,
        )
        if built.returncode:
            files.write_bytes(out / "book.log", (built.stdout + built.stderr).encode())
            raise OfftargetError(f"Jupyter Book failed: see {out / 'book.log'}")
        _replace(book, source / "_build" / "html")
    return book / "index.html"


def _execute(chapters: list[Notebook]) -> None:
    for chapter in chapters:
        chapter.output.unlink(missing_ok=True)
    count = min(cores(), 4, len(chapters))
    shares = [chapters[first::count] for first in range(count)]
    with contextlib.ExitStack() as stack:
        processes = []
        for share in shares:
            processes.append(Process().begin(share, hub.commits))
            stack.callback(processes[-1].close)
        for share, process in zip(shares, processes, strict=True):
            while (fault := process.poll()) is None:
                time.sleep(0.05)
            if fault:
                begun = [share[0], *(each for each in share if each.output.exists())]
                raise OfftargetError(f"{fault} (in {begun[-1].output})")


def _replace(book: Path, pages: Path) -> None:
    """By renaming, so that an interruption never leaves half of a book."""
    new, old = (book.with_name(f".{age}-book{files.PARTIAL}") for age in ("new", "old"))
    for leftover in (new, old):
        shutil.rmtree(leftover, ignore_errors=True)
    files.write_bytes(new / _MARKER, b"")
    shutil.copytree(pages, new, dirs_exist_ok=True)
    if book.exists():
        book.rename(old)
    new.rename(book)
    shutil.rmtree(old, ignore_errors=True)


def _stage_the_rest(source: Path, contents: Row, has_runs: bool) -> None:
    """Lay out the book's other sources beside the executed notebooks."""
    for name in ("book", "examples"):
        shutil.copytree(resources.ROOT / name, source / name)
    (source / "_toc.yml").write_text(yaml.safe_dump(contents))
    config = yaml.safe_load((resources.ROOT / "_config.yml").read_text())
    config["execute"]["execute_notebooks"] = "off"
    # Runs' notebooks are linked from their tables, and would swamp the contents.
    config["only_build_toc_files"] = not has_runs
    (source / "_config.yml").write_text(yaml.safe_dump(config))


def _stage_notebook(path: Path, target: Path, title: str | None, orphan: bool = False) -> None:
    """Leave out what holds the reader's own paths, which do not belong in a published page."""
    notebook = files.read_json(path)
    notebook["metadata"].pop("papermill", None)
    notebook["metadata"] |= {"orphan": True} if orphan else {}
    cells = [c for c in notebook["cells"] if "injected-parameters" not in c["metadata"]["tags"]]
    for cell in cells if orphan else ():
        cell["metadata"]["tags"] += ["remove-stdout", "remove-stderr"]
        cell["metadata"]["tags"] += ["remove-cell"] * ("parameters" in cell["metadata"]["tags"])
    if title:
        cells[0]["source"] = f"# {title}\n" + "".join(cells[0]["source"]).partition("\n")[2]
    files.write_json(target, notebook | {"cells": cells})


def find_results(given: Path | None, out: Path) -> Path | None:
    """The folder of result tables to show, brought up to date with the runs beside it.

    `given` is such a folder or a whole output folder. Without it, `out`'s own runs are shown.
    """
    if given is None:
        if not (out / "runs").is_dir():
            return None
        given = out
    if not given.is_dir():
        raise OfftargetError(f"there is no results folder at {given}")
    if (given / "runs").is_dir() or (given / "results").is_dir():
        given = given / "results"
    if given.name == "results" and (given.parent / "runs").is_dir():
        if os.access(given.parent, os.W_OK):  # Another's folder is shown as it is.
            collect(given.parent)
    elif not any(
        path.stem in own_names() or path.with_suffix(".json").exists()
        for path in given.glob("*.csv")
    ):
        raise OfftargetError(f"{given} holds no result table: give a folder that a build wrote")
    return given
