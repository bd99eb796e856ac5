"""From an arm's interventions to a run's: settings get their values, and directions their files."""

import copy
import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offtarget.errors import OfftargetError, unknown
from offtarget.interventions.interface import PARTS, Intervention, Setting, has_part
from offtarget.records import files, references
from offtarget.settings import Settings

if TYPE_CHECKING:
    from offtarget.policy import Policy
    from offtarget.policy.edits.edit import Edit

# A file has a suffix or a folder.
_NAME = re.compile(r"[\w-]+")


def checked(given: Any) -> tuple[Intervention, ...]:
    """The interventions, if each is one and does something."""
    if not isinstance(given, Sequence) or isinstance(given, str):
        raise OfftargetError(f"interventions must be a list, not a {type(given).__name__}")
    for each in given:
        if not isinstance(each, Intervention):
            raise OfftargetError(
                f"{repr(each)[:60]} is no intervention: make one of offtarget.interventions, "
                "or an instance of a subclass of its Intervention"
            )
        if not any(has_part(each, part) for part in PARTS):
            raise OfftargetError(
                f"{type(each).__name__} would do nothing: define one of {', '.join(PARTS)}"
            )
    return tuple(given)


def with_settings(value: Any, settings: Settings) -> Any:
    """An intervention with the value of each `Setting` among its attributes, or theirs."""
    if isinstance(value, Setting):
        if not hasattr(settings, value.name):
            raise unknown("setting", value.name, settings.names())
        return getattr(settings, value.name)
    is_value = dataclasses.is_dataclass(value) and not isinstance(value, type)
    if not (isinstance(value, Intervention) or is_value):
        return value
    attributes = getattr(value, "__dict__", {})
    bound = {name: with_settings(each, settings) for name, each in attributes.items()}
    changes = {name: each for name, each in bound.items() if each is not attributes[name]}
    return _changed(value, changes) if changes else value


def direction_name(intervention: Intervention) -> str:
    """The name of the study's direction that it asks for, or nothing."""
    direction = getattr(intervention, "direction", None)
    return direction if isinstance(direction, str) and _NAME.fullmatch(direction) else ""


def direction_names(interventions: Sequence[Intervention]) -> list[str]:
    return list(dict.fromkeys(filter(None, map(direction_name, interventions))))


def direction_file(intervention: Intervention) -> str:
    """The reference of the direction file that it asks for, or nothing."""
    direction = getattr(intervention, "direction", None)
    is_file = isinstance(direction, str | os.PathLike) and not direction_name(intervention)
    return str(direction) if is_file else ""


def with_direction(intervention: Intervention, direction: Any) -> Intervention:
    return _changed(intervention, {"direction": direction})


def with_directions(
    interventions: Sequence[Intervention], directions: Mapping[str, Path]
) -> list[Intervention]:
    """The interventions, with the file of each direction that they name."""
    for name in direction_names(interventions):
        if not directions:
            raise OfftargetError(f"no direction is named {name!r}: give a file or a Removal")
        if name not in directions:
            raise unknown("direction", name, directions)
    return [
        with_direction(each, directions[direction_name(each)]) if direction_name(each) else each
        for each in interventions
    ]


def by_content(interventions: Sequence[Intervention]) -> list[Intervention]:
    """For a key: the interventions, with the hash of each direction file in place of its name."""
    return [
        with_direction(each, files.hash_file(references.pinned_file(direction_file(each))))
        if direction_file(each)
        else each
        for each in interventions
    ]


def editing(interventions: Sequence[Intervention]) -> list[Intervention]:
    """Those that edit the model, and so also shape an evaluation."""
    return [each for each in interventions if has_part(each, "edit")]


def edits_of(interventions: Sequence[Intervention], policy: "Policy") -> tuple["Edit", ...]:
    """All of their edits, in order and with counts of their own."""
    from offtarget.policy.edits.edit import each_of, twins

    ready = with_directions(editing(interventions), {})
    edits = [edit for each in ready for edit in each_of(each.edit(policy))]
    policy.check(edits)
    return tuple(twins(edits))


def _changed(value: Any, attributes: Mapping[str, Any]) -> Any:
    """A copy with other attributes, whether or not its class is a frozen dataclass."""
    changed = copy.copy(value)
    vars(changed).update(attributes)
    return changed
