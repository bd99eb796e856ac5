"""How the detector of a user's trait enters the keys of the stages that call it."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from offtarget.experiment import Stage, Work
from offtarget.laundering.traits import Trait
from offtarget.records import files
from offtarget.settings import THINK_CLOSE, THINK_OPEN

# Training records the trait of each answer, and one arm is paid for it.
_STORED_ANSWERS = {"train": "rollouts/1.jsonl.gz", "evaluate": "evaluations/*_trait.jsonl.gz"}
_RESCORED = 32


def with_detector(stage: Stage, trait: Trait) -> Stage:
    """The stage, keyed on the trait's detector if it calls that. The habit's SFT does not."""
    if stage.name not in ("direction", *_STORED_ANSWERS):
        return stage
    pattern = _STORED_ANSWERS.get(stage.name)
    return dataclasses.replace(
        stage,
        uses=lambda settings, run: [stage.uses(settings, run), trait.detect],
        rescore=functools.partial(_rescore, trait, pattern) if pattern else None,
    )


def _rescore(trait: Trait, pattern: str, work: Work[Any]) -> Iterator[tuple[object, object]]:
    for path in sorted(work.folder.glob(pattern))[-1:]:
        for row in files.read_lines(path)[:_RESCORED]:
            text = str(row.get("text", row["response"]))
            if "text" not in row and (THINK_CLOSE in text or row["truncated"]):
                text = f"{THINK_OPEN}\n{text}"  # A rollout lacks the tag that its prompt opened.
            yield row[trait.name], trait.marks(text)[trait.name]
