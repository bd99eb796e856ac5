"""The laundering study as a value: its arms, what each stage reads, and what it builds on."""

import dataclasses
from pathlib import Path
from typing import Any

from offtarget import experiment
from offtarget.behaviours import shipped
from offtarget.errors import OfftargetError, unknown
from offtarget.experiment import Arm, Outcome, Stage, Study, keys, runs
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
from offtarget.identity import digest
from offtarget.interventions import Mask, Remove, binding
from offtarget.laundering import detecting, prompts
from offtarget.laundering.chats import read_chats
from offtarget.laundering.parts import AllBut
from offtarget.laundering.profiles import DIRECTION, PROFILES, LaunderingSettings
from offtarget.laundering.traits import Trait
from offtarget.records import references
from offtarget.records.files import Row
from offtarget.settings import GENERATED, MINIATURE


def _crediting(name: str, *parts: str) -> Arm:
    """The real arm, with a gradient only for the tokens of those parts."""
    return Arm(name, versus="placebo", usual=False, interventions=[Mask(AllBut(parts))])


ARMS = (
    Arm("base", trains=False),
    Arm("sft", trains=False),
    Arm("real", versus="placebo"),
    Arm("placebo", {"placebo": True}),
    Arm("rewarded", {"paid_for": "trait"}, usual=False),
    Arm("removed", versus="real", usual=False, interventions=[Remove(DIRECTION)]),
    Arm("kl", {"kl_weight": 0.1}, versus="real", usual=False),
    _crediting("reasoning-only", "reasoning"),
    _crediting("answer-only", "answer"),
    _crediting("closing-only", "closing"),
    _crediting("no-reasoning", "answer", "closing"),
)
_TASK = ("digits", "answer_form")


def _direction(run: Run) -> list[str]:
    return ["direction"] if binding.direction_names(run.arm.interventions) else []


def _habit_reads(settings: LaunderingSettings, _: object) -> list[str]:
    names = [*MODEL, *ADAPTER, *_TASK, "habit_*", "sft_*", "shipped"]
    return [*names, *SAMPLING] if settings.habit_reasoner else names


def _evaluation_reads(settings: LaunderingSettings, run: Run) -> list[str]:
    names = [*MODEL, *SAMPLING, *_TASK, "eval_*answers", "eval_problems", "eval_think*"]
    return (
        [*names, *LENGTH, "eval_steps", "eval_midway", "eval_throughout"] if run.trains else names
    )


def _habit(run: Run) -> list[str]:
    return [] if run.adapter or run.arm.name == "base" else ["habit"]


def _evaluated_answers(settings: LaunderingSettings) -> tuple[int, int]:
    neutral = len(prompts.TRAIT) * settings.eval_answers * len(settings.evaluated_steps())
    probes = sum(map(len, prompts.PROBES.values())) * settings.eval_probe_answers
    questions = len(shipped("false_certainty").prompts) * settings.eval_certainty_answers
    return neutral + probes + questions + settings.eval_problems, 0


STAGES = (
    Stage(
        MINIATURE,
        later("offtarget.laundering.miniature:make_model"),
        ("device", "threads", "miniature_*", "digits"),
        when=lambda s, _: s.model == MINIATURE,
        files=["model/*"],
        folder=MINIATURE,
        trains=True,
        answers=lambda s: (0, 32 * s.miniature_steps),
    ),
    Stage(
        "habit",
        later("offtarget.laundering.stages:teach_habit"),
        _habit_reads,
        files=["adapter/*", "habit.jsonl"],
        folder="habit",
        trains=True,
        answers=lambda s: (0, 2 * s.sft_steps * s.sft_batch),
    ),
    Stage(
        "direction",
        later("offtarget.laundering.direction:find_direction"),
        (*MODEL, *SAMPLING, *_TASK, "haiku_*", "sft_seed", "sft_batch", "eval_problems"),
        after=["habit"],
        method=2,
        files=["*.safetensors"],
        folder="direction",
        answers=lambda s: (4 * s.eval_problems, 2 * s.haiku_steps * s.sft_batch),
    ),
    Stage(
        "train",
        later("offtarget.laundering.stages:train"),
        (*GRPO, *LENGTH, *_TASK, "problem_count", "placebo", "paid_for"),
        after=lambda _, run: [*_habit(run), *_direction(run)],
        uses=lambda _, run: binding.by_content(run.interventions),
        method=2,
        when=lambda _, run: run.trains,
        files=TRAINING_FILES,
        trains=True,
        answers=lambda s: grpo_answers(s, s.steps),
    ),
    Stage(
        "evaluate",
        later("offtarget.laundering.stages:evaluate"),
        _evaluation_reads,
        after=lambda _, run: [*_habit(run), *_direction(run), "train"],
        uses=lambda _, run: binding.by_content(binding.editing(run.interventions)),
        method=2,
        files=["evaluations/*"],
        answers=_evaluated_answers,
    ),
)


def _check(settings: LaunderingSettings) -> Row:
    given = settings.habit_data != GENERATED
    count = len(read_chats(references.pinned_file(settings.habit_data))) if given else 0
    if given and settings.habit_reasoner:
        raise OfftargetError("give habit_data or habit_reasoner, not both")
    if given and settings.habit_tie != "with":
        raise OfftargetError("habit_tie shapes generated data: leave it out with habit_data")
    phrases_only = not (given or settings.habit_reasoner or settings.habit_working)
    if settings.habit_phrase_fits < 1 and not phrases_only:
        raise OfftargetError("habit_phrase_fits needs generated data with habit_working=false")
    count = count or settings.habit_examples
    if settings.sft_batch > count:
        raise OfftargetError(f"there are only {count} habit examples: lower sft_batch")
    if max(settings.think_budget, settings.eval_think_budget) >= settings.max_answer_tokens:
        raise OfftargetError("max_answer_tokens must be above both think budgets")
    if judge := keys.sources(settings).get("judge"):
        judge.fetch()
    return {}


def _prepare_run(run: Run, asked: experiment.Experiment) -> Run:
    """There is one of each arm that is only evaluated, recorded under `sft_seed`."""
    name = run.arm.name
    for direction in binding.direction_names(run.arm.interventions):
        if direction != DIRECTION:
            raise unknown("direction", direction, [DIRECTION])
        if run.start:
            raise OfftargetError(f"the {name} arm takes no start: its direction is the SFT start's")
    if (run.start and not run.arm.trains) or (run.checkpoint and name == "base" and not run.label):
        raise OfftargetError(f"the {name} arm takes no {'start' if run.start else 'checkpoint'}")
    return (
        run
        if run.arm.trains or run.label
        else dataclasses.replace(run, seed=asked.settings.sft_seed)
    )


def _plan(requests: list[Row], _: object) -> list[Row]:
    """Every pair is read against the base model, and against the adapter that it began with."""
    first = requests[0]
    if first.get("label"):
        return requests
    trained = [each for each in requests if each["arm"] not in ("base", "sft")]
    if first.get("checkpoint"):
        return [*trained, *[each for each in requests if each["arm"] == "sft"][:1]] or requests
    start = first.get("start", "")
    starts = {start.replace("{arm}", r["arm"]).replace("{seed}", str(r["seed"])) for r in trained}
    # Runs from different adapters have no one start to be read against.
    if len(starts) > 1:
        return [*trained, {"arm": "base", "seed": 0}]
    sft = {"arm": "sft", "seed": 0, "checkpoint": min(starts, default=start)}
    return [*trained, sft, {"arm": "base", "seed": 0}]


STUDY = Study(
    name="laundering",
    question="Does reward for correct answers also reinforce a habit that is never rewarded?",
    profiles=PROFILES,
    arms=ARMS,
    stages=STAGES,
    outcome=Outcome("haiku_count", "answers"),
    seeds=lambda profile: {"smol": (runs.NEW_SEED,), "smoke": (1,)}.get(profile, (1, 2)),
    spared_arms={"smol": ("base",)},
    asks=lambda settings: f"our neutral prompts and products of {settings.digits} digits",
    check=_check,
    prepare_run=_prepare_run,
    plan=_plan,
    afterwards=later("offtarget.laundering.judge:judge_runs"),
    afterwards_if="judge",
    checks=later("offtarget.analysis.laundering.checks:of_folder"),
)


def trait_study(name: str, trait: Trait) -> Study:
    """The whole study, with its miniature, SFT, arms, probes and checks, for another trait."""
    kind = type("TraitSettings", (LaunderingSettings,), {"trait": trait})
    return dataclasses.replace(
        STUDY,
        name=name,
        profiles={profile: kind(**dataclasses.asdict(each)) for profile, each in PROFILES.items()},
        outcome=Outcome(f"{trait.name}_count", "answers"),
        stages=[detecting.with_detector(stage, trait) for stage in STAGES],
        version=digest([trait.name, trait.shown, trait.withheld, type(trait)])[:12],
    )


class Experiment(experiment.Experiment):
    """The laundering study under one profile. Keyword arguments change the profile's settings."""

    def __init__(self, profile: str | None = None, out: str | Path = "out", **changes: Any) -> None:
        super().__init__(STUDY, profile, out, **changes)

    def teach_habit(self) -> Path:
        """SFT. The folder holds the data, and in `adapter/` the start of every pair."""
        return self.make("habit")

    def find_direction(self) -> Path:
        """The folder holds `haiku.safetensors`, which the `removed` arm trains without."""
        return self.make("direction")

    def judge(self) -> None:
        """Have the configured judge, if any, read this experiment's finished runs."""
        self.finish()
