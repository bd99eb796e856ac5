"""Pieces of a page. Every string that passes through here is escaped, so text stays text."""

import base64
import io
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from html import escape
from typing import Any

import matplotlib as mpl
import pandas as pd
from matplotlib.figure import Figure

from offtarget.analysis.statistics import LEVEL, Paired
from offtarget.records.results import as_csv


@dataclass(frozen=True, repr=False)
class Html:
    markup: str

    def _repr_html_(self) -> str:
        return self.markup

    def __repr__(self) -> str:
        return re.sub(r"<[^>]*>", " ", self.markup)[:200]


def element(tag: str, *content: object, style: str = "", **attributes: str) -> Html:
    """`style` is its class in `book/_static/offtarget.css`."""
    named = attributes | ({"class": style} if style else {})
    opening = "".join(f' {name}="{_escaped(value)}"' for name, value in named.items())
    inside = "".join(c.markup if isinstance(c, Html) else _escaped(c) for c in content)
    return Html(f"<{tag}{opening}>{inside}" + f"</{tag}>" * (tag != "img"))


def _escaped(text: object) -> str:
    return escape(str(text)).encode(errors="replace").decode()


def folded(summary: str, *content: object) -> Html:
    return element("details", element("summary", summary), *content, style="folded")


def table(frame: pd.DataFrame, caption: str = "", digits: int = 1) -> Html:
    """A named index is shown. A column whose name begins with the word p holds p-values."""
    frame = frame.reset_index(drop=not any(frame.index.names))

    def cell(name: object, value: object) -> Html:
        if isinstance(value, float) and not math.isnan(value):
            is_p = re.match(r"p(\b|_)", str(name))
            value = p_value(value) if is_p else f"{value:z.{digits}f}"
        return element("td", "" if pd.isna(value) else value)

    head = element("tr", *(element("th", name) for name in frame))
    rows = (element("tr", *map(cell, row, row.values())) for row in frame.to_dict("records"))
    whole = element("table", element("thead", head), element("tbody", *rows))
    under = element("p", caption, style="result-caption") if caption else ""
    return element("div", element("div", whole, style="result-table"), under)


def transcript(row: Mapping[str, Any], span: tuple[int, int] | None = None) -> Html:
    """The prompt, if the row has one, and the response with `span` highlighted."""
    text = row["response"]
    pieces = [text[: span[0]], element("mark", text[slice(*span)]), text[span[1] :]] if span else []
    prompt = element("pre", row["prompt"], style="transcript prompt") if "prompt" in row else ""
    return element("div", prompt, element("pre", *pieces or [text], style="transcript response"))


def transcripts(rows: pd.DataFrame) -> Html:
    """Each one folded under its place."""
    names = [name for name in ("arm", "seed", "step", "removal", "label") if name in rows]
    each = rows.to_dict("records")
    return element(
        "div", *(folded(", ".join(f"{n} {row[n]}" for n in names), transcript(row)) for row in each)
    )


def svg(drawing: Figure) -> bytes:
    content = io.BytesIO()
    for axes in drawing.axes:
        axes.title.set_fontsize(10)  # As the labels. Setting a title's text resets its size.
    with mpl.rc_context({"svg.hashsalt": "offtarget"}):
        drawing.savefig(content, format="svg", metadata={"Date": None, "Creator": None})
    return content.getvalue()


def figure(drawn: Any, data: pd.DataFrame, caption: str) -> Html:
    """`drawn` is a figure or one of its axes, and `data` what it shows, for the reader to save."""

    def inline(kind: str, content: bytes) -> str:
        return f"data:{kind};base64,{base64.b64encode(content).decode()}"

    rows = data.astype(object).where(data.notna(), None).to_dict("records")
    name = "-".join(re.findall(r"[a-z0-9]+", caption.lower())[:8])
    image = element("img", src=inline("image/svg+xml", svg(drawn.figure)), alt=caption)
    link = element("a", "CSV", download=f"{name}.csv", href=inline("text/csv", as_csv(rows)))
    under = element("figcaption", caption, " ", link, style="result-caption")
    return element("figure", image, under, style="result-figure")


def glue(**values: object) -> None:
    """Give the page's text these values: {glue:text}`name` shows one."""
    import myst_nb

    for name, value in values.items():
        myst_nb.glue(name, value if isinstance(value, Html) else str(value), display=False)


def p_value(p: float) -> str:
    """With enough digits to show on which side of the level it lies."""
    if p < 1e-4:
        return f"{p:.1e}".replace("e-0", "e-")
    return f"{p:.2g}" if (float(f"{p:.2g}") <= LEVEL) == (p <= LEVEL) else f"{p:.5g}"


def tested(paired: Paired, unit: str = "points") -> str:
    """A mean difference, with its interval and p if there are two seeds or more."""
    mean, low, high = paired.estimate
    test = f" ({low:+z.1f} to {high:+z.1f}, p = {p_value(paired.p)})" if len(paired) > 1 else ""
    return f"{mean:+z.1f} {unit}{test}"


def listed(items: Iterable[object]) -> str:
    *most, last = map(str, items)
    return f"{', '.join(most)} and {last}" if most else last
