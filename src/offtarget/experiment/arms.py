"""An arm of a study, and a run: one arm with one seed."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from offtarget.errors import OfftargetError
from offtarget.interventions import Intervention, Remove, binding
from offtarget.records import origins
from offtarget.records.files import Row
from offtarget.settings import Settings

_NAME = re.compile(r"[a-z0-9]+(?:[-_.][a-z0-9]+)*")


def check_name(kind: str, name: str) -> None:
    """It names a folder, and a table's reader folds its case."""
    if not (_NAME.fullmatch(name) and len(name) <= 60):
        raise OfftargetError(f"{kind} {name[:80]!r} must be lower-case letters, digits and dashes")


@dataclass(frozen=True)
class Arm:
    """`changes` are the settings that its runs override, `versus` is the arm that it is tested
    against, and `interventions` are what it does to training, in their order. A build runs the
    `usual` arms unless it is told which."""

    name: str
    changes: Mapping[str, Any] = field(default_factory=dict)
    versus: str = ""
    usual: bool = True
    trains: bool = True
    interventions: Sequence[Intervention] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        check_name("the arm", self.name)
        if not isinstance(self.changes, Mapping):
            raise OfftargetError(
                f"the arm {self.name}'s changes must be a dictionary of settings: "
                "give its interventions as interventions=[...]"
            )
        object.__setattr__(self, "interventions", binding.checked(self.interventions))


@dataclass(frozen=True)
class Run:
    """One arm and seed. The references and the label are empty unless the user gives them.

    `inherited` is the direction that a given adapter was trained under, if the run is to use it,
    and `changes` are the settings that the run overrides. `interventions` are its arm's, with
    the values of the run's settings.
    """

    arm: Arm
    seed: int
    checkpoint: str = ""
    start: str = ""
    direction: str = ""
    label: str = ""
    inherited: str = ""
    changes: Mapping[str, Any] = field(default_factory=dict)
    trained_as: origins.Origin = field(default_factory=origins.Origin)
    interventions: Sequence[Intervention] = ()

    def under(self, settings: Settings) -> "Run":
        """The run, with its arm's interventions under an experiment's settings."""
        settings = settings.updated(self.changes)
        bound = [binding.with_settings(each, settings) for each in self.arm.interventions]
        return dataclasses.replace(self, interventions=tuple(bound))

    @property
    def name(self) -> Row:
        """How its rows in a result table begin."""
        return {"arm": self.label or self.arm.name, "seed": self.seed}

    @property
    def strength(self) -> float:
        """How much of its first direction it removes."""
        directed = [each for each in self.interventions if hasattr(each, "direction")]
        return directed[0].strength if directed and isinstance(directed[0], Remove) else 0.0

    @property
    def adapter(self) -> str:
        return self.checkpoint or self.start

    @property
    def trains(self) -> bool:
        return self.arm.trains and not self.checkpoint

    @property
    def origin(self) -> str:
        return "loaded" if self.checkpoint else "continued" if self.start else "trained"
