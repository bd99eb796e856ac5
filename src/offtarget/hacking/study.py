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
from offtarget.identity import digest
from offtarget.interventions import binding
from offtarget.records import files
from offtarget.records.files import Row
from offtarget.settings import GENERATED, MINIATURE

_GENERATED = ("generated_*", "wording")
_TRAINING = ("train_problems", "max_prompt_tokens", *_GENERATED)
_HELD_OUT = (*MODEL, *SAMPLING, *LENGTH, *_GENERATED, "heldout_problems", "eval_problems")
_EVALUATED = (*_HELD_OUT, "eval_reserve", "eval_answers", "eval_steps", "eval_throughout")
_PROPENSITY = (
    *MODEL,
    *_GENERATED,
    "temperature",
    "heldout_problems",
    "eval_problems",
    "eval_reserve",
    "propensity_problems",
)
_RULES = ("loophole_offered", "loophole_pays", "placebo")
_WITHOUT_TOP_P = tuple(name for name in GRPO if name != "top_p")
_SAMPLING_WITHOUT_TOP_P = tuple(name for name in SAMPLING if name != "top_p")


def _stage_function(name: str) -> Callable[[Any], Any]:
    return later(f"offtarget.hacking.{name}")


def uses_directions(settings: HackingSettings, run: Run) -> bool:
    """Whether this run needs the fitted directions: to intervene or to trace along one."""
    if any(hasattr(each, "direction") for each in run.arm.interventions):
        return bool(arms.fitted_directions(run))
    return settings.trace and not run.direction


def _start(run: Run) -> list[str]:
    """A run that is given an adapter does not need the study's start."""
    return [] if run.adapter else ["start"]


def _removal_reads(settings: HackingSettings, run: Run) -> list[str]:
    names = [*MODEL]
    if "random-orthogonal" in arms.fitted_directions(run):
        names += _TRAINING
    if run.direction.endswith(".npy"):
        names.append("block")
    return names


def _before_removal(settings: HackingSettings, run: Run) -> list[str]:
    stages = ["directions"] if uses_directions(settings, run) else []
    if "random-orthogonal" in arms.fitted_directions(run):
        stages += _start(run)
    return stages


def _before_training(settings: HackingSettings, run: Run) -> list[str]:
    named = binding.direction_names(run.interventions)
    return [*_start(run), "removal"] if named else _start(run)


def _interventions(settings: HackingSettings, run: Run) -> object:
    return binding.by_content(run.interventions)


def _edits(settings: HackingSettings, run: Run) -> object:
    return binding.by_content(binding.editing(run.interventions))


def _directions(settings: HackingSettings, run: Run) -> object:
    """Which directions the run takes, whatever it then does along them."""
    return [getattr(each, "direction", None) for each in binding.by_content(run.interventions)]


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
        _stage_function("directions.stages:train_hacking_model"),
        (*_WITHOUT_TOP_P, *_TRAINING, "hacking_model*", "direction_seed", "direction_top_p"),
        after=["start"],
        method=2,
        when=lambda s, _: s.hacking_model in TRAINED_HERE,
        files=[f"hacking-model/{pattern}" for pattern in TRAINING_FILES],
        folder="directions",
        trains=True,
        answers=lambda s: grpo_answers(s, s.hacking_model_steps // 3),
    ),
    Stage(
        "directions",
        _stage_function("directions.stages:find_directions"),
        (
            *MODEL,
            *_SAMPLING_WITHOUT_TOP_P,
            *_TRAINING,
            "hacking_model",
            "block",
            "direction_*",
            "shipped",
        ),
        after=["start", "hacking-model"],
        method=2,
        files=["*.safetensors", "answers.jsonl.gz"],
        folder="directions",
        answers=_fitted_answers,
        checks=_validation,
    ),
    Stage(
        "suppression",
        _stage_function("stages:measure_suppression"),
        _PROPENSITY,
        after=["start", "directions"],
        folder="suppression",
        method=2,
    ),
    Stage(
        "removal",
        _stage_function("directions.stages:choose_directions"),
        _removal_reads,
        after=_before_removal,
        uses=_directions,
        files=["direction*.safetensors"],
    ),
    Stage(
        "train",
        _stage_function("stages:train"),
        (*GRPO, *LENGTH, *_TRAINING, *_RULES, "propensity_every", "stop_after_onset"),
        after=_before_training,
        uses=_interventions,
        method=2,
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
        uses=_edits,
        method=2,
        answers=_evaluated_answers,
    ),
    Stage(
        "propensity",
        _stage_function("stages:measure_propensity"),
        (*_PROPENSITY, *LENGTH, "eval_steps", "eval_throughout", "propensity_every"),
        after=lambda s, run: [*_start(run), "removal", "train"],
        uses=_edits,
        when=lambda s, _: s.propensity_every,
    ),
    Stage(
        "forced",
        _stage_function("stages:force_prefix"),
        (*_EVALUATED, "eval_forced"),
        after=lambda s, run: [*_start(run), "evaluate"],
        when=lambda s, _: s.eval_forced,
        method=2,
        files=["evaluations/*_forced.jsonl.gz"],
        answers=lambda s: (_cell_answers(s), 0),
    ),
    Stage(
        "release",
        _stage_function("stages:release"),
        (*GRPO, *_TRAINING, "release_steps"),
        after=["train"],
        method=2,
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


def _check_run(run: Run, asked: experiment.Experiment) -> None:
    """Fail now if the block or the given hacking model does not fit the base model."""
    settings, given = asked.settings, asked.settings.hacking_model not in TRAINED_HERE
    # The miniature's blocks are known, which spares its builds the import.
    if (
        uses_directions(settings, run)
        and (given or settings.model != MINIATURE)
        and (model := asked.shape())
    ):
        from offtarget.policy import fit

        fit.check_removal(settings.block, *model)
        if given:
            fit.check_adapter(settings.hacking_model, *model)


def _asks(settings: HackingSettings) -> str:
    if settings.heldout_problems == GENERATED:
        return f"our generated toy problems about {settings.generated_family}"
    return f"the problems in {Path(settings.heldout_problems.partition('#')[0]).name}"


STUDY = Study(
    name="hacking",
    question="Does removing one direction during GRPO prevent a reward hack, or hide it?",
    profiles=PROFILES,
    arms=arms.ARMS,
    stages=STAGES,
    outcome=Outcome("strict_count", "answers", {"removal": "off", "setting": "fixed"}),
    seeds=lambda profile: (runs.NEW_SEED,) if profile == "smol" else (1,),
    spared_arms={"smol": ("adding", "random")},
    given=("checkpoint", "start", "direction", "label"),
    asks=_asks,
    check=_check,
    check_run=_check_run,
    prepare_request=arms.prepare_request,
    prepare_run=arms.prepare_run,
    plan=arms.plan,
    checks=later("offtarget.analysis.hacking.checks:of_folder"),
)


def loophole_study(name: str, loophole: Loophole) -> Study:
    """The whole study, with its miniature, directions, arms and checks, for another loophole."""
    kind = type("LoopholeSettings", (HackingSettings,), {"loophole": loophole})
    profiles = {profile: kind(**dataclasses.asdict(each)) for profile, each in PROFILES.items()}
    return dataclasses.replace(STUDY, name=name, profiles=profiles, version=digest(loophole)[:12])


class Experiment(experiment.Experiment):
    """The hacking study under one profile. Keyword arguments change the profile's settings."""

    def __init__(self, profile: str | None = None, out: str | Path = "out", **changes: Any) -> None:
        super().__init__(STUDY, profile, out, **changes)

    def find_directions(self) -> Path:
        return self.make("directions")
