"""`offtarget render`: execute the report notebooks on result tables, and build the HTML."""

import contextlib
import dataclasses
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import yaml
from filelock import FileLock

from offtarget import addresses, resources
from offtarget.errors import OfftargetError
from offtarget.experiment.registry import built_in_names
from offtarget.machine import cores
from offtarget.pipeline import executed, readers_pages
from offtarget.pipeline.runners import Notebook, Worker, inheritance
from offtarget.records import files, written
from offtarget.records.files import Row
from offtarget.records.results import collect

_MARKER = ".offtarget-book"
_REPORTS, _YOURS = "notebooks/reports", "Your runs"
_MOST_WORKERS = 4


@dataclasses.dataclass(frozen=True)
class _Chapter:
    """`page` is its name in the book. Only a chapter made for a reader's results has a `title`."""

    page: str
    notebook: Notebook
    title: str | None = None


def check_target(out: Path) -> Path:
    """The book's folder, which must be new, empty or an earlier book's."""
    book = out / "book"
    is_ours = (book / _MARKER).exists() or (book / written.LIST).exists()
    if book.exists() and any(book.iterdir()) and not is_ours:
        raise OfftargetError(
            f"{book} holds files that are not a rendered book: choose another --out"
        )
    return book


def render(results: Path | None, out: Path) -> Path:
    """Write `out/book` from the reference results and those in `results`. Returns the front page.

    Every page is made afresh, so that neither changed data nor changed code can leave a stale one.
    """
    book = check_target(out)
    out.mkdir(parents=True, exist_ok=True)
    with FileLock(out / ".lock"), tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch)
        _stage(source, _executed_chapters(results, out), results, _contents())
        _publish(_build_html(source, out), book)
    return book / "index.html"


def render_alone(notebook: Notebook, out: Path, book: Path) -> Path:
    """Write a book of one chapter to the folder `book`, under `out`. Returns its page."""
    page = notebook.output.stem
    notebook.output.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(out / ".lock"), tempfile.TemporaryDirectory() as scratch:
        notebook = dataclasses.replace(notebook, output=executed.free_path(notebook.output))
        _execute([notebook])
        contents = {"format": "jb-book", "root": f"{_REPORTS}/{page}"}
        _stage(Path(scratch), [_Chapter(page, notebook)], None, contents)
        _publish(_build_html(Path(scratch), out), book)
    return book / _REPORTS / f"{page}.html"


def execute_chapters(results: Path | None, out: Path) -> list[Path]:
    """Execute every chapter, a reader's too, and build no HTML. Returns the executed notebooks."""
    out.mkdir(parents=True, exist_ok=True)
    with FileLock(out / ".lock"):
        return [chapter.notebook.output for chapter in _executed_chapters(results, out)]


def _contents() -> Row:
    return yaml.safe_load((resources.ROOT / "_toc.yml").read_text())


def _executed_chapters(results: Path | None, out: Path) -> list[_Chapter]:
    reports, contents = out / _REPORTS, _contents()
    parameters = {"results": str(results.resolve()) if results else ""}
    pages = [each["file"] for part in contents.get("parts", []) for each in part["chapters"]]
    names = [Path(page).name for page in (contents["root"], *pages) if page.startswith(_REPORTS)]
    titled: list[tuple[str | None, Notebook]] = [
        (None, Notebook(f"reports/{name}.ipynb", reports / f"{name}.ipynb", parameters, Path.cwd()))
        for name in names
    ]
    if results:
        titled += readers_pages.chapters(results.resolve(), reports)
    chapters = []
    for title, notebook in titled:
        output = executed.free_path(notebook.output)
        output.unlink(missing_ok=True)
        page = notebook.output.stem
        chapters.append(_Chapter(page, dataclasses.replace(notebook, output=output), title))
    print(f"rendering {len(chapters)} chapters", file=sys.stderr)
    reports.mkdir(parents=True, exist_ok=True)
    _execute([chapter.notebook for chapter in chapters])
    return chapters


def _execute(notebooks: Sequence[Notebook]) -> None:
    """Share the notebooks among a few kernels, which saves starting one for each."""
    count = min(cores(), _MOST_WORKERS, len(notebooks))
    shares = [notebooks[first::count] for first in range(count)]
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(contextlib.closing(Worker())) for _ in shares]
        for worker, share in zip(workers, shares, strict=True):
            worker.send(share, inheritance())
        for worker, share in zip(workers, shares, strict=True):
            if fault := worker.wait():
                begun = [share[0], *(each for each in share if each.output.exists())]
                raise OfftargetError(f"{fault} (in {begun[-1].output})")


def _stage(source: Path, chapters: Sequence[_Chapter], results: Path | None, contents: Row) -> None:
    """Lay out all that Jupyter Book reads: executed notebooks, prose, contents and options."""
    for chapter in chapters:
        notebook = _for_the_book(chapter.notebook.output, chapter.title)
        files.write_json(source / _REPORTS / f"{chapter.page}.ipynb", notebook)
    runs = readers_pages.runs(results) if results else {}
    for name, (title, path) in runs.items():
        notebook = _as_a_runs_page(_for_the_book(path, title))
        files.write_json(source / "notebooks" / "runs" / f"{name}.ipynb", notebook)
    for name in ("book", "examples"):
        shutil.copytree(resources.ROOT / name, source / name)

    for part in contents.get("parts", []):
        if part["caption"] == _YOURS:
            part["chapters"] += [{"file": f"{_REPORTS}/{c.page}"} for c in chapters if c.title]
    (source / "_toc.yml").write_text(yaml.safe_dump(contents))
    config = yaml.safe_load((resources.ROOT / "_config.yml").read_text())
    config["execute"]["execute_notebooks"] = "off"
    # Runs' notebooks are linked from their tables, and would swamp the contents.
    config["only_build_toc_files"] = not runs
    (source / "_config.yml").write_text(yaml.safe_dump(config))


def _for_the_book(path: Path, title: str | None) -> Row:
    """An executed notebook without the reader's own paths, which a published page must not hold."""
    notebook = files.read_json(path)
    notebook["metadata"].pop("papermill", None)
    for cell in notebook["cells"]:
        tags = cell["metadata"].setdefault("tags", [])
        if "injected-parameters" in tags:
            # A downloaded chapter needs these two to know what it is about.
            lines = "".join(cell["source"]).splitlines(keepends=True)
            cell["source"] = [x for x in lines if x.startswith(("# ", "study = ", "sweep = "))]
            tags.append("remove-cell")
    if title:
        first = notebook["cells"][0]
        first["source"] = f"# {title}\n" + "".join(first["source"]).partition("\n")[2]
    return notebook


def _as_a_runs_page(notebook: Row) -> Row:
    """A run's notebook is outside the contents, and shows neither its parameters nor its log."""
    cells = [c for c in notebook["cells"] if "injected-parameters" not in c["metadata"]["tags"]]
    for cell in cells:
        if "parameters" in cell["metadata"]["tags"]:
            cell["metadata"]["tags"].append("remove-cell")
        if "outputs" in cell:
            cell["outputs"] = [each for each in cell["outputs"] if each["output_type"] != "stream"]
    return notebook | {"cells": cells, "metadata": notebook["metadata"] | {"orphan": True}}


def _build_html(source: Path, out: Path) -> Path:
    command = "from jupyter_book.cli.main import main; main()"
    built = subprocess.run(
        [sys.executable, "-Pc", command, "build", "--warningiserror", "--quiet", str(source)],
        capture_output=True,
        text=True,
        check=False,
    )
    if built.returncode:
        with tempfile.NamedTemporaryFile(
            "w", prefix="book-", suffix=".log", dir=out, delete=False
        ) as log:
            log.write(addresses.hidden(built.stdout + built.stderr))
        raise OfftargetError(f"Jupyter Book failed: see {out / Path(log.name).name}")
    return source / "_build" / "html"


def _publish(html: Path, book: Path) -> None:
    """Replace our files in `book` with those in `html`, and leave the user's, such as `.git`."""
    paths = sorted(path for path in html.rglob("*") if path.is_file())
    contents = {path.relative_to(html).as_posix(): path.read_bytes() for path in paths}
    unlisted = []
    if (book / _MARKER).exists() and not (book / written.LIST).exists():
        unlisted = [*contents, *_pages_by_sphinx(book)]
    written.replace(book, "book", contents | {_MARKER: b""}, unlisted)


def _pages_by_sphinx(book: Path) -> list[str]:
    """The pages of a book from a release that left only a marker, and no list of its files."""
    pages = [*book.glob("notebooks/*/*.html"), *book.glob("book/**/*.html")]
    ours = [page for page in pages if b"_static/documentation_options.js" in page.read_bytes()]
    return [page.relative_to(book).as_posix() for page in ours]


def find_results(given: Path | None, out: Path) -> Path | None:
    """The folder of result tables to show, brought up to date with the runs beside it.

    `given` is such a folder or a whole output folder. Without it, `out`'s own runs are shown.
    """
    if given is None:
        if not ((out / "runs").is_dir() or (out / "results" / "audit.json").exists()):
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
        path.stem in built_in_names() or path.with_suffix(".json").exists()
        for path in given.glob("*.csv")
    ):
        raise OfftargetError(f"{given} holds no result table: give a folder that a build wrote")
    return given
