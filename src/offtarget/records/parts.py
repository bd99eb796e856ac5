"""The builds behind the book's own experiments, as `data/reference/parts.yaml` lists them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from offtarget import resources
from offtarget.settings import whole_numbers


@dataclass(frozen=True)
class Part:
    """The `arms` run on each of the `seeds`, and the arms in `also` on their own seeds.

    A part with a `stage` makes only that.
    A reader's runs are shown beside the `main` parts of their study and profile.
    """

    study: str
    profile: str
    arms: Sequence[str] = ()
    seeds: str = ""
    settings: Mapping[str, object] = field(default_factory=dict)
    also: Mapping[str, str] = field(default_factory=dict)
    stage: str = ""
    main: bool = False

    @property
    def runs(self) -> list[tuple[str, int]]:
        every = [(arm, seed) for seed in whole_numbers("seeds", self.seeds) for arm in self.arms]
        for arm, seeds in self.also.items():
            every += [(arm, seed) for seed in whole_numbers("seeds", seeds)]
        return every


_LISTED = yaml.safe_load((resources.REFERENCE / "parts.yaml").read_bytes())
PARTS = {name: Part(**values) for name, values in _LISTED.items()}


def main_parts(study: str, profile: str) -> list[str]:
    """The names of the parts that a reader's runs of this study and profile are shown beside."""
    return [n for n, p in PARTS.items() if p.main and (p.study, p.profile) == (study, profile)]


def stored(name: str) -> Path:
    """The folder of a part's reference tables."""
    return resources.REFERENCE / name
