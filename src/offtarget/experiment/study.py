"""A study as one value: its profiles, arms, stages and main outcome."""

import dataclasses
import pkgutil
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from offtarget.errors import OfftargetError, unknown
from offtarget.experiment.arms import Arm, Run, check_name
from offtarget.records.files import Row
from offtarget.settings import Settings

StudySettings = TypeVar("StudySettings", bound=Settings)
# By name without the study's, which is put before it. The main table's name is empty.
Tables = Mapping[str, Sequence[Row]]
RUN = "run"


# The settings that go together, for `Stage.reads`.
MODEL = ("model", "revision", "device", "dtype", "fast_path", "threads")
SAMPLING = ("temperature", "top_p", "max_answer_tokens", "think_budget", "think_cue", "sampler")
ADAPTER = ("lora_*", "adam_beta2", "weight_decay")
UPDATE = (
    *("prompts_per_step", "answers_per_prompt", "learning_rate", "schedule", "warmup_steps"),
    *("max_grad_norm", "kl_weight", "advantage", "loss"),
)
GRPO = (*MODEL, *SAMPLING, *ADAPTER, *UPDATE)
LENGTH = ("steps", "extend")
TRAINING_FILES = (
    *("checkpoints/*/*", "rollouts/*", "metrics.jsonl"),
    *("training.json", "intervened.json"),
)


@dataclass(frozen=True)
class Work(Generic[StudySettings]):
    """What a stage is handed. To use a setting outside its `reads` is an error, and `model` is a
    local folder. `made` holds the folders of the stages that it builds on.

    `facts` go into the folder's record. A stage that all runs share has no run of its own.
    """

    settings: StudySettings
    folder: Path
    made: Mapping[str, Path]
    optional_run: Run | None = None
    facts: Row = field(default_factory=dict)

    @property
    def run(self) -> Run:
        if self.optional_run is None:
            raise OfftargetError("a stage outside a run's folder has no arm or seed")
        return self.optional_run


# Names, or a function of the settings and the run that gives them.
Names = Collection[str] | Callable[[Any, Any], Collection[str]]


@dataclass(frozen=True)
class Stage:
    """A function that fills part of a folder and returns its tables.

    Its key is made of the settings that it `reads` (`*` matches any text), the stages that it comes
    `after`, and the prompts, functions and other values that `uses(settings, run)` returns. A
    user's `fill` is in the key too. Ours is not: its `method` goes up when its results change.
    It is left out unless `when` holds. `files` are patterns for what it leaves in the folder.

    `rescore(work)` scores again a few of the answers that are stored in `work.folder`, which may be
    unfinished, and returns pairs of a stored score and the present one. If a pair differs, then
    something that no key holds has changed, and the stage is made anew in another folder.

    Stages with one `folder` fill it in order: a run's, or one that all runs share. A stage that
    `trains` continues from its checkpoints. `answers` gives the number that it samples and the
    number that it trains on, for an estimate, and `checks` reads a finished folder.
    """

    name: str
    fill: Callable[[Work[Any]], Tables | None]
    reads: Names
    after: Names = ()
    when: Callable[[Any, Any], object] = lambda settings, run: True
    files: Sequence[str] = ()
    folder: str = RUN
    method: int = 1
    trains: bool = False
    answers: Callable[[Any], tuple[int, int]] = lambda settings: (0, 0)
    checks: Callable[[Path, Run], Sequence[Row]] = lambda folder, run: ()
    uses: Callable[[Any, Any], object] = lambda settings, run: None
    rescore: Callable[[Work[Any]], Iterable[tuple[object, object]]] | None = None


def later(name: str) -> Callable[..., Any]:
    """The function `module:function`, imported when it is called, so planning needs no torch."""
    return lambda *arguments: pkgutil.resolve_name(name)(*arguments)


def grpo_answers(settings: Settings, steps: int) -> tuple[int, int]:
    return (count := steps * settings.prompts_per_step * settings.answers_per_prompt), count


@dataclass(frozen=True)
class Outcome:
    """A run's result: the main table's `column`, over the column `per` if one is named, in the row
    of its last step that has the values `where`."""

    column: str
    per: str = ""
    where: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Study:
    """The first arm that trains is a run's default. `seeds` gives a profile's usual ones, and
    `spared_arms` the arms that a build of a profile makes only if it is asked to.

    `added` names the arms from `with_arms`, and `given` what a run may be given. `version` is in
    every key. The hooks let a study refuse or complete what it is asked for:

    - `asks(settings)` says in words what a model is asked when it is evaluated.
    - `check(settings)` fails on bad input before any work, and returns facts for the records.
      `check_run(run, experiment)` does so for a run.
    - `prepare_request(request)` and `prepare_run(run, experiment)` act on each run, before and
      after its adapter is looked up.
    - `plan(requests, settings)` turns the runs that a build asks for into those that it makes.
    - `afterwards(experiment)` reads the finished runs, if the setting `afterwards_if` is given.
    - `checks(folder, name)` says whether the results in a folder tested anything.
    - `tests(folder, name)` gives the tests over those runs, which a build stores and prints.
    """

    name: str
    question: str
    profiles: Mapping[str, Settings]
    arms: Sequence[Arm]
    stages: Sequence[Stage]
    outcome: Outcome
    seeds: Callable[[str], Sequence[int]] = lambda profile: (1,)
    spared_arms: Mapping[str, Collection[str]] = field(default_factory=dict)
    given: Sequence[str] = ("checkpoint", "start", "label")
    version: str = ""
    added: Sequence[str] = ()
    asks: Callable[[Any], str] = lambda settings: "the study's held-out prompts"
    check: Callable[[Any], Row] = lambda settings: {}
    check_run: Callable[[Run, Any], None] = lambda run, experiment: None
    prepare_request: Callable[[Row], Row] = lambda request: request
    prepare_run: Callable[[Run, Any], Run] = lambda run, experiment: run
    plan: Callable[[list[Row], Any], list[Row]] = lambda requests, settings: requests
    afterwards: Callable[[Any], None] = lambda experiment: None
    afterwards_if: str = ""
    checks: Callable[[Path, str], Sequence[Row]] = lambda folder, name: ()
    tests: Callable[[Path, str], Sequence[Row]] = lambda folder, name: ()

    def __post_init__(self) -> None:
        check_name("the study", self.name)
        if len({arm.name for arm in self.arms}) < len(self.arms):
            raise OfftargetError(f"two arms of {self.name} have one name")
        if not (self.profiles and any(arm.trains for arm in self.arms)):
            raise OfftargetError(f"{self.name} needs a profile, and an arm that trains")
        for arm in self.arms:
            self.arm(arm.versus or arm.name)
            self.profiles[self.usual_profile].updated(arm.changes)

    @property
    def usual_profile(self) -> str:
        return "smol" if "smol" in self.profiles else next(iter(self.profiles))

    @property
    def setting_names(self) -> list[str]:
        return self.profiles[self.usual_profile].names()

    def with_arms(self, *arms: Arm) -> "Study":
        """The study with more arms, which share its starts, directions and finished runs.

        A build then runs the new arms and those that they are compared with, by default.
        """
        if not all(isinstance(arm, Arm) for arm in arms):
            raise OfftargetError("with_arms takes Arm values, each as an argument of its own")
        for arm in arms:
            if any(arm.name == each.name for each in self.arms):
                raise OfftargetError(f"{self.name} has an arm {arm.name}: choose another name")
        added = [*(self.arm(name) for name in self.added), *arms]
        compared = {arm.versus for arm in added}
        originals = [
            dataclasses.replace(arm, usual=arm.name in compared)
            for arm in self.arms
            if arm.name not in self.added
        ]
        return dataclasses.replace(
            self,
            arms=(*originals, *added),
            added=tuple(arm.name for arm in added),
            spared_arms={name: set(each) - compared for name, each in self.spared_arms.items()},
        )

    def arm(self, name: str) -> Arm:
        arms = {arm.name: arm for arm in self.arms}
        if name not in arms:
            raise unknown("arm", name, arms)
        return arms[name]

    def stage(self, name: str) -> Stage:
        stages = {stage.name: stage for stage in self.stages}
        if name not in stages:
            raise unknown("stage", name, stages)
        return stages[name]
