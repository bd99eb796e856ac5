"""A Sphinx extension that offers each chapter as a notebook, and says where the code is."""

import re
from html import escape
from pathlib import Path
from typing import Any

import nbformat
from docutils import nodes
from myst_nb.ext.glue.crossref import read_glue_cache

from offtarget.pipeline import source_code

_CHAPTERS = "notebooks/reports/"
_PLACEHOLDER = "<!-- The rendered book says here where its code is. -->"


def as_download(notebook: Any, glued: dict[str, Any]) -> Any:
    """A chapter with no outputs, whose text holds its numbers in place of their glue markers."""

    def number(marker: re.Match[str]) -> str:
        return glued[marker[1]]["data"]["text/plain"].strip("'")

    cells = []
    for cell in notebook.cells:
        tags = cell.metadata.get("tags", [])
        cell.metadata = {"tags": tags} if tags else {}
        if cell.cell_type == "markdown":
            cell.source = re.sub(r"{glue:text}`(\w+)`", number, cell.source)
        elif cell.cell_type == "code":
            cell.outputs, cell.execution_count = [], None
        if "injected-parameters" in tags:
            if "=" not in cell.source:
                continue
            # It names one of a reader's studies or sweeps. The true path is private.
            cell.source = cell.source.rstrip() + '\nresults = "out/results"'
        cells.append(cell)
    return nbformat.v4.new_notebook(
        cells=cells, metadata={"kernelspec": notebook.metadata.kernelspec}
    )


def _offer_notebook(app: Any, tree: nodes.document, name: str) -> None:
    """Write the notebook beside its page, and link to it under the page's title."""
    if not name.startswith(_CHAPTERS):
        return
    notebook = nbformat.read(app.env.doc2path(name), as_version=4)
    glued = read_glue_cache(app.env.mystnb_config.output_folder, name)
    target = Path(app.outdir, f"{name}.ipynb")
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(nbformat.writes(as_download(notebook, glued)), encoding="utf-8")

    file = escape(target.name)
    link = f'<a href="{file}" download="{file}">Download as a notebook</a>'
    title = next(tree.findall(nodes.title))
    title.parent.insert(
        title.parent.index(title) + 1,
        nodes.raw("", f'<p class="notebook-link">{link}</p>', format="html"),
    )


def _find_code(app: Any) -> None:
    app.env.code_address = source_code.address()
    sources = source_code.project_files()
    app.env.has_archive = bool(sources)
    if sources:
        Path(app.outdir).mkdir(parents=True, exist_ok=True)
        source_code.write_archive(sources, Path(app.outdir, source_code.ARCHIVE))


def _links_to_code(app: Any, page: str) -> str:
    """A sentence of HTML for a page, which is empty if neither place is known."""
    links = []
    if address := app.env.code_address:
        links.append(f'at <a href="{address}">{address.removeprefix("https://")}</a>')
    if app.env.has_archive:
        archive = "../" * page.count("/") + source_code.ARCHIVE
        links.append(f'in <a href="{archive}" download>{source_code.ARCHIVE}</a>')
    return f"The code of this book is {' and '.join(links)}." if links else ""


def _fill_placeholder(app: Any, page: str, source: list[str]) -> None:
    source[0] = source[0].replace(_PLACEHOLDER, _links_to_code(app, page))


def _fill_footer(app: Any, page: str, _template: str, context: Any, _tree: Any) -> None:
    context["theme_extra_footer"] = _links_to_code(app, page)


def setup(app: Any) -> dict[str, bool]:
    app.connect("builder-inited", _find_code)
    app.connect("source-read", _fill_placeholder)
    app.connect("doctree-resolved", _offer_notebook)
    # Before the theme drops the parts of a footer that are empty.
    app.connect("html-page-context", _fill_footer, priority=400)
    return {"parallel_read_safe": True}
