"""Which run folders belong together in one table.

A sweep is the runs of one experiment, at most one for each arm and seed. A run's record names the
experiment that made it, and a file under `shared/` each experiment that has described it since.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from offtarget.records.files import Row
from offtarget.records.folders import read_record

_GIVEN = ("checkpoint", "start", "direction", "own_direction")


@dataclass(frozen=True)
class Member:
    """A run as a member of one experiment, which it `joined` at that time, in nanoseconds."""

    path: Path
    record: Row
    joined: int = 0

    @property
    def experiment(self) -> str:
        return self.record["experiment"]

    @property
    def arm_and_seed(self) -> tuple[str, int]:
        return self.record["arm"], self.record["seed"]

    @property
    def place(self) -> tuple[str, str, int]:
        """A sweep has room for one run at each place."""
        return self.experiment, *self.arm_and_seed

    def excludes(self, other: "Member") -> bool:
        """Whether the two have one place, or their arms have one name and do different things."""
        if self.record["arm"] != other.record["arm"]:
            return False
        definitions = [each.record.get("definition") for each in (self, other)]
        return self.place == other.place or definitions[0] != definitions[1]

    @property
    def finished(self) -> bool:
        return (self.path / "manifest.json").exists()

    @property
    def began(self) -> bool:
        return not self.record.get("never_began")

    @property
    def given(self) -> list[str]:
        """What the user gave it in place of what it would have made."""
        return [name for name in _GIVEN if name in self.record["identity"]["inputs"]]

    @property
    def loaded_step(self) -> int:
        return self.record["identity"]["inputs"].get("step", 0)


def members_in(home: Path) -> Iterator[Member]:
    """Each run in a study's folder, once for each experiment that it serves."""
    for path in sorted(home.glob("*/run.json")):
        record = read_record(path)
        if record["kind"] == "run":
            found = [Member(path.parent, record, path.stat().st_mtime_ns)]
            found += [
                Member(path.parent, record | read_record(other), other.stat().st_mtime_ns)
                for other in sorted(home.glob(f"shared/*/{path.parent.name}.json"))
            ]
            yield from {member.experiment: member for member in found}.values()


def sweeps_in(
    home: Path, wanted: Collection[Path], experiments: Collection[str]
) -> list[list[Member]]:
    """A study's sweeps. First is one of the `experiments`, or else the one with the `wanted` runs,
    or else the one with the newest run."""
    members = list(members_in(home))
    begun = {member.place for member in members if member.began}
    members = [member for member in members if member.began or member.place not in begun]
    members.sort(
        key=lambda m: (m.experiment in experiments, m.path in wanted, m.finished, m.joined),
        reverse=True,
    )
    order = list(dict.fromkeys(member.experiment for member in members))

    # Runs that cannot be in one table go to the experiment's first sweep, its second, and so on.
    # A trained run comes before a loaded checkpoint, and a late checkpoint before an early one.
    members.sort(key=lambda m: (m.path not in wanted, bool(m.given), -m.loaded_step))
    sweeps: dict[tuple[int, int], list[Member]] = defaultdict(list)
    for member in members:
        ranks = ((order.index(member.experiment), number) for number in itertools.count())
        rank = next(rank for rank in ranks if not any(map(member.excludes, sweeps[rank])))
        sweeps[rank].append(member)
    for (experiment, number), sweep in sweeps.items():
        if number:
            sweep += _compared_with(sweep, sweeps[experiment, 0])
    return _without_repeats([sweeps[rank] for rank in sorted(sweeps)])


def _compared_with(sweep: list[Member], first: list[Member]) -> list[Member]:
    """The runs in an experiment's `first` sweep that an earlier version of an arm is `versus`."""
    needed = set()
    for member in sweep:
        arm, seed = member.arm_and_seed
        latest = {each.record.get("definition") for each in first if each.record["arm"] == arm}
        if member.record.get("definition") not in latest:
            needed.add((member.record.get("versus", {}).get(arm), seed))
    return [m for m in first if m.arm_and_seed in needed and not any(map(m.excludes, sweep))]


def _without_repeats(sweeps: list[list[Member]]) -> list[list[Member]]:
    """Leave out each sweep whose finished runs are all in an earlier one."""
    kept: list[list[Member]] = []
    shown: list[set[Path]] = []
    for sweep in sweeps:
        finished = {member.path for member in sweep if member.finished}
        if not finished or not any(finished <= earlier for earlier in shown):
            kept.append(sweep)
            shown.append(finished)
    return kept
