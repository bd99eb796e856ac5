"""Run a chapter's cells in this process, and read what they show."""

import ast
import contextlib
import html
import io
import json
import re
from collections import Counter
from unittest import mock

import pandas as pd
from matplotlib.ticker import FixedLocator

from offtarget import resources
from offtarget.analysis import drawing, page


def words(shown):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", shown.markup)).split())


def drawn_series(figure):
    """The values of each line, set of dots and set of bars, along each axis that is a scale."""
    for axes in figure.axes:
        for line in axes.lines:
            if line.get_gid() != drawing.SUMMARY:
                for axis, values in zip((axes.xaxis, axes.yaxis), line.get_data(), strict=True):
                    if not names_its_places(axis):
                        yield values
        for bars in axes.containers:
            yield bars.datavalues


def names_its_places(axis):
    """Whether an axis has a strip for each of some names, and no scale."""
    named = isinstance(axis.get_major_locator(), FixedLocator) and axis.get_inverted()
    return named or axis.get_converter() is not None


def check_download(figure, data):
    """Each drawn series must lie in one column, and a measured column must be drawn whole."""

    def counted(values):
        return Counter(pd.Series(values, dtype=float).dropna().round(6))

    numbers = data.infer_objects().select_dtypes("number")
    columns = {name: counted(values) for name, values in numbers.items()}
    series = [counted(values) for values in drawn_series(figure)]
    for values in series:
        assert any(values <= column for column in columns.values()), f"{values} is not in the data"
    everything = sum(series, Counter())
    for name, column in columns.items():
        if numbers[name].dtype == float and name not in ("seed", "step"):
            assert column <= everything, f"the column {name} is not what is drawn"


def labels_of(figure):
    """Its titles, its axes' labels, the names of its strips and its legends."""
    texts = [text for legend in figure.legends for text in legend.get_texts()]
    for axes in figure.axes:
        texts += [axes.title, axes.xaxis.label, axes.yaxis.label]
        texts += axes.get_yticklabels() if names_its_places(axes.yaxis) else []
    return [text.get_text() for text in texts]


def cells_of(name):
    cells = json.loads((resources.NOTEBOOKS / "reports" / f"{name}.ipynb").read_text())["cells"]
    code = (cell for cell in cells if cell["cell_type"] == "code")
    return [("".join(cell["source"]), cell["metadata"].get("tags", [])) for cell in code]


def chapter(name, edits=None, drawn_as=("svg",), **parameters):
    """Its variables, with what it glued as `glued` and showed as `markup`, and that as words.

    Every figure's download is checked against what the figure draws.
    """
    variables, text = {"In": [], "glued": {}, "markup": "", "labels": []}, io.StringIO()

    def show(*values):
        for value in values:
            variables["markup"] += getattr(value, "markup", "")
            print(words(value) if isinstance(value, page.Html) else value or "")

    def glue(**values):
        variables["glued"] |= {k: getattr(v, "markup", str(v)) for k, v in values.items()}

    def figure(drawn, data, *rest, **named):
        check_download(drawn.figure, data)
        variables["labels"] += labels_of(drawn.figure)
        return make_figure(drawn, data, *rest, **named)

    def saved(drawn, kind, metadata):
        """A PDF takes as long as the SVG, and the rendered book's tests make every one."""
        return save(drawn, kind, metadata) if kind in drawn_as else b""

    make_figure, save = page.figure, page._saved
    with (
        mock.patch.object(page, "_saved", saved),
        mock.patch.object(page, "figure", figure),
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
