"""A Sphinx extension. Sphinx sees only a chapter's own file change, not its data or the library."""

from typing import Any


def setup(app: Any) -> dict[str, bool]:
    app.connect("env-get-outdated", lambda _app, environment, *_: list(environment.found_docs))
    return {"parallel_read_safe": True}
