"""Run a chapter's cells in this process, and read what they show."""

import ast
import contextlib
import html
import io
import json
import re
from unittest import mock

from offtarget import resources
from offtarget.analysis import page


def words(shown):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", shown.markup)).split())


def cells_of(name):
    cells = json.loads((resources.NOTEBOOKS / "reports" / f"{name}.ipynb").read_text())["cells"]
    code = (cell for cell in cells if cell["cell_type"] == "code")
    return [("".join(cell["source"]), cell["metadata"].get("tags", [])) for cell in code]


def chapter(name, edits=None, **parameters):
    """Its variables, with what it glued as `glued`, and its output as words."""
    variables, text = {"In": [], "glued": {}}, io.StringIO()

    def show(*values):
        for value in values:
            print(words(value) if isinstance(value, page.Html) else value or "")

    def glue(**values):
        variables["glued"] |= {k: getattr(v, "markup", str(v)) for k, v in values.items()}

    with (
        mock.patch("IPython.display.display", show),
        mock.patch.object(page, "glue", glue),
        contextlib.redirect_stdout(text),
    ):
        for code, tags in cells_of(name):
            for old, new in (edits or {}).items():
                code = code.replace(old, new)
            variables["In"].append(code)
            tree = ast.parse(code)
            last = tree.body.pop() if isinstance(tree.body[-1], ast.Expr) else None
            exec(compile(tree, name, "exec"), variables)
            show(last and eval(ast.unparse(last), variables))
            variables |= parameters if "parameters" in tags else {}
    return variables, " ".join(text.getvalue().split())
