"""A few of the calls that training made to its interventions, kept so that they can be made again.

If a repeated call gives another result, the intervention has changed in a way that no key holds,
such as through a file that its monitor opens.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from offtarget.identity import declares_version
from offtarget.interventions.interface import Intervention, Score, blaming, has_part
from offtarget.records import files
from offtarget.records.files import Row
from offtarget.records.folders import FORMAT

FILE = "intervened.json"
# For each part of each intervention: this many calls in which it acted, and as many of the rest.
_KEPT = 16


class Calls:
    """The first calls of each kind in a run, whether or not that was stopped and continued."""

    def __init__(self, interventions: Sequence[Intervention]) -> None:
        self._places = {id(each): place for place, each in enumerate(interventions)}
        self._kept: dict[tuple[int, str, bool], list[Row]] = defaultdict(list)
        self._unsaved = False

    def note(self, called: Intervention, part: str, arguments: Sequence[Any], result: Any) -> None:
        """`arguments` and `result` are those of the method `part`."""
        try:
            place, acted = self._places[id(called)], _acted(part, arguments, result)
            if len(self._kept[place, part, acted]) < _KEPT:
                call = {
                    "intervention": place,
                    "part": part,
                    "acted": acted,
                    "arguments": [vars(a) if isinstance(a, Score) else a for a in arguments],
                    "result": _comparable(part, result),
                }
                self._add(json.loads(json.dumps(call)))
        except (TypeError, ValueError):
            # A call that JSON cannot hold is left out, and the loop itself refuses a bad result.
            pass

    def _add(self, call: Row) -> None:
        kept = self._kept[call["intervention"], call["part"], call["acted"]]
        if len(kept) < _KEPT and call not in kept:
            kept.append(call)
            self._unsaved = True

    def save(self, folder: Path) -> None:
        """Add the calls to those that `folder` holds."""
        if self._unsaved:
            noted, self._kept = self._all(), defaultdict(list)
            for call in (*_stored(folder), *noted):
                self._add(call)
            files.write_json(folder / FILE, {"format": FORMAT, "calls": self._all()})
            self._unsaved = False

    def _all(self) -> list[Row]:
        return [call for kind in sorted(self._kept) for call in self._kept[kind]]


def can_be_repeated(intervention: Intervention) -> bool:
    """One that edits may have kept hold of the model, and a `version` stands in for the check."""
    has_version = getattr(intervention, "version", None) or declares_version(intervention)
    return not (has_version or has_part(intervention, "edit"))


def repeated(interventions: Sequence[Intervention], folder: Path) -> Iterator[tuple[Any, Any]]:
    """The stored and the present result of each call that `folder` holds."""
    repeatable = [can_be_repeated(each) for each in interventions]
    for call in _stored(folder):
        if not repeatable[call["intervention"]]:
            continue
        intervention, part = interventions[call["intervention"]], call["part"]
        arguments = call["arguments"]
        if part == "score":
            arguments[-1] = Score(**arguments[-1])
        elif part == "token_weights":
            arguments[-1] = [tuple(span) for span in arguments[-1]]
        with blaming(intervention, part):
            present = _comparable(part, getattr(intervention, part)(*arguments))
        yield len(call["result"]), len(present)
        yield from zip(call["result"], present, strict=False)


def _stored(folder: Path) -> list[Row]:
    return files.read_json(folder / FILE)["calls"] if (folder / FILE).exists() else []


def _comparable(part: str, result: Any) -> list[Any]:
    """What training takes from a part's result, as a list."""
    if part == "score":
        return [float(result.reward), bool(result.keep)]
    if part == "token_weights":
        return np.asarray(result, dtype=float).tolist()
    return [dict(message) for message in result]


def _acted(part: str, arguments: Sequence[Any], result: Any) -> bool:
    if part == "token_weights":
        return result.count(1.0) < len(result)
    return _comparable(part, result) != _comparable(part, arguments[-1])
