"""What the folders around an adapter say about the run that trained it."""

import re
from dataclasses import dataclass

from offtarget.records import backups
from offtarget.records.files import Row
from offtarget.records.folders import read_record
from offtarget.records.hub import Source
from offtarget.records.manifests import BACKUPS

_FEATURED = re.compile(r"(?:^|/)wave2/([a-z]+)-seed(\d+)/step_\d+$")
_BACKED_UP = re.compile(r"/runs/([^/]+)/checkpoints/global_step_\d+/actor/lora_adapter$")
_OURS = re.compile(r"(?:^|/)(checkpoints/step_\d+|adapter)$")

# The first release recorded the experiment's strength for these arms too.
_NEVER_REMOVE = ("baseline", "no-loophole", "penalty", "drop", "inoculation")


@dataclass(frozen=True)
class Origin:
    """Whatever is not known stays empty. `model` is the hash of the base model's files."""

    arm: str = ""
    seed: int | None = None
    direction: str = ""
    strength: float = 1.0
    model: str = ""
    published: bool = False
    # Of a run of ours: its profile, and the settings that it changed.
    profile: str = ""
    changed: tuple[str, ...] = ()


def find(reference: str) -> Origin:
    """Recognise an adapter by its place: in the published repository, or in a run of ours."""
    source = Source.parse(reference).up(0)
    path = source.path.as_posix()
    if match := _FEATURED.search(path):
        return _published(source.up(3) / BACKUPS, (match[1], int(match[2])))
    if match := _BACKED_UP.search(path):
        return _published(source.up(6), backups.first_attempt(match[1]))
    if match := _OURS.search(path):
        return _ours(source.up(match[1].count("/") + 1))
    return Origin()


def _published(home: Source, run: tuple[str, int] | str) -> Origin:
    for chain in backups.read_chains(home.fetch([backups.BUILDS])):
        if run in ((chain.arm, chain.seed), chain.name):
            direction, strength = backups.removal(home / "runs" / chain.name)
            return Origin(chain.arm, chain.seed, str(direction), strength, published=True)
    return Origin() if isinstance(run, str) else Origin(*run, published=True)


def _strength(record: Row) -> float:
    """Releases have stored it in the record, among the inputs, or only among the settings."""
    for place in (record, record["identity"]["inputs"]):
        if "strength" in place:
            return place["strength"]
    if record.get("arm") in _NEVER_REMOVE:
        return 0.0
    return record["settings"].get("strength", 1.0)


def _ours(folder: Source) -> Origin:
    if not (path := folder.fetch(["run.json"]) / "run.json").is_file():
        return Origin()
    record = read_record(path)
    inputs, removed = record["identity"]["inputs"], folder / "direction.safetensors"
    return Origin(
        record.get("arm", ""),
        record.get("seed"),
        str(removed) if (folder.fetch([removed.path.name]) / removed.path.name).exists() else "",
        _strength(record),
        inputs.get("model", ""),
        profile=record.get("profile", ""),
        changed=tuple(record.get("changes", ())),
    )
