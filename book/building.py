"""A Sphinx extension for what `_config.yml` cannot say."""

from typing import Any

from docutils import nodes
from nbclient import NotebookClient

from offtarget.machine import cores

_create_manager = NotebookClient.create_kernel_manager


def _encrypting_manager(client: NotebookClient) -> Any:
    """Or each kernel would warn that its messages travel in the clear."""
    manager = _create_manager(client)
    if manager.has_trait("transport_encryption"):
        manager.transport_encryption = "auto"
    return manager


def _drop_thebe(_app: Any, _page: str, _template: str, context: Any, _tree: Any) -> None:
    """We have no live code, and the page would declare its constants twice, which is an error."""
    scripts = context.get("script_files", [])
    scripts[:] = [js for js in scripts if "thebe" not in f"{js.filename}{js.attributes}"]


def _show_main_figure_first(_app: Any, tree: nodes.document, _name: str) -> None:
    """Move the output of the cell that is tagged `main-figure` above its section's first code."""
    for cell in list(tree.findall(nodes.container)):
        if "tag_main-figure" in cell["classes"]:
            outputs = [part for part in cell if "cell_output" in part["classes"]]
            cell.children = [part for part in cell if part not in outputs]
            first = next(part for part in cell.parent if "cell" in part["classes"])
            moved = nodes.container("", *outputs, classes=["cell", "main-figure"])
            cell.parent.insert(cell.parent.index(first), moved)


def _use_every_core(app: Any) -> None:
    """Jupyter Book asks for one. The numbering extension does nothing while pages are read."""
    if numbering := app.extensions.get("sphinx_multitoc_numbering"):
        numbering.parallel_read_safe = True
    if all(extension.parallel_read_safe for extension in app.extensions.values()):
        app.parallel = max(app.parallel, min(cores(), 4))


def setup(app: Any) -> dict[str, bool]:
    NotebookClient.create_kernel_manager = _encrypting_manager
    app.connect("builder-inited", _use_every_core)
    # Sphinx sees only a chapter's own file change, not its data or the library.
    app.connect("env-get-outdated", lambda _app, environment, *_: list(environment.found_docs))
    app.connect("doctree-resolved", _show_main_figure_first)
    app.connect("html-page-context", _drop_thebe)
    return {"parallel_read_safe": True}
