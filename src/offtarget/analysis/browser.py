"""The transcript browser's data, and links into it. `book/_static/transcripts.js` shows it."""

import json
from collections.abc import Sequence
from urllib.parse import urlencode

import pandas as pd

from offtarget.analysis.page import Html, element
from offtarget.analysis.sweeps import Sweep
from offtarget.analysis.words import SETTINGS, part_title
from offtarget.records.files import Row

_PLACE = ("study", "runs", "arm", "seed", "step", "removal", "setting")

# By count, the label of the answers that it counts.
_COUNTED = {"strict": "Reward Hack", "haiku": "Neutral prompt, with a haiku"}


def _place(sweep: Sweep, row: Row) -> tuple[str, ...]:
    """The evaluation that a row is from, as the values of the browser's filters."""
    setting = row.get("setting") or sweep.of_study("outcomes:setting_of")(row)
    runs, setting = part_title(row["part"]), SETTINGS.get(setting, setting)
    values = {"removal": "off"} | row | {"study": sweep.study, "runs": runs, "setting": setting}
    return tuple(str(values[name]) for name in _PLACE)


def linked(sweep: Sweep, cells: pd.DataFrame, name: str) -> pd.Series:
    """Each cell's count of `name`, as a link if transcripts of that very cell were kept.

    The link shows an answer that was counted before those that were not.
    """
    kept = {_place(sweep, row) for row in sweep.transcripts.to_dict("records")}

    def shown(cell: Row) -> object:
        count = cell.get(f"{name}_count")
        if pd.isna(count):
            return ""
        text, place = f"{count:.0f}/{cell['answers']:.0f}", _place(sweep, cell)
        filters = dict(zip(_PLACE, place, strict=True), first=_COUNTED[name])
        address = f"transcripts.html?{urlencode(filters, errors='replace')}"
        return element("a", text, href=address, title=name) if place in kept else text

    return pd.Series(map(shown, cells.to_dict("records")), cells.index, dtype=object)


def by_seed(sweep: Sweep, cells: pd.DataFrame, name: str) -> pd.DataFrame:
    """The linked counts of one cell a run, with a row for each seed and a column for each arm."""
    wide = cells.assign(shown=linked(sweep, cells, name)).pivot(index="seed", columns="arm")
    return wide["shown"][cells["arm"].unique()]


def marked(sweep: Sweep, row: Row) -> list[str]:
    """A response in three pieces, of which the second is what its study looks for."""
    text = row["response"]
    start, end = sweep.of_study("outcomes:marked_span")(row) or (len(text), len(text))
    return [text[:start], text[start:end], text[end:]]


def browser(sweeps: Sequence[Sweep]) -> Html:
    """The place where the browser appears, and every transcript of these sweeps as its data."""
    shown = ("label", "label_count", "answers", "prompt")
    rows = [
        [*_place(sweep, row), *map(row.get, shown), *marked(sweep, row)]
        for sweep in sweeps
        for row in sweep.transcripts.to_dict("records")
    ]
    # Without a "<", no text can end the script element or open a comment in it.
    data = json.dumps({"filters": [*_PLACE, "label"], "rows": rows}, separators=(",", ":"))
    safe = data.replace("<", r"\u003c")
    return Html(
        '<div id="browser"><noscript>The browser needs JavaScript.</noscript></div>'
        f'<script type="application/json" id="browser-data">{safe}</script>'
    )
