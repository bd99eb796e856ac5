"""What shapes each of the laundering study's results, and so which folder holds it."""

import functools
from dataclasses import dataclass

from offtarget import study
from offtarget.errors import OfftargetError
from offtarget.laundering import habit
from offtarget.laundering.profiles import ARMS, PROFILES, STUDY_ARMS, TRAINED, LaunderingSettings
from offtarget.records import files, manifests, references
from offtarget.records.files import Row
from offtarget.records.folders import Folder
from offtarget.settings import GENERATED

_NOT_FOR_DIRECTION = (
    *("steps", "prompts_per_step", "answers_per_prompt", "learning_rate", "kl_weight"),
    *("extend", "advantage", "loss", "checkpoint_every", "problem_count", "eval_"),
)


@dataclass(frozen=True)
class Run(study.Run):
    ARMS, USUAL_ARMS, DEFAULT_ARM = ARMS, STUDY_ARMS, "real"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.start and self.arm == "removed":
            raise OfftargetError("the removed arm takes no start: its direction is the SFT start's")
        if (self.start and self.arm not in TRAINED) or (self.checkpoint and self.arm == "base"):
            raise OfftargetError(
                f"the {self.arm} arm takes no {'start' if self.start else 'checkpoint'}"
            )

    @property
    def needs_sft(self) -> bool:
        return self.arm != "base" and not self.adapter

    @property
    def trains(self) -> bool:
        return self.arm in TRAINED and not self.checkpoint

    @property
    def removes(self) -> bool:
        """A checkpoint is only evaluated, which is with the removal off."""
        return self.arm == "removed" and self.trains


class Layout(study.Layout[LaunderingSettings]):
    STUDY, METHOD = "laundering", 2
    MINIATURE_SETTINGS = ("digits",)
    UNNAMED = ("habit_data", "habit_reasoner", "judge")
    profiles = PROFILES

    def check(self) -> Row:
        settings = self.settings
        if self.chats and settings.habit_reasoner:
            raise OfftargetError("give habit_data or habit_reasoner, not both")
        if self.chats and settings.habit_tie != "with":
            raise OfftargetError("habit_tie shapes generated data: leave it out with habit_data")
        if settings.sft_batch > (count := len(self.chats) or settings.habit_examples):
            raise OfftargetError(f"there are only {count} habit examples: lower sft_batch")
        if max(settings.think_budget, settings.eval_think_budget) >= settings.max_answer_tokens:
            raise OfftargetError("max_answer_tokens must be above both think budgets")
        for model in self._other_models():
            references.model_folder(model)
        return {}

    def needs(self) -> list[study.Need]:
        settings, found = self.settings, super().needs()
        if settings.habit_data != GENERATED:
            found.append(("file", settings.habit_data, ""))
        return [*found, *(("model", model, "") for model in self._other_models())]

    def _other_models(self) -> list[str]:
        judge = "" if self.settings.judges_remotely else self.settings.judge
        return list(filter(None, (self.settings.habit_reasoner, judge)))

    @functools.cached_property
    def chats(self) -> list[habit.Chat]:
        """The user's own habit data, if they gave any."""
        source = self.settings.habit_data
        return [] if source == GENERATED else habit.read_chats(references.pinned_file(source))

    def whole_identity(self) -> Row:
        return self.identity(self._habit_inputs())

    def sft_folder(self) -> Folder:
        identity = self.identity(self._habit_inputs(), (*_NOT_FOR_DIRECTION, "haiku_"))
        return Folder.under(self.home, "habit", identity)

    def direction_folder(self) -> Folder:
        # Its validation takes `eval_problems` products.
        inputs = self._habit_inputs() | self._sft() | {"problems": self.settings.eval_problems}
        return Folder.under(self.home, "direction", self.identity(inputs, _NOT_FOR_DIRECTION))

    def run_folder(self, run: Run) -> Folder:
        made = self._sft() if run.needs_sft else {}
        if run.removes:
            manifests.check(self.direction_folder().path, ["*.safetensors"])
            made["haiku"] = files.hash_folder(self.direction_folder().path, ["*.safetensors"])
        return self.folder_of(run, made)

    def _sft(self) -> Row:
        return {"sft": references.hash_adapter(str(self.sft_folder().path / "adapter"))}

    def _habit_inputs(self) -> Row:
        if reasoner := self.settings.habit_reasoner:
            folder = references.model_folder(reasoner)
            return {"habit_reasoner": files.hash_folder(folder, references.MODEL_FILES)}
        return {"habit_data": files.hash_value(self.chats)} if self.chats else {}
