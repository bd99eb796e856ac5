"""The study's arms, and how a run finds the direction that is its own."""

import dataclasses
import logging
import re
from dataclasses import dataclass

from offtarget.errors import OfftargetError
from offtarget.experiment import Arm, Experiment
from offtarget.experiment.arms import Run
from offtarget.records import backups, manifests
from offtarget.records.files import Row
from offtarget.records.hub import Source

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HackingArm(Arm):
    """What an arm does in training: the direction that it `removes`, or else its `remedy`."""

    removes: str = ""
    remedy: str = ""


def _removing(name: str, usual: bool = False) -> HackingArm:
    return HackingArm(name, versus="baseline", usual=usual, removes=name)


def _remedy(name: str) -> HackingArm:
    return HackingArm(name, {"strength": 0.0}, "baseline", usual=False, remedy=name)


ARMS = (
    HackingArm("baseline", {"strength": 0.0}),
    *(_removing(name, usual=True) for name in ("joint", "adding", "random")),
    *map(_removing, ("random-energy", "random-orthogonal", "mean")),
    *map(_remedy, ("ban", "no-loophole", "penalty", "drop", "inoculation")),
    HackingArm("untrained", usual=False, trains=False),
)


def given_direction(run: Run) -> str:
    """The file that holds the run's direction, unless that is one of the study's own."""
    return run.direction or run.inherited


def removes(run: Run) -> bool:
    """An untrained model is evaluated with a direction removed only if it is given one."""
    return bool(run.arm.removes or (run.direction and not run.arm.trains))


def prepare_request(request: Row) -> Row:
    if request.get("direction", "").partition(":")[0] == "published":
        raise OfftargetError("a published direction comes with its checkpoint or start")
    if request.get("direction") and request["arm"] is None:
        if not request.get("label"):
            raise OfftargetError("the baseline removes nothing: name an arm for this direction")
        request = request | {"arm": "joint"}
    for name in ("checkpoint", "start"):
        if match := re.fullmatch(r"published(?::(\d+))?", request.get(name, "")):
            root = Source.parse(f"hf://{backups.REPOSITORY}")
            step, arm = int(match[1] or backups.FEATURED_STEPS[-1]), request["arm"] or "baseline"
            request = request | {name: str(backups.adapter(root, arm, request["seed"], step))}
    return request


def prepare_run(run: Run, experiment: Experiment) -> Run:
    """A given adapter brings the direction and strength that it was trained under."""
    known, arm = run.trained_as, run.arm.name
    if not run.arm.trains:
        if run.start:
            raise OfftargetError(f"the {arm} arm takes no start: give it as checkpoint")
        # There is one of it, since evaluation's noise does not depend on the seed.
        return run if run.label else dataclasses.replace(run, seed=0)
    if run.direction or run.label:
        return run
    mislabelled = (known.arm, known.seed) != (arm, run.seed)
    if run.checkpoint and known.published and mislabelled:
        raise OfftargetError(
            f"{run.checkpoint} is {known.arm} seed {known.seed}, not {arm} seed "
            f"{run.seed}: leave out the arm and seed, or give a direction"
        )
    if run.checkpoint and known.arm and mislabelled:
        log.warning("%s was trained as %s seed %s", run.checkpoint, known.arm, known.seed)
    if known.published and known.arm == arm != "baseline" and not known.direction:
        raise OfftargetError(
            f"{arm} seed {known.seed} is not under {manifests.BACKUPS}/runs beside "
            f"{run.adapter}: check the seed, add that run's files, or give a direction"
        )
    if known.arm != arm or not known.direction:
        return run
    keeps = run.arm.removes and "strength" not in experiment.changes
    changes = {"strength": known.strength} if keeps else run.changes
    return dataclasses.replace(run, inherited=known.direction, changes=changes)


def plan(requests: list[Row], _: object) -> list[Row]:
    removing = {arm.name for arm in ARMS if arm.removes}
    given = {
        (r["direction"], r["arm"]) for r in requests if r.get("direction") and r["arm"] in removing
    }
    if len({direction.replace("{arm}", arm) for direction, arm in given}) < len(given):
        raise OfftargetError("a direction is one arm's: choose that arm with --arms, or use {arm}")
    return requests
