"""A loop continues a folder only if all that shapes the run is as it was when the run began."""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path

import offtarget.training.checkpoints as checkpoints
from offtarget.errors import OfftargetError
from offtarget.identity import contents, digest
from offtarget.policy import Policy
from offtarget.policy.lora import adapters
from offtarget.records import files
from offtarget.records.files import Row
from offtarget.records.folders import FORMAT, read_record
from offtarget.settings import Settings

RECORD = "training.json"
# For each policy that a loop has trained: its weights when the loop ended, and when that run began.
_trained: weakref.WeakKeyDictionary[Policy, tuple[str, str]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def claimed(
    folder: Path, policy: Policy, settings: Settings, inputs: Mapping[str, object], score: object
) -> Iterator[None]:
    """Train inside this. It refuses a folder that another run began, and records this run's."""
    identity = _identity(policy, settings, inputs, score)
    path, start = folder / RECORD, _weights(policy)
    if checkpoints.saved_steps(folder) and path.exists():
        record = read_record(path)
        _check_same(folder, record, identity)
        if not _belongs(policy, start, record["start"], folder):
            raise _another_run(folder, "another starting adapter")
        start = record["start"]
    elif checkpoints.saved_steps(folder):  # They are a shorter run's, which this one extends.
        checkpoints.check(folder, 0)
        start = digest(adapters.read_weights(policy.model, checkpoints.path(folder, 0)))
    if not (folder / "manifest.json").exists():
        record = {"format": FORMAT, "steps": settings.steps, "identity": identity, "start": start}
        files.write_json(path, record)
    try:
        yield
    finally:
        # After a fault on a GPU its memory cannot be read, and that fault is the one to show.
        with contextlib.suppress(RuntimeError):
            _trained[policy] = _weights(policy), start


def _identity(
    policy: Policy, settings: Settings, inputs: Mapping[str, object], score: object
) -> dict[str, str]:
    """A digest of each thing that shapes the run, so that a refusal can name it."""
    # The loop is given what these settings name, and not the names.
    named = [field.name for field in dataclasses.fields(settings) if "source" in field.metadata]
    parts = {
        f"setting {name}": value
        for name, value in settings.identity().items()
        if name not in (*named, "revision") and not name.startswith("eval_")
    }
    parts |= inputs
    # A stage's folder is named after a key that already holds these two.
    if not settings.reading_stage:
        frozen = {name: p for name, p in policy.model.named_parameters() if not p.requires_grad}
        parts |= {"model": contents.of_weights(frozen), "score": score}
    # A score may well refer to these. They change as the run goes on, or are hashed above.
    without = [policy, policy.model, settings, *adapters.trainable(policy.model).values()]
    return {name: digest(value, without)[:12] for name, value in parts.items()}


def _check_same(folder: Path, record: Row, identity: Mapping[str, str]) -> None:
    if "identity" not in record:
        raise OfftargetError(
            f"{folder} holds a run of an earlier release, which this one cannot continue: "
            "choose another folder, and load its last checkpoint to train on from there"
        )
    stored = record["identity"]
    differing = [name for name in identity | stored if identity.get(name) != stored.get(name)]
    if differing:
        raise _another_run(folder, f"other settings or inputs ({', '.join(differing[:4])})")


def _another_run(folder: Path, difference: str) -> OfftargetError:
    return OfftargetError(f"{folder} holds a run with {difference}: choose another folder")


def _weights(policy: Policy) -> str:
    return digest(adapters.trainable(policy.model))


def _belongs(policy: Policy, weights: str, start: str, folder: Path) -> bool:
    """Whether the policy is as the run began, as a loop left it, or as a checkpoint has it."""
    if weights == start or _trained.get(policy) == (weights, start):
        return True
    for step in reversed(checkpoints.saved_steps(folder)):
        with contextlib.suppress(OfftargetError):  # An adapter of another shape.
            saved = adapters.read_weights(policy.model, checkpoints.path(folder, step))
            if digest(saved) == weights:
                return True
    return False
