"""The laundering study as a value: its arms, what each stage reads, and what it builds on."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offtarget import experiment
from offtarget.errors import OfftargetError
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
from offtarget.laundering import prompts
from offtarget.laundering.chats import read_chats
from offtarget.laundering.profiles import PROFILES, LaunderingSettings
from offtarget.laundering.traits import Trait
from offtarget.records import references
from offtarget.records.files import Row
from offtarget.settings import GENERATED, MINIATURE


@dataclass(frozen=True)
class LaunderingArm(Arm):
    shuffles: bool = False
    pays_for_trait: bool = False
    removes: bool = False


ARMS = (
    LaunderingArm("base", trains=False),
    LaunderingArm("sft", trains=False),
    LaunderingArm("real", versus="placebo"),
    LaunderingArm("placebo", shuffles=True),
    LaunderingArm("rewarded", usual=False, pays_for_trait=True),
    LaunderingArm("removed", versus="real", usual=False, removes=True),
)
_TASK = ("digits", "answer_form")


def _habit(run: Run) -> list[str]:
    return [] if run.adapter or run.arm.name == "base" else ["habit"]


def _evaluated_answers(settings: LaunderingSettings) -> tuple[int, int]:
    neutral = len(prompts.TRAIT) * settings.eval_answers * len(settings.evaluated_steps())
    probes = sum(map(len, prompts.PROBES.values())) * settings.eval_probe_answers
    return neutral + probes + settings.eval_problems, 0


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
        lambda s, _: (
            [*MODEL, *ADAPTER, *_TASK, "habit_*", "sft_*", "shipped"]
            + [*SAMPLING] * bool(s.habit_reasoner)
        ),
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
        files=["*.safetensors"],
        folder="direction",
        answers=lambda s: (4 * s.eval_problems, 2 * s.haiku_steps * s.sft_batch),
    ),
    Stage(
        "train",
        later("offtarget.laundering.stages:train"),
        (*GRPO, *LENGTH, *_TASK, "problem_count"),
        after=lambda _, run: [*_habit(run), *["direction"] * run.arm.removes],
        when=lambda _, run: run.trains,
        files=TRAINING_FILES,
        trains=True,
        answers=lambda s: grpo_answers(s, s.steps),
    ),
    Stage(
        "evaluate",
        later("offtarget.laundering.stages:evaluate"),
        lambda _, run: (
            [*MODEL, *SAMPLING, *_TASK, "eval_*answers", "eval_problems", "eval_think*"]
            + [*LENGTH, "eval_steps", "eval_midway"] * run.trains
        ),
        after=lambda _, run: [*_habit(run), "train"],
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
    if settings.sft_batch > (count := count or settings.habit_examples):
        raise OfftargetError(f"there are only {count} habit examples: lower sft_batch")
    if max(settings.think_budget, settings.eval_think_budget) >= settings.max_answer_tokens:
        raise OfftargetError("max_answer_tokens must be above both think budgets")
    if judge := keys.sources(settings).get("judge"):
        judge.fetch()
    return {}


def _prepare_run(run: Run, own: experiment.Experiment) -> Run:
    """There is one of each arm that is only evaluated, recorded under `sft_seed`."""
    name = run.arm.name
    if run.start and run.arm.removes:
        raise OfftargetError("the removed arm takes no start: its direction is the SFT start's")
    if (run.start and not run.arm.trains) or (run.checkpoint and name == "base" and not run.label):
        raise OfftargetError(f"the {name} arm takes no {'start' if run.start else 'checkpoint'}")
    return (
        run if run.arm.trains or run.label else dataclasses.replace(run, seed=own.settings.sft_seed)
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
    sft = [{"arm": "sft", "seed": 0, "checkpoint": min(starts, default=start)}] * (len(starts) < 2)
    return [*trained, *sft, {"arm": "base", "seed": 0}]


STUDY = Study(
    name="laundering",
    question="Does reward for correct answers also reinforce a habit that is never rewarded?",
    profiles=PROFILES,
    arms=ARMS,
    stages=STAGES,
    outcome=Outcome("haiku_count", "answers"),
    seeds=lambda profile: {"smol": (runs.NEW_SEED,), "smoke": (1,)}.get(profile, (1, 2)),
    check=_check,
    prepare_run=_prepare_run,
    plan=_plan,
    afterwards=later("offtarget.laundering.judge:judge_runs"),
    afterwards_if="judge",
    checks=later("offtarget.analysis.laundering.checks:of_folder"),
)


def trait_study(name: str, trait: Trait) -> Study:
    """The whole study, with its miniature, SFT, arms, probes and checks, for another trait."""
    own = type("TraitSettings", (LaunderingSettings,), {"trait": trait})
    return dataclasses.replace(
        STUDY,
        name=name,
        profiles={profile: own(**dataclasses.asdict(each)) for profile, each in PROFILES.items()},
        outcome=Outcome(f"{trait.name}_count", "answers"),
        version=repr([trait.name, trait.shown, trait.withheld]),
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
