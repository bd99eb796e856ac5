"""`offtarget render`: execute the report notebooks on result tables, and build the HTML."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import yaml
from filelock import FileLock

from offtarget import resources
from offtarget.errors import OfftargetError
from offtarget.experiment.registry import own_names
from offtarget.experiment.study import check_name
from offtarget.machine import cores
from offtarget.pipeline.runners import Process, Request
from offtarget.records import files
from offtarget.records.results import collect

_MARKER = ".offtarget-book"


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
    chapters = [
        Request(f"reports/{path.name}", reports / path.name, parameters, Path.cwd())
        for path in sorted(resources.NOTEBOOKS.glob("reports/*.ipynb"))
    ]
    own = dict(_own_chapters(results, reports)) if results else {}
    chapters += own.values()
    out.mkdir(parents=True, exist_ok=True)
    with FileLock(out / ".lock"), tempfile.TemporaryDirectory() as scratch:
        print(f"rendering {len(chapters)} chapters", file=sys.stderr)
        reports.mkdir(parents=True, exist_ok=True)
        _execute(chapters)
        source = Path(scratch)
        _stage(
            source, [chapter.output for chapter in chapters], {r.output: t for t, r in own.items()}
        )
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


def _own_chapters(results: Path, reports: Path) -> Iterator[tuple[str, Request]]:
    """A title and a chapter for each user's study and each grid among the results."""
    for path in sorted(results.glob("*.json")):
        record = files.read_json(path)
        if isinstance(record, dict) and "outcome" in record and path.with_suffix(".csv").exists():
            check_name("the study", name := record["study"])
            kind = "grid" if "grid" in record else "study"
            if kind == "grid" or name not in own_names():
                parameters = {"results": str(results.resolve()), "study": name}
                output = reports / f"{kind}_{name}.ipynb"
                yield (
                    f"Your {kind}: {name}",
                    Request(f"{kind}_chapter.ipynb", output, parameters, Path.cwd()),
                )


def _execute(chapters: list[Request]) -> None:
    for chapter in chapters:
        chapter.output.unlink(missing_ok=True)
    count = min(cores(), 4, len(chapters))
    shares = [chapters[first::count] for first in range(count)]
    with contextlib.ExitStack() as stack:
        processes = []
        for share in shares:
            processes.append(Process(share, {}))
            stack.callback(processes[-1].stop)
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


def _stage(source: Path, executed: list[Path], titles: Mapping[Path, str]) -> None:
    """Lay out the book's sources with the executed chapters in place of the stored ones."""
    for name in ("book", "examples"):
        shutil.copytree(resources.ROOT / name, source / name)
    contents = yaml.safe_load((resources.ROOT / "_toc.yml").read_text())
    if own := [{"file": f"notebooks/reports/{path.stem}"} for path in titles]:
        contents["parts"].insert(0, {"caption": "Your experiments", "chapters": own})
    (source / "_toc.yml").write_text(yaml.safe_dump(contents))
    config = yaml.safe_load((resources.ROOT / "_config.yml").read_text())
    config["execute"]["execute_notebooks"] = "off"
    (source / "_config.yml").write_text(yaml.safe_dump(config))
    for path in executed:
        notebook = json.loads(path.read_bytes())
        # These two hold the reader's own paths, which do not belong in a published page.
        del notebook["metadata"]["papermill"]
        notebook["cells"] = [
            cell
            for cell in notebook["cells"]
            if "injected-parameters" not in cell["metadata"]["tags"]
        ]
        if path in titles:
            first = notebook["cells"][0]
            rest = "".join(first["source"]).partition("\n")[2]
            first["source"] = f"# {titles[path]}\n{rest}"
        files.write_json(source / "notebooks" / "reports" / path.name, notebook)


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
