"""The directions that a study fits from examples, and each run's copy of those that it names."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from offtarget.errors import OfftargetError, unknown
from offtarget.experiment.arms import Arm, Run
from offtarget.experiment.study import MODEL, Stage, Tables, Work
from offtarget.interventions import Intervention, binding
from offtarget.records import files
from offtarget.records.examples import Example, read_examples
from offtarget.records.files import Row
from offtarget.records.validation import Validation

# The stage of a run, and the ending that turns a direction's name into its control's.
DIRECTIONS, RANDOM = "directions", "-random"
_FOUND, _ACTIVATIONS = "found.safetensors", "activations.safetensors"


@dataclass(frozen=True, eq=False)
class Contrast:
    """Two sets of (prompt, response), from which a study finds a direction in its base model.

    They and the `block` are the arguments of `find_direction`.
    """

    positive: Any = field(repr=False)
    negative: Any = field(repr=False)
    block: int | None = None
    examples: tuple[list[Example], list[Example]] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        sides = read_examples(self.positive, "positive"), read_examples(self.negative, "negative")
        object.__setattr__(self, "examples", sides)

    def identity(self) -> object:
        """What shapes the direction: the examples by content, and the block."""
        chats = [[(each.prompt.messages, each.response) for each in side] for side in self.examples]
        return [chats, self.block]


def direction_stages(
    study: str, contrasts: Mapping[str, Contrast], arms: Sequence[Arm]
) -> list[Stage]:
    """A shared stage that fits each direction, and a run's stage that takes those it names."""
    for name, contrast in contrasts.items():
        if not re.fullmatch(r"[a-z0-9_-]{1,40}", name) or name.endswith(RANDOM):
            raise OfftargetError(
                f"the direction {name!r} must be lower-case letters, digits and dashes, "
                f"and not end in {RANDOM}"
            )
        if not isinstance(contrast, Contrast):
            raise OfftargetError(f"the direction {name} must be a Contrast(positive, negative)")
    known = [name + ending for name in contrasts for ending in ("", RANDOM)]
    for arm in arms:
        for name in binding.direction_names(arm.interventions):
            if not known:
                raise OfftargetError(
                    f"the arm {arm.name} names the direction {name!r}: "
                    "give its examples in directions, or give a file"
                )
            if name not in known:
                raise unknown("direction", name, known)
    taking = Stage(
        DIRECTIONS,
        _take,
        reads=(),
        after=lambda settings, run: [_fitting_stage_name(name) for name in _named_by(run)],
        when=lambda settings, run: bool(_named_by(run)),
        uses=lambda settings, run: _named_by(run),
        files=["directions/*"],
    )
    return [*(_fitting_stage(study, name, each) for name, each in contrasts.items()), taking]


def interventions_of(work: Work[Any]) -> list[Intervention]:
    """The run's interventions, with the file of each direction that they name."""
    paths = {name: _path_in_run(work.folder, name) for name in _named_by(work.run)}
    return binding.with_directions(work.run.interventions, paths)


def _named_by(run: Run) -> list[str]:
    return binding.direction_names(run.interventions)


def _path_in_run(folder: Path, name: str) -> Path:
    return folder / "directions" / f"{name}.safetensors"


def _fitting_stage_name(direction: str) -> str:
    return f"direction-{direction.removesuffix(RANDOM)}"


def _fitting_stage(study: str, name: str, contrast: Contrast) -> Stage:
    def checks(folder: Path, run: Run) -> list[Row]:
        [row] = files.read_lines(folder / "tables" / f"{study}_directions.jsonl")
        return Validation.of(row).checks(f"The direction {name}")

    return Stage(
        _fitting_stage_name(name),
        functools.partial(_fit, name, contrast),
        reads=MODEL,
        uses=lambda settings, run: contrast,
        files=[_FOUND, _ACTIVATIONS],
        folder=_fitting_stage_name(name),
        checks=checks,
    )


def _fit(name: str, contrast: Contrast, work: Work[Any]) -> Tables:
    from offtarget.policy import Policy
    from offtarget.policy.tensors import write_tensors
    from offtarget.training.contrast import find_direction

    positive, negative = contrast.examples
    found = find_direction(Policy.load(work.settings), positive, negative, contrast.block)
    found.save(work.folder / _FOUND)
    write_tensors(work.folder / _ACTIVATIONS, vars(found.activations))
    row = {"direction": name, "block": found.block, "gap": found.gap}
    return {"directions": [row | dataclasses.asdict(found.validation)]}


def _take(work: Work[Any]) -> Tables:
    """Each seed draws a random control of its own, so that no result rests on one draw."""
    from offtarget.policy import Removal
    from offtarget.policy.tensors import read_tensors
    from offtarget.training.contrast import Activations

    rows = []
    for name in _named_by(work.run):
        fitted = work.made[_fitting_stage_name(name)]
        removal, size = Removal.load(fitted / _FOUND), 1.0
        if name.endswith(RANDOM):
            activations = Activations(**read_tensors(fitted / _ACTIVATIONS))
            removal, size = activations.random_control(removal, work.run.seed)
        removal.save(_path_in_run(work.folder, name))
        direction = name.removesuffix(RANDOM)
        rows.append({"direction": direction, "random": name != direction, "size": size})
    return {"edits": rows}
