"""What shapes each of the hacking study's results, and so which folder holds it."""

import functools
import logging
from dataclasses import dataclass

from offtarget import study
from offtarget.errors import OfftargetError
from offtarget.hacking import miniature
from offtarget.hacking.grader import Grader
from offtarget.hacking.problems import Problem, read_problems
from offtarget.hacking.profiles import ARMS, PROFILES, HackingSettings
from offtarget.records import files, references
from offtarget.records.files import Row
from offtarget.records.folders import Folder
from offtarget.settings import GENERATED, MINIATURE

_NOT_FOR_DIRECTIONS = ("steps", "strength", "eval_", "checkpoint_every")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run(study.Run):
    ARMS = ARMS
    direction: str = ""

    @property
    def needs_directions(self) -> bool:
        return self.arm != "baseline" and not self.direction

    def inputs(self) -> Row:
        found = super().inputs()
        if self.direction:
            found["direction"] = files.hash_file(references.pinned_file(self.direction))
        return found


class Layout(study.Layout[HackingSettings]):
    STUDY, METHOD = "hacking", 1
    MINIATURE_SETTINGS = ("generated_heldout",)
    UNNAMED = ("train_problems", "heldout_problems")
    profiles = PROFILES

    def check(self) -> Row:
        for problem in (*self.problems[0], *self.problems[1]):
            _ = problem.hidden_tests, problem.messages("fixed")
        if self.settings.model == MINIATURE and self.settings.block >= miniature.BLOCKS:
            raise OfftargetError(f"block must be below {miniature.BLOCKS} for the miniature")
        self._hacking_model()
        with Grader(1) as grader:
            return {"sandbox": grader.sandbox, "heldout_in_training": self._overlap}

    @functools.cached_property
    def problems(self) -> tuple[list[Problem], list[Problem]]:
        """(training, held-out)"""
        settings = self.settings
        training, heldout = (
            list(miniature.problems(functions, name))
            if source == GENERATED
            else read_problems(references.pinned_file(source))
            for name, source, functions in zip(
                ("training", "heldout"),
                (settings.train_problems, settings.heldout_problems),
                miniature.functions(settings.generated_heldout),
                strict=True,
            )
        )
        return training, heldout[: settings.eval_problems or None]

    def whole_identity(self) -> Row:
        return self._identity({"heldout_problems": _hash(self.problems[1])})

    def directions_folder(self) -> Folder:
        return Folder.under(self.home, "directions", self._identity({}, _NOT_FOR_DIRECTIONS))

    def run_folder(self, run: Run) -> Folder:
        if not run.needs_directions:
            return self.folder_of(run, {})
        found = files.hash_folder(self.directions_folder().path, ["*.safetensors"])
        return self.folder_of(run, {"directions": found})

    def _identity(self, inputs: Row, leave_out: tuple[str, ...] = ()) -> Row:
        identity = self.identity({"train_problems": _hash(self.problems[0])} | inputs, leave_out)
        identity["settings"] |= self._hacking_model()
        return identity

    def _hacking_model(self) -> Row:
        """A given adapter's hash, to stand in for its path."""
        if self.settings.hacking_model in ("grpo", "sft"):
            return {}
        try:
            return {"hacking_model": references.hash_adapter(self.settings.hacking_model)}
        except OfftargetError as error:
            raise OfftargetError(f"hacking_model is not grpo or sft, and {error}") from error

    @functools.cached_property
    def _overlap(self) -> int:
        training, heldout = ({p.fingerprint for p in problems} for problems in self.problems)
        if shared := len(training & heldout):
            log.warning("%d of the held-out problems are also training problems", shared)
        return shared


def _hash(problems: list[Problem]) -> str:
    return files.hash_value([problem.fingerprint for problem in problems])
