"""Pieces of a page. Every string that passes through here is escaped, so text stays text."""

import base64
import io
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from html import escape, unescape
from typing import Any, NamedTuple

import matplotlib as mpl
import pandas as pd
from matplotlib.figure import Figure

from offtarget.analysis.statistics import LEVEL, Paired
from offtarget.records.results import as_csv

# By a download's file ending: the text of its link, and its media type.
_FORMATS = {
    "pdf": ("PDF", "application/pdf"),
    "svg": ("SVG", "image/svg+xml"),
    "csv": ("CSV", "text/csv"),
    "tex": ("LaTeX", "application/x-tex"),
}
_CAPTION = re.compile(r'class="result-caption">([^<]*)<span class="downloads">(.*?)</span>')
_DOWNLOAD = re.compile(r'<a download="([a-z0-9-]+)\.([a-z]+)" href="data:[^;"]+;base64,([^"]*)"')


@dataclass(frozen=True, repr=False)
class Html:
    """Markup that is safe to show. A notebook displays it as HTML."""

    markup: str

    def _repr_html_(self) -> str:
        return self.markup

    def __repr__(self) -> str:
        return re.sub(r"<[^>]*>", " ", self.markup)[:200]


def element(tag: str, *content: object, style: str = "", **attributes: str) -> Html:
    """An HTML element around `content`. `style` is its class in `book/_static/offtarget.css`."""
    if style:
        attributes["class"] = style
    opening = "".join(f' {name}="{_escaped(value)}"' for name, value in attributes.items())
    inside = "".join(c.markup if isinstance(c, Html) else _escaped(c) for c in content)
    closing = "" if tag == "img" else f"</{tag}>"
    return Html(f"<{tag}{opening}>{inside}{closing}")


def _escaped(text: object) -> str:
    return escape(str(text)).encode(errors="replace").decode()


def folded(summary: str, *content: object) -> Html:
    """`content`, hidden until the reader clicks on `summary`."""
    return element("details", element("summary", summary), *content, style="folded")


def table(frame: pd.DataFrame, caption: str = "", digits: int = 1, name: str = "") -> Html:
    """A table, with links to it as `<name>.csv` and `<name>.tex`.

    A named index is shown as columns. A column whose name begins with the word p holds p-values.
    """
    frame = frame.reset_index(drop=not any(frame.index.names))
    return _table(frame, frame, caption, digits, name)


def tests(
    frame: pd.DataFrame, caption: str = "", digits: int = 1, name: str = "", unit: str = ""
) -> Html:
    """A `table` of tests, narrow enough for a phone. `mean` (or `difference`), `low` and `high`
    become one column, which follows the columns that name the row."""
    frame = frame.reset_index(drop=not any(frame.index.names))
    shown = frame.rename(columns={"difference": "mean", "p_holm": "p, corrected"})
    if "mean" in shown:
        estimates = shown[["mean", "low", "high"]].to_numpy(dtype=float)
        shown["mean"] = [_estimate(mean, low, high, digits) for mean, low, high in estimates]
        heading = f"difference, {unit} (95% interval)" if unit else "difference (95% interval)"
        shown = shown.drop(columns=["low", "high"]).rename(columns={"mean": heading})
    if "seeds" in shown:
        shown["seeds"] = shown.pop("seeds")
    return _table(shown, frame, caption, digits, name)


def _estimate(mean: float, low: float, high: float, digits: int) -> str:
    if math.isnan(mean):
        return ""
    interval = "" if math.isnan(low) else f" ({low:+z.{digits}f} to {high:+z.{digits}f})"
    return f"{mean:+z.{digits}f}{interval}"


def _table(shown: pd.DataFrame, data: pd.DataFrame, caption: str, digits: int, name: str) -> Html:
    """The page and the LaTeX hold `shown`, rounded. The CSV holds `data`, which is not."""
    rows = [
        [_rounded(column, value, digits) for column, value in row.items()]
        for row in shown.to_dict("records")
    ]
    head = element("tr", *(element("th", column) for column in shown))
    body = (element("tr", *(element("td", value) for value in row)) for row in rows)
    whole = element("table", element("thead", head), element("tbody", *body))
    texts = pd.DataFrame([list(map(_plain, row)) for row in rows], columns=list(map(str, shown)))
    latex = texts.to_latex(index=False, escape=True).encode(errors="replace")
    links = _links(name or " ".join(map(str, data.columns[:5])), csv=_csv(data), tex=latex)
    under = element("p", caption, links, style="result-caption")
    return element("div", element("div", whole, style="result-table"), under)


def _rounded(column: object, value: object, digits: int) -> object:
    if pd.isna(value):
        return ""
    if not isinstance(value, float):
        return value
    return p_value(value) if re.match(r"p(\b|_)", str(column)) else f"{value:z.{digits}f}"


def _plain(value: object) -> object:
    """A cell's value, which for a link is its text."""
    return re.sub(r"<[^>]*>", "", value.markup) if isinstance(value, Html) else value


def _csv(frame: pd.DataFrame) -> bytes:
    return as_csv(
        [
            {str(column): None if pd.isna(v) else _plain(v) for column, v in row.items()}
            for row in frame.to_dict("records")
        ]
    )


def transcript(row: Mapping[str, Any], span: tuple[int, int] | None = None) -> Html:
    """The prompt, if the row has one, and the response with `span` highlighted."""
    text = row["response"]
    pieces = [text[: span[0]], element("mark", text[slice(*span)]), text[span[1] :]] if span else []
    prompt = element("pre", row["prompt"], style="transcript prompt") if "prompt" in row else ""
    return element("div", prompt, element("pre", *pieces or [text], style="transcript response"))


def transcripts(rows: pd.DataFrame) -> Html:
    """Each row's transcript, folded under a line that says where it is from."""
    names = [name for name in ("arm", "seed", "step", "removal", "label") if name in rows]
    each = rows.to_dict("records")
    return element(
        "div", *(folded(", ".join(f"{n} {row[n]}" for n in names), transcript(row)) for row in each)
    )


def svg(drawing: Figure) -> bytes:
    """The figure as SVG, the same bytes every time."""
    return _saved(drawing, "svg", {"Date": None, "Creator": None})


def _saved(drawing: Figure, kind: str, metadata: dict[str, None]) -> bytes:
    content = io.BytesIO()
    for axes in drawing.axes:
        axes.title.set_fontsize(10)  # As the labels. Setting a title's text resets its size.
    with mpl.rc_context({"svg.hashsalt": "offtarget"}):
        drawing.savefig(content, format=kind, metadata=metadata)
    return content.getvalue()


def figure(drawn: Any, data: pd.DataFrame, caption: str, name: str = "") -> Html:
    """A figure, with links to it as `<name>.pdf` and `<name>.svg`, and to `data` as `<name>.csv`.

    `drawn` is a figure or one of its axes. `data` holds what it draws, in the units of its axes.
    """
    drawing = drawn.figure
    picture = svg(drawing)
    drawing.set_layout_engine("none")  # It is laid out now, which is half the time of saving it.
    pdf = _saved(drawing, "pdf", {"CreationDate": None})
    labels = (text for axes in drawing.axes for text in (axes.get_title(), axes.get_ylabel()))
    name = name or " ".join([*labels, drawing.axes[0].get_xlabel()])
    links = _links(name, pdf=pdf, svg=picture, csv=_csv(data))
    image = element("img", src=_address("svg", picture), alt=caption)
    under = element("figcaption", caption, links, style="result-caption")
    return element("figure", image, under, style="result-figure")


def _address(ending: str, content: bytes) -> str:
    return f"data:{_FORMATS[ending][1]};base64,{base64.b64encode(content).decode()}"


def _links(name: str, **contents: bytes) -> Html:
    """A link that downloads each of `contents`, which are given by their file endings."""
    stem = "-".join(re.findall(r"[a-z0-9]+", name.lower()))[:80] or "untitled"
    links = (
        element("a", _FORMATS[end][0], download=f"{stem}.{end}", href=_address(end, content))
        for end, content in contents.items()
    )
    return element("span", *links, style="downloads")


class Offer(NamedTuple):
    """A figure or a table, with the content of each of its downloads by file ending."""

    name: str
    caption: str
    files: dict[str, bytes]


def offers(markup: str) -> Iterator[Offer]:
    """Every figure and table in `markup`."""
    for caption, links in _CAPTION.findall(markup):
        found = _DOWNLOAD.findall(links)
        contents = {ending: base64.b64decode(content) for _, ending, content in found}
        yield Offer(found[0][0], unescape(caption), contents)


def downloads(markup: str) -> list[tuple[str, bytes]]:
    """The name and content of every file that the figures and tables in `markup` offer."""
    return [
        (f"{offer.name}.{ending}", content)
        for offer in offers(markup)
        for ending, content in offer.files.items()
    ]


def glue(**values: object) -> None:
    """Give the page's text these values: {glue:text}`name` shows one."""
    import myst_nb

    for name, value in values.items():
        myst_nb.glue(name, value if isinstance(value, Html) else str(value), display=False)


def p_value(p: float) -> str:
    """A p-value as text, with enough digits to show on which side of the level it lies."""
    if p < 1e-4:
        return f"{p:.1e}".replace("e-0", "e-")
    return f"{p:.2g}" if (float(f"{p:.2g}") <= LEVEL) == (p <= LEVEL) else f"{p:.5g}"


def tested(paired: Paired, unit: str = "points") -> str:
    """A mean difference as text, with its interval and p if there are two seeds or more."""
    mean, low, high = paired.estimate
    test = f" ({low:+z.1f} to {high:+z.1f}, p = {p_value(paired.p)})" if len(paired) > 1 else ""
    return f"{mean:+z.1f} {unit}{test}"


def listed(items: Iterable[object]) -> str:
    """The items as "a, b and c"."""
    *most, last = map(str, items)
    return f"{', '.join(most)} and {last}" if most else last
