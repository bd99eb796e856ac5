"""The transcript browser's markup and data. `book/_static/transcripts.js` filters and shows it."""

import json
from collections.abc import Sequence

from offtarget.analysis.page import Html
from offtarget.analysis.sweeps import Sweep, experiment, of_study
from offtarget.records.files import Row
from offtarget.records.parts import PARTS, stored

_FILTERS = ("study", "runs", "arm", "seed", "step", "removal", "label")


def marked(row: Row) -> list[str]:
    """A response in three pieces, of which the second is what its study looks for."""
    text = row["response"]
    start, end = of_study(row["study"], "outcomes:marked_span")(row) or (len(text), len(text))
    return [text[:start], text[start:end], text[end:]]


def browser(sweeps: Sequence[Sweep]) -> Html:
    """For these sweeps and all of the book's experiments."""
    rows = {}
    for sweep in (
        *sweeps,
        *(experiment(name) for name, part in PARTS.items() if part.arms and stored(name).exists()),
    ):
        for row in sweep.transcripts():
            own = row | {"study": sweep.study, "runs": sweep.owner}
            # Parts that share a start hold the same answers of it.
            place = tuple(str(own.get(name, "off")) for name in _FILTERS)
            rows[place] = [*place, row["label_count"], row["answers"], row["prompt"], *marked(own)]
    # Without a "<", no text can end the script element or open a comment in it.
    data = json.dumps({"filters": _FILTERS, "rows": list(rows.values())}, separators=(",", ":"))
    safe = data.replace("<", r"\u003c")
    return Html(
        '<div id="browser"><noscript>The browser needs JavaScript.</noscript></div>'
        f'<script type="application/json" id="browser-data">{safe}</script>'
    )
