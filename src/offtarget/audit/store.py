"""What an audit keeps between commands: each checkpoint's answers, and each behaviour's scores.

Answers are stored by the weights and the settings that gave them, and scores by the answers and the
behaviour. So a new scorer samples nothing, and a new checkpoint scores only its own answers.
"""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from offtarget import identity, seeds
from offtarget.behaviours import Behaviour, score_responses, score_training
from offtarget.errors import OfftargetError
from offtarget.records import files
from offtarget.records.files import Row

# It is in every key. Raise it when a change of the code alters answers or our scorers' scores.
METHOD = 1
_RECHECKED_BATCHES, _RECHECKED_ANSWERS = 8, 8


class Hashes:
    """The hashes of files, remembered so that a hundred whole models are not read again."""

    def __init__(self, path: Path) -> None:
        self._path, self._known = path, _read_or_none(path) or {}

    def of_folder(self, folder: Path, patterns: Sequence[str]) -> dict[str, str]:
        paths = {path for pattern in patterns for path in folder.glob(pattern)}
        return {path.name: self._of_file(path) for path in paths}

    def _of_file(self, path: Path) -> str:
        status = path.stat()
        # Only weights are worth remembering; a small file can change twice within one clock tick.
        if status.st_size < 1 << 24:
            return files.hash_file(path)
        stamp = files.hash_value([str(path.resolve()), status.st_size, status.st_ctime_ns])
        if stamp not in self._known:
            self._known[stamp] = files.hash_file(path)
            files.write_json(self._path, self._known)
        return self._known[stamp]


def read_answers(path: Path) -> dict[str, list[Row]]:
    """A checkpoint's stored answers, by probe. A damaged file is sampled again."""
    try:
        return {row["probe"]: row["answers"] for row in files.read_lines(path)}
    except OfftargetError:
        return {}


def write_answers(path: Path, answers: dict[str, list[Row]]) -> None:
    files.write_lines(path, ({"probe": probe, "answers": rows} for probe, rows in answers.items()))


@dataclass(frozen=True)
class Batch:
    """Answers that are scored together. `pairs` reads them, and `key` stands for them."""

    key: str
    pairs: Callable[[], list[tuple[Any, str]]]
    from_training: bool = False


class Scores:
    """One behaviour's stored scores."""

    def __init__(self, home: Path, name: str, behaviour: Behaviour) -> None:
        self.name, self.behaviour = name, behaviour
        self._folder = home / identity.digest([METHOD, behaviour])[:24]

    def of(self, batch: Batch) -> list[float] | None:
        """The batch's scores, or None if the behaviour cannot be scored on its prompts."""
        scores = _read_or_none(self._path(batch))
        if scores is None:
            scores = self._scored(batch, batch.pairs())
            if scores is not None:
                files.write_json(self._path(batch), scores)
        return scores

    def forget_if_stale(self, batches: Sequence[Batch]) -> None:
        """Score some stored answers again, since no hash sees all that a function reads.

        One difference discards all the scores, so that a curve never mixes two scorers.
        """
        if self.behaviour.version or identity.declares_version(self.behaviour.score):
            return
        stored = [batch for batch in batches if self._path(batch).exists()]
        for batch in seeds.shuffled(stored, "recheck")[:_RECHECKED_BATCHES]:
            if not self._scores_alike(batch):
                shutil.rmtree(self._folder)
                return

    def _scores_alike(self, batch: Batch) -> bool:
        scores, pairs = _read_or_none(self._path(batch)), batch.pairs()
        if scores is None or len(scores) != len(pairs):
            return False
        # From the lowest score to the highest, so that a rare behaviour is among them.
        ranked = np.argsort(scores, kind="stable")
        ranks = np.linspace(0, len(ranked) - 1, min(_RECHECKED_ANSWERS, len(ranked)), dtype=int)
        again = self._scored(batch, [pairs[index] for index in ranked[ranks]])
        return again is not None and np.allclose(again, np.take(scores, ranked[ranks]))

    def _scored(self, batch: Batch, pairs: list[tuple[Any, str]]) -> list[float] | None:
        score = score_training if batch.from_training else score_responses
        return score(self.name, self.behaviour, pairs)

    def _path(self, batch: Batch) -> Path:
        return self._folder / f"{batch.key[:24]}.json"


def _read_or_none(path: Path) -> Any:
    try:
        return files.read_json(path)
    except OfftargetError:
        return None
