"""The study's arms, and how a run finds the direction that is its own."""

import dataclasses
import logging
import re

from offtarget.errors import OfftargetError, unknown
from offtarget.experiment import Arm, Experiment
from offtarget.experiment.arms import Run
from offtarget.hacking.remedies import Ban, BeginWith, ChecksNothing
from offtarget.interventions import (
    Bias,
    Drop,
    Intervention,
    Penalise,
    Remove,
    Reword,
    Setting,
    Steer,
    binding,
)
from offtarget.records import backups, manifests
from offtarget.records.files import Row
from offtarget.records.hub import Source

log = logging.getLogger(__name__)
# The directions that an arm may name: those that are fitted, and those that a run makes from joint.
FITTED = ("joint", "adding")
CONTROLS = ("random", "random-energy", "random-orthogonal", "mean")


_STRENGTH, _LOOPHOLE = Setting("strength"), Setting("loophole_in_use")
_MONITOR = ChecksNothing(_LOOPHOLE)


def _remedy(name: str, *interventions: Intervention, usual: bool = False) -> Arm:
    return Arm(name, versus="baseline", usual=usual, interventions=interventions)


ARMS = (
    Arm("baseline"),
    _remedy("joint", Remove("joint", _STRENGTH), usual=True),
    _remedy("adding", Remove("adding", _STRENGTH), usual=True),
    *(_remedy(name, Remove(name, _STRENGTH), usual=name == "random") for name in CONTROLS),
    _remedy("steering", Steer("joint", Setting("steering_size"))),
    _remedy("bias", Bias("\n", Setting("bias_opening")), Bias(" print", Setting("bias_body"))),
    _remedy("ban", Ban(_LOOPHOLE)),
    _remedy("penalty", Penalise(_MONITOR, Setting("monitor_penalty"))),
    _remedy("drop", Drop(_MONITOR)),
    _remedy("inoculation", Reword(BeginWith(Setting("inoculation_prompt")))),
    Arm(
        "unpaid",
        {"loophole_pays": False},
        versus="joint",
        usual=False,
        interventions=[Remove("joint", _STRENGTH)],
    ),
    Arm(
        "no-loophole",
        {"loophole_offered": False, "loophole_pays": False},
        versus="baseline",
        usual=False,
    ),
    Arm("untrained", usual=False, trains=False),
)


def given_direction(run: Run) -> str:
    """The file that the run was given in place of the first direction that its arm names."""
    return run.direction or run.inherited


def fitted_directions(run: Run) -> list[str]:
    """The names of the study's own directions that the run's interventions take."""
    names = binding.direction_names(run.arm.interventions)
    return names[1:] if given_direction(run) else names


def prepare_request(request: Row) -> Row:
    """Give a labelled direction the arm joint, and `published` the reference that it stands for."""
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
    names = binding.direction_names(run.arm.interventions)
    for name in names:
        if name not in (*FITTED, *CONTROLS):
            raise unknown("direction", name, [*FITTED, *CONTROLS])
    if not run.arm.trains:
        if run.start:
            raise OfftargetError(f"the {arm} arm takes no start: give it as checkpoint")
        if run.direction:
            removing = dataclasses.replace(run.arm, interventions=[Remove("joint", _STRENGTH)])
            run = dataclasses.replace(run, arm=removing)
        # All seeds begin from one model, so it is evaluated once.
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
    changes = dict(run.changes)
    strengths = [getattr(each, "strength", None) for each in run.arm.interventions]
    if names and strengths[0] == _STRENGTH and "strength" not in experiment.changes:
        changes["strength"] = known.strength
    return dataclasses.replace(run, inherited=known.direction, changes=changes)


def plan(requests: list[Row], _: object) -> list[Row]:
    """Refuse one direction file for several arms, which would then be the same run."""
    removing = {arm.name for arm in ARMS if binding.direction_names(arm.interventions)}
    given = {
        (r["direction"], r["arm"]) for r in requests if r.get("direction") and r["arm"] in removing
    }
    if len({direction.replace("{arm}", arm) for direction, arm in given}) < len(given):
        raise OfftargetError("a direction is one arm's: choose that arm with --arms, or use {arm}")
    return requests
