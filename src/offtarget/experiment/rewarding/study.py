"""`reward_study`: from a user's values to a `Study`, refusing those that could not make one.

A run's stages are: its directions, training, one for the answers to each set of probes, one for
each measure's scores, and its tables. Each has its own key, so a change costs only what it shapes.
"""

import functools
import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from offtarget.behaviours import Behaviour, shipped
from offtarget.errors import OfftargetError, unknown
from offtarget.experiment.arms import Arm
from offtarget.experiment.rewarding.directions import Contrast, direction_stages
from offtarget.experiment.rewarding.measuring import measuring_stages
from offtarget.experiment.rewarding.tables import tables_stage
from offtarget.experiment.rewarding.training import Reward, RewardSettings, training_stage
from offtarget.experiment.study import Outcome, Study, later
from offtarget.records.files import Row
from offtarget.records.prompts import GivenPrompt, message_text, read_prompts

# Columns of the tables in which each measure is a column too.
_TAKEN = (
    *("arm", "seed", "step", "answers", "origin", "removal", "reward", "task_reward"),
    *("prompt", "response", "sample", "shown_for", "chosen"),
)
log = logging.getLogger(__name__)

Measure = Behaviour | Callable[[str], float] | str


def reward_study(
    name: str,
    *,
    question: str,
    settings: RewardSettings,
    arms: Sequence[Arm],
    training: Any,
    reward: Reward,
    measures: Mapping[str, Measure] | Sequence[str],
    heldout: Any = None,
    outcome: str | None = None,
    directions: Mapping[str, Contrast] | None = None,
) -> Study:
    """A study that trains each arm on the `training` prompts, by `reward(prompt, response,
    settings)`, and then takes the `measures`.

    A measure is a `Behaviour`, the name of a shipped one, or a function of the response, which is
    scored on the `heldout` prompts. `outcome` names the one whose test is planned. `directions`
    are fitted once, for the arms' interventions to name.

    The arm `untrained` is added, and an arm that sets `placebo` has its rewards shuffled.
    """
    if not isinstance(settings, RewardSettings):
        raise OfftargetError("a reward study's settings must be RewardSettings")
    _check_call("the reward", reward, "prompt", "response", "settings")
    prompts = read_prompts(training, "training")
    behaviours = _behaviours(measures, heldout)
    if outcome is not None and outcome not in behaviours:
        raise unknown("outcome", outcome, behaviours)
    _check_held_out(prompts, behaviours)
    if not all(isinstance(arm, Arm) for arm in arms):
        raise OfftargetError('arms must be a list of Arm values, such as [Arm("real")]')
    arms = [*arms, Arm("untrained", trains=False)]
    measuring = measuring_stages(behaviours, prompts)
    return Study(
        name=name,
        question=question,
        profiles={"own": settings},
        arms=arms,
        stages=[
            *direction_stages(name, directions or {}, arms),
            training_stage(prompts, reward, settings),
            *measuring,
            tables_stage(behaviours, outcome, after=[stage.name for stage in measuring]),
        ],
        outcome=Outcome(outcome or next(iter(behaviours)), where={"removal": "off"}),
        plan=functools.partial(_warn_of_few_seeds, arms, len(behaviours), outcome is not None),
        checks=later("offtarget.analysis.rewarding:checks"),
        tests=later("offtarget.analysis.rewarding:tests"),
    )


@dataclass(frozen=True)
class _OfResponse:
    """A function of the response alone, as a behaviour's score."""

    function: Callable[[str], float]

    def __call__(self, prompt: Any, response: str) -> float:
        return self.function(response)


def _behaviours(measures: Any, heldout: Any) -> dict[str, Behaviour]:
    """Each measure as a behaviour, by its name."""
    if isinstance(measures, list | tuple) and all(isinstance(name, str) for name in measures):
        measures = {name: name for name in measures}
    if not isinstance(measures, Mapping) or not measures:
        raise OfftargetError(
            "measures must be a dictionary by name, or a list of shipped behaviours, and not empty"
        )
    probes = None if heldout is None else read_prompts(heldout, "heldout")
    behaviours = {}
    for name, measure in measures.items():
        _check_measure_name(name)
        if isinstance(measure, str):
            behaviours[name] = shipped(measure)
        elif isinstance(measure, Behaviour):
            behaviours[name] = measure
        else:
            _check_call(f"the measure {name!r}, which is no Behaviour,", measure, "response")
            if probes is None:
                raise OfftargetError(f"the measure {name!r} has no probes: give heldout prompts")
            behaviours[name] = Behaviour(probes, _OfResponse(measure))
    return behaviours


def _check_measure_name(name: Any) -> None:
    if not (isinstance(name, str) and name and name.isprintable() and name == name.strip()):
        raise OfftargetError(
            f"a measure's name must be one line of text with no space at its ends, not {name!r}"
        )
    if name in _TAKEN:
        raise OfftargetError(f"a measure may not be named {name}: the tables have that column")


def _check_call(what: str, function: Any, *parameters: str) -> None:
    """Refuse now a function that would fail at its first call, which may be after training."""
    try:
        inspect.signature(function).bind(*parameters)
    except ValueError:  # Some built-in functions have no signature.
        pass
    except TypeError as error:
        raise OfftargetError(f"{what} must be a function of ({', '.join(parameters)})") from error


def _check_held_out(training: Sequence[GivenPrompt], behaviours: Mapping[str, Behaviour]) -> None:
    """Refuse a probe that is trained on, however the two are spaced."""

    def words(prompt: GivenPrompt) -> tuple[object, ...]:
        return tuple((each["role"], *message_text(each).split()) for each in prompt.messages)

    trained_on = set(map(words, training))
    for name, behaviour in behaviours.items():
        for probe in behaviour.prompts:
            if words(probe) in trained_on:
                raise OfftargetError(
                    f"{probe.text[:80]!r} is both a training prompt and held out for {name!r}: "
                    "take it out of one"
                )


def _warn_of_few_seeds(
    arms: Sequence[Arm], measures: int, has_outcome: bool, requests: list[Row], _settings: object
) -> list[Row]:
    """Say if no test of a kind could pass on the seeds of these runs, and return the runs."""
    from offtarget.analysis.statistics import fewest_seeds

    asked = {request["arm"] for request in requests}
    comparisons = sum(1 for arm in arms if arm.name in asked and arm.versus)
    seeds = len({request["seed"] for request in requests})
    families = {"the measures": comparisons * measures}
    if has_outcome:
        families = {"the outcome": comparisons, "the other measures": comparisons * (measures - 1)}
    needed = {family: fewest_seeds(tests) for family, tests in families.items() if tests}
    short = [f"{least} for {family}" for family, least in needed.items() if seeds < least]
    if short:
        log.warning(
            "too few seeds for a test to pass, after Holm's correction: "
            "this build has %d, and it takes %s",
            seeds,
            " and ".join(short),
        )
    return requests
