"""Pieces of a page. Every string that passes through here is escaped, so text stays text."""

import base64
import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from html import escape
from itertools import groupby
from pathlib import PurePath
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
        return "<a part of the book's page>"


def join(pieces: Iterable[Html]) -> Html:
    return Html("\n".join(piece.markup for piece in pieces))


def _escaped(text: object) -> str:
    return escape(str(text)).encode(errors="replace").decode()


def _element(tag: str, text: object, style: str = "") -> str:
    safe = text.markup if isinstance(text, Html) else _escaped(text)
    return f'<{tag} class="{style}">{safe}</{tag}>' if style else f"<{tag}>{safe}</{tag}>"


def paragraph(*sentences: str) -> Html:
    return Html(_element("p", " ".join(filter(None, sentences))))


def answer(finding: str, *sentences: str) -> Html:
    """A chapter's finding in bold, and then its numbers."""
    rest = _escaped(" ".join(filter(None, sentences)))
    return Html(f"<p>{_element('strong', finding)} {rest}</p>")


def link(text: object, address: str) -> Html:
    return Html(f'<a href="{_escaped(address)}">{_escaped(text)}</a>')


def note(text: str) -> Html:
    return Html(_element("p", text, "sweep-note"))


def section(title: str, pieces: Iterable[Html]) -> Html:
    return Html(
        f'<div class="sweep">{_element("p", title, "sweep-title")}{join(pieces).markup}</div>'
    )


def folded(summary: str, pieces: Iterable[Html]) -> Html:
    content = _element("summary", summary) + join(pieces).markup
    return Html(f'<details class="folded">{content}</details>')


def verbatim(text: str) -> Html:
    return Html(_element("pre", text, "commands"))


def table(rows: Sequence[Mapping[str, object]], caption: str) -> Html:
    head = "".join(_element("th", name) for name in rows[0])
    body = "".join(f"<tr>{''.join(_element('td', v) for v in row.values())}</tr>" for row in rows)
    return Html(
        f'<div class="result-table"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody>'
        f"</table></div>{_element('p', caption, 'result-caption')}"
    )


def frame(data: pd.DataFrame, caption: str = "") -> Html:
    """A table, with its fractions to three significant digits."""

    def shown(value: object) -> object:
        if isinstance(value, float):
            return (
                "" if math.isnan(value) else f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
            )
        return value

    rows = [{k: shown(v) for k, v in row.items()} for row in data.to_dict("records")]
    return table(rows, caption) if rows else paragraph("There are no rows to show.")


def own_end(value: object) -> object:
    """A reader's absolute path is theirs alone, so a page shows only its end."""
    return (
        PurePath(value).name if isinstance(value, str) and PurePath(value).is_absolute() else value
    )


def about(record: Mapping[str, Any], checks: pd.DataFrame | None = None) -> Html:
    """What a reader must know before a table's numbers, from its record."""
    changes = ", ".join(f"{k}={own_end(v)}" for k, v in record["changes"].items())
    missing = [f"{r['arm']} seed {r['seed']}" for r in record.get("runs", []) if not r["finished"]]
    failed = [] if checks is None else [*checks.query("state == 'fails'")["check"].unique()]
    model = own_end(record.get("settings", {}).get("model"))
    notes = [
        f"Your runs{f' of {model}' if model else ''}, at the profile {record['profile']}.",
        "That profile only checks the plumbing, and shows nothing."
        * (record["profile"] == "smoke"),
        changes and f"Changed settings: {changes}.",
        missing and f"Missing, because they did not finish: {listed(missing)}.",
        failed and f"The question could not be tested: the runs fail “{'”, “'.join(failed)}”.",
    ]
    pieces = [answer(record["question"])] if "question" in record else []
    pieces += [note(str(each)) for each in notes if each]
    return join([*pieces, *([] if checks is None else [frame(checks.dropna(axis=1, how="all"))])])


def transcripts(rows: Iterable[Mapping[str, Any]]) -> Html:
    return join(
        folded(
            f"{row['arm']}, seed {row['seed']}, step {row['step']}",
            [paragraph(row["prompt"]), verbatim(row["response"])],
        )
        for row in rows
    )


def _inline(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def svg(drawing: Figure) -> bytes:
    content = io.BytesIO()
    with mpl.rc_context({"svg.hashsalt": "offtarget"}):
        drawing.savefig(content, format="svg", metadata={"Date": None, "Creator": None})
    return content.getvalue()


def figure(drawing: Figure, data: pd.DataFrame, caption: str, description: str) -> Html:
    """`data` is what is drawn, for the reader to download, and `description` its alt text."""
    data = data.loc[:, [name for name in data if name != "part" or data[name].any()]]
    plain = data.map(lambda value: float(value) if isinstance(value, Fraction) else value)
    rows = plain.astype(object).where(plain.notna(), None).to_dict("records")
    name = "-".join(re.findall(r"[a-z0-9]+", caption.lower())[:14])
    return Html(
        f'<figure class="result-figure"><div><img src="{_inline("image/svg+xml", svg(drawing))}" '
        f'style="--inches: {drawing.get_figwidth()}" alt="{_escaped(description)}"></div>'
        f'<figcaption class="result-caption">{_escaped(caption)} <a download="{name}.csv" '
        f'href="{_inline("text/csv", as_csv(rows))}">Download the table</a></figcaption></figure>'
    )


def percent(share: float) -> str:
    return "n/a" if pd.isna(share) else f"{float(share):.1%}"


def share_of(count: float, total: float) -> str:
    return f"{count / total:.1%} of {total:.0f}" if total else "n/a"


def p_value(p: float) -> str:
    """With enough digits to show on which side of the level it lies."""
    if p < 1e-4:
        return f"{p:.1e}".replace("e-0", "e-")
    return f"{p:.2g}" if (float(f"{p:.2g}") <= LEVEL) == (p <= LEVEL) else f"{p:.5g}"


def points(estimate: Sequence[float]) -> str:
    """A difference of shares in points, with its interval if it has one."""
    mean, low, high = (100 * value for value in estimate)
    if math.isnan(mean):
        return "n/a"
    return f"{mean:+.1f}" + ("" if math.isnan(low) else f" ({low:+.1f} to {high:+.1f})")


def tested(paired: Paired) -> str:
    mean, low, high = (100 * value for value in paired.estimate)
    test = f" ({low:+.1f} to {high:+.1f}, p = {p_value(paired.p)})" if len(paired) > 1 else ""
    return f"{mean:+.1f} points{test}"


def too_few(paired: Mapping[str, Paired], comparisons: int = 1) -> str:
    """Names what has too few seeds for a paired test, so that it does not read as a null."""
    names = [name for name, own in paired.items() if not own.can_show(comparisons)]
    test = "a corrected paired test" if comparisons > 1 else "a paired test"
    return f"There are too few seeds for {test} of {listed(names)}." if names else ""


def spread(values: pd.Series, form: str) -> str:
    """The mean, and the range if there is one."""
    low, mean, high = map(form.format, (values.min(), values.mean(), values.max()))
    return mean if low == high else f"{mean} ({low} to {high})"


def seeds(numbers: Sequence[int]) -> str:
    spans = [[n for _, n in own] for _, own in groupby(enumerate(numbers), lambda e: e[1] - e[0])]
    named = ", ".join(f"{s[0]} to {s[-1]}" if s[2:] else ", ".join(map(str, s)) for s in spans)
    return f"seed{'s' * (len(numbers) > 1)} {named}"


def listed(items: Iterable[object]) -> str:
    *most, last = map(str, items)
    return f"{', '.join(most)} and {last}" if most else last
