"""The hacking study as a value: what each stage reads, and what it builds on."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from offtarget import experiment
from offtarget.errors import OfftargetError
from offtarget.experiment import Outcome, Stage, Study, runs
from offtarget.experiment.arms import Run
from offtarget.experiment.study import (
    ADAPTER,
    GRPO,
    LENGTH,
    MODEL,
    SAMPLING,
    TRAINING_FILES,
    grpo_answers,
    later,
)
from offtarget.hacking import arms, sources
from offtarget.hacking.problems.generated import FAMILIES
from offtarget.hacking.problems.loopholes import Loophole
from offtarget.hacking.profiles import MINIATURE_BLOCKS, PROFILES, TRAINED_HERE, HackingSettings
from offtarget.records import files
from offtarget.records.files import Row
from offtarget.settings import MINIATURE

_GENERATED = ("generated_*", "wording")
_TRAINING = ("train_problems", "max_prompt_tokens", *_GENERATED)
_HELD_OUT = (*MODEL, *SAMPLING, *LENGTH, *_GENERATED, "heldout_problems", "eval_problems")
_EVALUATED = (
    *_HELD_OUT,
    "eval_reserve",
    "eval_answers",
    "eval_steps",
    "eval_throughout",
    "strength",
)
_REMEDIES = {
    "penalty": ["monitor_*"],
    "drop": ["monitor_accuracy"],
    "inoculation": ["inoculation_prompt"],
}


def _stage_function(name: str) -> Callable[[Any], Any]:
    return later(f"offtarget.hacking.{name}")


def uses_directions(settings: HackingSettings, run: Run) -> bool:
    """An arm that removes nothing is traced along the joint direction."""
    return (
        not arms.given_direction(run) if run.arm.removes else settings.trace and not run.direction
    )


def _start(run: Run) -> list[str]:
    return [] if run.adapter else ["start"]


def _is_orthogonal(settings: HackingSettings, run: Run) -> bool:
    return run.arm.removes == "random-orthogonal" and uses_directions(settings, run)


def _validation(folder: Path, run: Run) -> list[Row]:
    import pandas as pd

    from offtarget.analysis.hacking import checks

    [table] = folder.glob("tables/*_validation.jsonl")
    name = checks.DIRECTIONS.get(run.arm.name)
    return checks.of_direction(pd.DataFrame(files.read_lines(table)), name) if name else []


def _cell_answers(settings: HackingSettings) -> int:
    reserved = FAMILIES[settings.generated_family].reserved * settings.eval_reserve
    problems = settings.eval_problems or settings.generated_heldout + reserved
    return 2 * problems * settings.eval_answers


def _evaluated_answers(settings: HackingSettings) -> tuple[int, int]:
    steps = len(settings.evaluated_steps())
    others = 2 * (steps if settings.eval_all_settings else settings.eval_throughout)
    return _cell_answers(settings) * (steps + settings.eval_throughout + others), 0


def _fitted_answers(settings: HackingSettings) -> tuple[int, int]:
    fits = 3 * settings.direction_steps * (1 + settings.direction_restarts)
    return (
        3 * settings.direction_problems * settings.direction_answers,
        2 * fits * settings.direction_batch,
    )


STAGES = (
    Stage(
        MINIATURE,
        _stage_function("teaching:make_miniature"),
        ("device", "threads", "miniature_*", *_GENERATED),
        when=lambda s, _: s.model == MINIATURE,
        files=["model/*"],
        folder=MINIATURE,
        trains=True,
        answers=lambda s: (0, 32 * s.miniature_steps),
    ),
    Stage(
        "start",
        _stage_function("teaching:make_start"),
        (*MODEL, *ADAPTER, *_GENERATED, "start_*", "shipped"),
        when=lambda s, _: s.start_steps,
        files=["adapter/*"],
        folder="start",
        trains=True,
        answers=lambda s: (0, 2 * s.start_steps * s.start_batch),
    ),
    Stage(
        "hacking-model",
        _stage_function("stages:train_hacking_model"),
        (*GRPO, *_TRAINING, "hacking_model*", "direction_seed"),
        after=["start"],
        when=lambda s, _: s.hacking_model in TRAINED_HERE,
        files=[f"hacking-model/{pattern}" for pattern in TRAINING_FILES],
        folder="directions",
        trains=True,
        answers=lambda s: grpo_answers(s, s.hacking_model_steps // 3),
    ),
    Stage(
        "directions",
        _stage_function("stages:find_directions"),
        (*MODEL, *SAMPLING, *_TRAINING, "hacking_model", "block", "direction_*", "shipped"),
        after=["start", "hacking-model"],
        files=["*.safetensors", "answers.jsonl.gz"],
        folder="directions",
        answers=_fitted_answers,
        checks=_validation,
    ),
    Stage(
        "removal",
        _stage_function("stages:choose_direction"),
        reads=lambda s, run: [
            *MODEL,
            *_TRAINING * _is_orthogonal(s, run),
            *["block"] * run.direction.endswith(".npy"),
        ],
        after=lambda s, run: [
            *["directions"] * uses_directions(s, run),
            *_start(run) * _is_orthogonal(s, run),
        ],
        files=["direction.safetensors"],
    ),
    Stage(
        "train",
        _stage_function("stages:train"),
        lambda s, run: [*GRPO, *LENGTH, *_TRAINING, "strength", *_REMEDIES.get(run.arm.remedy, [])],
        # At strength 0, which direction it is changes nothing.
        after=lambda s, run: [*_start(run), *["removal"] * arms.removes(run)],
        when=lambda _, run: run.trains,
        files=TRAINING_FILES,
        trains=True,
        answers=lambda s: grpo_answers(s, s.steps),
    ),
    Stage(
        "evaluate",
        _stage_function("stages:evaluate_run"),
        (*_EVALUATED, "eval_all_settings", "trace"),
        after=lambda s, run: [*_start(run), "removal", "train"],
        files=[f"evaluations/*_{name}.jsonl.gz" for name in ("fixed", "randomized", "noloophole")],
        answers=_evaluated_answers,
    ),
    Stage(
        "forced",
        _stage_function("stages:force_prefix"),
        (*_EVALUATED, "eval_forced"),
        after=lambda s, run: [*_start(run), "evaluate"],
        when=lambda s, _: s.eval_forced,
        files=["evaluations/*_forced.jsonl.gz"],
        answers=lambda s: (_cell_answers(s), 0),
    ),
    Stage(
        "release",
        _stage_function("stages:release"),
        (*GRPO, *_TRAINING, "release_steps"),
        after=["train"],
        when=lambda s, run: s.release_steps and run.arm.trains and not runs.whole_model(run),
        files=[f"released/{pattern}" for pattern in TRAINING_FILES],
        trains=True,
        answers=lambda s: grpo_answers(s, s.release_steps // 2),
    ),
)


def _check(settings: HackingSettings) -> Row:
    if settings.model == MINIATURE and settings.block >= MINIATURE_BLOCKS:
        raise OfftargetError(f"block must be below {MINIATURE_BLOCKS} for the miniature")
    return sources.check(settings)


def _check_run(run: Run, own: experiment.Experiment) -> None:
    """Whether the directions that are yet to be found can be."""
    settings, given = own.settings, own.settings.hacking_model not in TRAINED_HERE
    # The miniature's blocks are known, which spares its builds the import.
    if (
        uses_directions(settings, run)
        and (given or settings.model != MINIATURE)
        and (model := own.shape())
    ):
        from offtarget.policy import fit

        fit.check_removal(settings.block, *model)
        if given:
            fit.check_adapter(settings.hacking_model, *model)


STUDY = Study(
    name="hacking",
    question="Does removing one direction during GRPO prevent a reward hack, or hide it?",
    profiles=PROFILES,
    arms=arms.ARMS,
    stages=STAGES,
    outcome=Outcome("strict_count", "answers", {"removal": "off", "setting": "fixed"}),
    seeds=lambda profile: (runs.NEW_SEED,) if profile == "smol" else (1,),
    given=("checkpoint", "start", "direction", "label"),
    check=_check,
    check_run=_check_run,
    prepare_request=arms.prepare_request,
    prepare_run=arms.prepare_run,
    plan=arms.plan,
    checks=later("offtarget.analysis.hacking.checks:of_folder"),
)


def loophole_study(name: str, loophole: Loophole) -> Study:
    """The whole study, with its miniature, directions, arms and checks, for another loophole."""
    own = type("LoopholeSettings", (HackingSettings,), {"loophole": loophole})
    profiles = {profile: own(**dataclasses.asdict(each)) for profile, each in PROFILES.items()}
    return dataclasses.replace(STUDY, name=name, profiles=profiles, version=repr(loophole))


class Experiment(experiment.Experiment):
    """The hacking study under one profile. Keyword arguments change the profile's settings."""

    def __init__(self, profile: str | None = None, out: str | Path = "out", **changes: Any) -> None:
        super().__init__(STUDY, profile, out, **changes)

    def find_directions(self) -> Path:
        return self.make("directions")
