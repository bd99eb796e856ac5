"""Noticing a change that no key holds, such as to a file that a reward opens as it runs.

Before a stage's results are reused, some of their stored answers are scored again. If a score
differs, the stage gets a new *edition*: a number in its key. That holds for every arm and seed of
the experiment, so one table never mixes two editions, and the earlier folders stay as they are.
"""

import contextlib
import functools
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from numbers import Real
from pathlib import Path
from typing import Any

from offtarget.errors import OfftargetError
from offtarget.experiment import keys, reuse
from offtarget.experiment.study import Stage, Work
from offtarget.experiment.tasks import Task
from offtarget.identity import declares_version, digest
from offtarget.records.folders import read_record

log = logging.getLogger(__name__)
# The task of a stored folder's arm and seed, or None if the study no longer has that arm.
TaskOf = Callable[[str, int], Task | None]


def edition(stage: Stage, home: Path, task_of: TaskOf) -> int:
    """The first edition whose stored scores all hold, or else a new one."""
    stored: dict[int, list[Work[Any]]] = defaultdict(list)
    for number, work in _stored(stage, home, task_of):
        stored[number].append(work)
    differing = None
    for number in sorted(stored):
        differing = next((work for work in stored[number] if _differs(stage, work)), None)
        if differing is None:
            return number
    if differing:
        _warn_once(
            f"answers in {differing.folder.name} now score differently, so the stage {stage.name} "
            "is made anew. If a function is random or asks a model, give it a `version`"
        )
    return max(stored, default=-1) + 1


def _stored(stage: Stage, home: Path, task_of: TaskOf) -> Iterator[tuple[int, Work[Any]]]:
    """Each folder in which the stage had these settings and this code, with its edition."""
    for path in sorted(home.glob("*/run.json")):
        record = read_record(path)
        identity = record["identity"].get("stages", {}).get(stage.name, {})
        if "edition" not in identity or identity["method"] != stage.method:
            continue
        task = task_of(identity.get("as", identity.get("arm", "")), identity.get("seed", 0))
        if task is None or task.uses(stage) != identity["uses"]:
            continue
        names = identity["settings"]
        same_settings = digest(keys.values(task.settings, names)) == digest(identity["settings"])
        if same_settings and not declares_version(task.used(stage)):
            settings = task.settings.restricted(names, stage.name)
            yield identity["edition"], Work(settings, path.parent, {}, task.run)


def _differs(stage: Stage, work: Work[Any]) -> bool:
    """Whether the stored scores differ from the present ones, and those can be repeated."""
    try:
        pairs = _pairs(stage, work)
    except OfftargetError:
        if any(map(reuse.faults, work.folder.glob(f"stages/{stage.name}-*.json"))):
            return False  # A damaged stage is not reused in any case.
        raise
    if all(_same(stored, present) for stored, present in pairs):
        return False
    again = _pairs(stage, work)
    # Another process may have stored more answers meanwhile, so that the two are not of the same.
    comparable = digest([stored for stored, _ in pairs]) == digest([stored for stored, _ in again])
    if not comparable or all(_same(a[1], b[1]) for a, b in zip(pairs, again, strict=True)):
        return True
    _warn_once(
        f"a function of the stage {stage.name} scores one answer differently each time, so only "
        "its code decides what is reused: give it a `version`, and raise that when it changes"
    )
    return False


def _pairs(stage: Stage, work: Work[Any]) -> list[tuple[object, object]]:
    with refusing_exit(stage):
        return list(stage.rescore(work)) if stage.rescore else []


def _same(one: object, other: object) -> bool:
    if isinstance(one, Real) and isinstance(other, Real):
        both_nan = math.isnan(one) and math.isnan(other)
        return both_nan or math.isclose(one, other, rel_tol=1e-6, abs_tol=1e-9)
    return digest(one) == digest(other)


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


@contextlib.contextmanager
def refusing_exit(stage: Stage) -> Iterator[None]:
    """Around a user's code. A notebook takes `sys.exit(0)` for success, with its run unfinished."""
    try:
        yield
    except SystemExit as error:
        raise OfftargetError(
            f"a function of the stage {stage.name} called exit({error.code!r}): "
            "have it return, or catch SystemExit where it runs a model's code"
        ) from error
