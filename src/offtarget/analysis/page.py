"""Pieces of a page. Every string that passes through here is escaped, so text stays text."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape

import matplotlib as mpl
import pandas as pd
from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class Html:
    markup: str

    def _repr_html_(self) -> str:
        return self.markup

    def __repr__(self) -> str:
        return "<a part of the book's page>"


def join(pieces: Iterable[Html]) -> Html:
    return Html("\n".join(piece.markup for piece in pieces))


def _element(tag: str, text: object, style: str = "") -> str:
    safe = escape(str(text)).encode(errors="replace").decode()
    return f'<{tag} class="{style}">{safe}</{tag}>' if style else f"<{tag}>{safe}</{tag}>"


def paragraph(*sentences: str) -> Html:
    return Html(_element("p", " ".join(filter(None, sentences))))


def note(text: str) -> Html:
    return Html(_element("p", text, "sweep-note"))


def section(title: str, pieces: Iterable[Html]) -> Html:
    return Html(
        f'<div class="sweep">{_element("p", title, "sweep-title")}{join(pieces).markup}</div>'
    )


def folded(summary: str, pieces: Iterable[Html], start_open: bool = False) -> Html:
    content = _element("summary", summary) + join(pieces).markup
    return Html(f'<details class="folded"{" open" * start_open}>{content}</details>')


def verbatim(text: str, style: str = "") -> Html:
    return Html(_element("pre", text, f"transcript {style}"))


def table(rows: Sequence[Mapping[str, object]], caption: str) -> Html:
    head = "".join(_element("th", name) for name in rows[0])
    body = "".join(f"<tr>{''.join(_element('td', v) for v in row.values())}</tr>" for row in rows)
    return Html(
        f'<div class="result-table"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody>'
        f"</table></div>{_element('p', caption, 'result-caption')}"
    )


def figure(drawing: Figure, caption: str) -> Html:
    content = io.BytesIO()
    with mpl.rc_context({"svg.hashsalt": "offtarget"}):
        drawing.savefig(content, format="svg", metadata={"Date": None})
    source = f"data:image/svg+xml;base64,{base64.b64encode(content.getvalue()).decode()}"
    return Html(
        f'<img class="result-figure" src="{source}" alt="{escape(caption)}">'
        + _element("p", caption, "result-caption")
    )


def percent(share: float) -> str:
    return "n/a" if pd.isna(share) else f"{share:.1%}"


def listed(items: Iterable[object]) -> str:
    *most, last = map(str, items)
    return f"{', '.join(most)} and {last}" if most else last
