"""The layout of the hacking study's published repository: its runs, and their resume chains."""

import logging
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offtarget.errors import OfftargetError
from offtarget.records import files, manifests
from offtarget.records.hub import Source
from offtarget.records.manifests import BACKUPS

REPOSITORY = "yelarys/qwen3-4b-reward-hacking-caft-adapters"
# The steps whose adapters are also outside the backups.
FEATURED_STEPS = (100, 150, 200)
BUILDS = "runs/*/BUILD.json"
_ARMS = {"A0": "baseline", "JOINT": "joint", "ADD": "adding", "RAND": "random"}
_RESUME = re.compile(r"-resume(\d+)([a-z]*)")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Chain:
    """One run. `attempts` maps its folders' names, oldest first, to the step each resumed from."""

    arm: str
    seed: int
    name: str
    attempts: dict[str, int]

    def owner(self, step: int) -> str:
        """The latest attempt that resumed below `step`. An earlier one's tail was abandoned."""
        return [self.name, *(name for name, start in self.attempts.items() if start < step)][-1]


def first_attempt(name: str) -> str:
    return _RESUME.sub("", name)


def _read(path: Path) -> Any:
    return files.read_json(manifests.checked(path))


def read_chains(backups: Path) -> list[Chain]:
    """Each run in the backups, with its attempts, in the order of arms and seeds."""

    def age(path: Path) -> list[tuple[int, str]]:
        return [(int(step), letter) for step, letter in _RESUME.findall(path.name)]

    folders = defaultdict(list)
    for folder in sorted(backups.glob("runs/*/"), key=lambda path: (age(path), path.name)):
        folders[first_attempt(folder.name)].append(folder)
    chains: dict[tuple[str, int], Chain] = {}
    for name, of_run in folders.items():
        builds = {f: _read(f / "BUILD.json") for f in of_run if (f / "BUILD.json").exists()}
        if not builds:
            log.warning("%s is left out: it has no BUILD.json to name its arm and seed", of_run[0])
            continue
        folder, first = next(iter(builds.items()))
        try:
            attempts = {
                f.name: int(builds.get(f, {}).get("resume_step") or [(0,), *age(f)][-1][0])
                for f in of_run
            }
            chain = Chain(_ARMS[first["arm"]], int(first["seed"]), name, attempts)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise OfftargetError(
                f"{folder / 'BUILD.json'} must give a seed, and an arm of {', '.join(_ARMS)}"
            ) from error
        other = chains.setdefault((chain.arm, chain.seed), chain)
        if other is not chain:
            raise OfftargetError(f"{other.name} and {name} are both {chain.arm} seed {chain.seed}")
    return [chains[key] for key in sorted(chains)]


def adapter(root: Source, arm: str, seed: int, step: int) -> Source:
    if step in FEATURED_STEPS:
        return root / f"wave2/{arm}-seed{seed}/step_{step}"
    for chain in read_chains((root / BACKUPS).fetch([BUILDS])):
        if (chain.arm, chain.seed) == (arm, seed):
            run = root / BACKUPS / "runs" / chain.owner(step)
            return run / f"checkpoints/global_step_{step}/actor/lora_adapter"
    raise OfftargetError(f"{root} has no run of {arm} seed {seed}")


def removal(run: Source) -> tuple[Source, float]:
    """A first attempt's direction and strength. The paths in its spec are the authors' own."""
    path = run.fetch(["spec.json"]) / "spec.json"
    spec = _read(path)
    if not isinstance(spec, dict) or type(spec.get("strength")) not in (int, float):
        raise OfftargetError(f"{path} gives no strength")
    return run / "q.safetensors", float(spec["strength"])
