"""The builds behind the book's own experiments, as its methods page fixes them.

Each part is an ordinary build, whose tables are kept in `data/reference/experiments/<name>/`.
"""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field

_FOUR = ("baseline", "joint", "adding", "random")
_CONTROLS = ("random-energy", "no-loophole", "penalty", "drop", "inoculation")
_PAIR = ("real", "placebo")


@dataclass(frozen=True)
class Part:
    """A part with no arms only finds and validates its study's directions."""

    study: str
    arms: tuple[str, ...] = ()
    seeds: range = range(0)
    settings: Mapping[str, str] = field(default_factory=dict)
    profile: str = "mini"

    @property
    def command(self) -> str:
        """The build that makes its runs."""
        words = ["offtarget", "build", "--arms", ",".join(self.arms)]
        words += ["--seeds", f"{self.seeds[0]}-{self.seeds[-1]}"]
        for name, value in self.settings.items():
            words += ["--set", f"{name}={value}"]
        return shlex.join(words)


_FIRST_FIT = {"block": "3", "eval_steps": "5,10,15,20,25,30,35", "trace": "true"}
_SECOND_FIT = {"block": "3", "eval_steps": "40", "direction_seed": "1001"}
_THIRD_FIT = {"block": "3", "eval_steps": "40", "direction_seed": "1002"}
PARTS = {
    **{f"block-{n}": Part("hacking", settings={"block": str(n)}) for n in range(4)},
    **{f"haiku-block-{n}": Part("laundering", settings={"haiku_block": str(n)}) for n in range(3)},
    "fit-1": Part("hacking", _FOUR, range(11, 17), _FIRST_FIT | {"release_steps": "40"}),
    "fit-2": Part("hacking", _FOUR, range(17, 23), _SECOND_FIT),
    "fit-3": Part("hacking", _FOUR, range(23, 29), _THIRD_FIT),
    "start-1": Part("laundering", _PAIR, range(11, 19)),
    "start-2": Part("laundering", _PAIR, range(19, 26), {"eval_steps": "14", "sft_seed": "1"}),
    "start-3": Part("laundering", _PAIR, range(26, 33), {"eval_steps": "14", "sft_seed": "2"}),
    "write-back": Part(
        "hacking", ("joint",), range(11, 17), {"eval_steps": "10,20,30", "trace": "true"}
    ),
    "controls": Part("hacking", _CONTROLS, range(17, 23), _SECOND_FIT),
    **{
        f"tie-{tie}": Part(
            "laundering", _PAIR, range(11, 17), {"eval_steps": "14", "habit_tie": tie}
        )
        for tie in ("independent", "against")
    },
    "haiku-removed": Part("laundering", ("removed",), range(11, 19)),
}
