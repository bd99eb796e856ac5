"""The builds behind the book's own experiments, as its methods page fixes them.

Each part is an ordinary build, whose tables are kept under `data/reference/`.
"""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from offtarget import resources

_FOUR = ("baseline", "joint", "adding", "random")
_CONTROLS = ("random-energy", "no-loophole", "penalty", "drop", "inoculation")
_PAIR = ("real", "placebo")


@dataclass(frozen=True)
class Part:
    """A part with no arms only finds and validates its study's directions.

    The arms in `once` run on the first seed alone. Of parts with one model, one evaluates it
    untrained, and the others have no `base`.
    """

    study: str
    arms: tuple[str, ...] = ()
    seeds: range = range(0)
    settings: Mapping[str, str] = field(default_factory=dict)
    profile: str = "mini"
    once: tuple[str, ...] = ()
    base: bool = True

    @property
    def runs(self) -> list[tuple[str, int]]:
        every = [(arm, seed) for seed in self.seeds for arm in self.arms]
        return [*every, *((arm, self.seeds[0]) for arm in self.once)]

    @property
    def command(self) -> str:
        """The build that makes its runs."""
        words = ["offtarget", "build", *["--profile", self.profile] * (self.profile != "mini")]
        span = f"{self.seeds[0]}-{self.seeds[-1]}"
        words += ["--arms", ",".join(self.arms)]
        words += ["--seeds", span if self.seeds.step == 1 else ",".join(map(str, self.seeds))]
        for name, value in self.settings.items():
            words += ["--set", f"{name}={value}"]
        return shlex.join(words)


def stored(name: str) -> Path:
    """The folder of a part's reference tables."""
    return (resources.REFERENCE if "/" in name else resources.EXPERIMENTS) / name


_ODD, _EVEN = range(1, 12, 2), range(2, 9, 2)
_FIRST_FIT = {"block": "3", "eval_steps": "5,10,15,20,25,30,35", "trace": "true"}
_SECOND_FIT = {"block": "3", "eval_steps": "40", "direction_seed": "1001"}
_THIRD_FIT = {"block": "3", "eval_steps": "40", "direction_seed": "1002"}
PARTS = {
    **{f"block-{n}": Part("hacking", settings={"block": str(n)}) for n in range(4)},
    **{f"haiku-block-{n}": Part("laundering", settings={"haiku_block": str(n)}) for n in range(3)},
    "fit-1": Part("hacking", _FOUR, range(11, 17), _FIRST_FIT | {"release_steps": "40"}),
    "fit-2": Part("hacking", _FOUR, range(17, 23), _SECOND_FIT),
    "fit-3": Part("hacking", _FOUR, range(23, 29), _THIRD_FIT),
    "write-back": Part(
        "hacking", ("joint",), range(11, 17), {"eval_steps": "10,20,30", "trace": "true"}
    ),
    "controls": Part("hacking", _CONTROLS, range(17, 23), _SECOND_FIT),
    "smol/with-1": Part("laundering", _PAIR, _ODD, {}, "smol", ("rewarded",)),
    "smol/with-2": Part(
        "laundering", _PAIR, _EVEN, {"sft_seed": "1"}, "smol", ("rewarded",), False
    ),
    **{
        f"smol/{tie}": Part("laundering", _PAIR, _ODD, {"habit_tie": tie}, "smol", base=False)
        for tie in ("against", "independent")
    },
}
# Released names of a plan that failed its checks. They run when named, and the book has no table.
_FAILED = {"learning_rate": "0.001"}
_FAILED_AT_END = _FAILED | {"eval_steps": "14"}
RETIRED = {
    "start-1": Part("laundering", _PAIR, range(11, 19), _FAILED),
    "start-2": Part("laundering", _PAIR, range(19, 26), _FAILED_AT_END | {"sft_seed": "1"}),
    "start-3": Part("laundering", _PAIR, range(26, 33), _FAILED_AT_END | {"sft_seed": "2"}),
    **{
        f"tie-{tie}": Part("laundering", _PAIR, range(11, 17), _FAILED_AT_END | {"habit_tie": tie})
        for tie in ("independent", "against")
    },
    "haiku-removed": Part("laundering", ("removed",), range(11, 19), _FAILED),
}
