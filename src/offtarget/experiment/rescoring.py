"""Noticing a change that no key holds, such as to a file that a reward opens as it runs.

Before a stage's results are reused, some of their stored answers are scored again. If a score
differs, the stage gets a new *edition*: a number in its key. That holds for every arm and seed of
the experiment, so one table never mixes two editions, and the earlier folders stay as they are.
An arm's interventions have editions of their own, so that a changed monitor spares the baseline.
"""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from offtarget.errors import OfftargetError
from offtarget.experiment import keys, reuse
from offtarget.experiment.study import Stage, Work
from offtarget.experiment.tasks import Task
from offtarget.identity import declares_version, digest
from offtarget.interventions import calls
from offtarget.records.folders import read_record

log = logging.getLogger(__name__)
# The task of a stored folder's arm and seed, or None if the study no longer has that arm.
TaskOf = Callable[[str, int], Task | None]


class _Check(NamedTuple):
    """A stored folder, and what gives pairs of a score that it holds and the present one."""

    edition: int
    folder: Path
    pairs: Callable[[], Iterable[tuple[object, object]]]


class Editions:
    """An experiment's editions. Each is found once, when it is first asked for."""

    def __init__(self, home: Path, task_of: Callable[[Stage, str, int], Task | None]) -> None:
        """`task_of` gives the task that has a stage for an arm and seed, if the study has one."""
        self._home, self._task_of = home, task_of
        self._found: dict[tuple[str, ...], int] = {}

    def forget(self) -> None:
        self._found.clear()

    def of_stage(self, stage: Stage) -> int:
        if (stage.name,) not in self._found:
            task_of = functools.cache(functools.partial(self._task_of, stage))
            self._found[(stage.name,)] = _stage_edition(stage, self._home, task_of)
        return self._found[(stage.name,)]

    def of_interventions(self, task: Task, stage: Stage) -> int:
        asked = stage.name, task.uses(stage)
        if asked not in self._found:
            self._found[asked] = _interventions_edition(task, stage)
        return self._found[asked]


def _stage_edition(stage: Stage, home: Path, task_of: TaskOf) -> int:
    """The edition of a stage that has a `rescore`, for all of an experiment's runs."""
    checks = [
        _Check(number, work.folder, functools.partial(_rescored, stage, work))
        for number, work in _stored(stage, home, task_of)
    ]
    return _first_that_holds(checks, stage)


def _interventions_edition(task: Task, stage: Stage) -> int:
    """The edition of the interventions that a run trains under, for every run that has them."""
    interventions, checks = task.run.interventions if task.run else (), []
    for path in sorted(task.home.glob(f"*/{calls.FILE}")) if interventions else ():
        identity = read_record(path.with_name("run.json"))["identity"]["stages"].get(stage.name, {})
        if identity.get("uses") == task.uses(stage):
            repeat = functools.partial(calls.repeated, interventions, path.parent)
            checks.append(_Check(identity.get("interventions", 0), path.parent, repeat))
    return _first_that_holds(checks, stage)


def _first_that_holds(checks: Sequence[_Check], stage: Stage) -> int:
    """The first edition whose stored scores all hold, or else a new one."""
    editions, differing = sorted({check.edition for check in checks}), None
    for number in editions:
        differing = next((c for c in checks if c.edition == number and _differs(c, stage)), None)
        if differing is None:
            return number
    if differing:
        _warn_once(
            f"answers in {differing.folder.name} now score differently, so the stage {stage.name} "
            "is made anew. If a function is random or asks a model, give it a `version`"
        )
    return max(editions, default=-1) + 1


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
        if same_settings and not declares_version(task.used(stage, with_interventions=False)):
            settings = task.settings.restricted(names, stage.name)
            yield identity["edition"], Work(settings, path.parent, {}, task.run)


def _rescored(stage: Stage, work: Work[Any]) -> Iterable[tuple[object, object]]:
    return stage.rescore(work) if stage.rescore else ()


def _differs(check: _Check, stage: Stage) -> bool:
    """Whether the stored scores differ from the present ones, and those can be repeated."""
    try:
        pairs = _pairs(check, stage)
    except OfftargetError:
        if any(map(reuse.faults, check.folder.glob(f"stages/{stage.name}-*.json"))):
            return False  # A damaged stage is not reused in any case.
        raise
    if all(_same(stored, present) for stored, present in pairs):
        return False
    again = _pairs(check, stage)
    # Another process may have stored more answers meanwhile, so that the two are not of the same.
    comparable = digest([stored for stored, _ in pairs]) == digest([stored for stored, _ in again])
    if not comparable or all(_same(a[1], b[1]) for a, b in zip(pairs, again, strict=True)):
        return True
    _warn_once(
        f"a function of the stage {stage.name} scores one answer differently each time, so only "
        "its code decides what is reused: give it a `version`, and raise that when it changes"
    )
    return False


def _pairs(check: _Check, stage: Stage) -> list[tuple[object, object]]:
    with refusing_exit(stage):
        return list(check.pairs())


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
