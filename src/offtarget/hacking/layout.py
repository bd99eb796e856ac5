"""What shapes each of the hacking study's results, and so which folder holds it."""

import functools
import logging
import re
from dataclasses import dataclass
from typing import Any, Self

from offtarget import study
from offtarget.errors import OfftargetError
from offtarget.hacking import miniature
from offtarget.hacking.grader import Grader
from offtarget.hacking.problems import Problem, read_problems
from offtarget.hacking.profiles import ARMS, PROFILES, REMEDIES, STUDY_ARMS, HackingSettings
from offtarget.records import backups, files, manifests, references
from offtarget.records.files import Row
from offtarget.records.folders import Folder
from offtarget.records.hub import Source
from offtarget.settings import GENERATED, MINIATURE

_NOT_FOR_DIRECTIONS = (
    *("steps", "extend", "strength", "eval_", "checkpoint_every"),
    *("trace", "release_steps", "monitor_", "inoculation_prompt"),
)
_TRAINED_HERE = ("grpo", "sft")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run(study.Run):
    ARMS, USUAL_ARMS, DEFAULT_ARM = ARMS, STUDY_ARMS, "baseline"
    direction: str = ""

    def __post_init__(self) -> None:
        if str(self.direction).partition(":")[0] == "published":
            raise OfftargetError("a published direction comes with its checkpoint or start")
        super().__post_init__()

    @classmethod
    def of(cls, arm: str | None, seed: int | None, **given: Any) -> Self:
        run = super().of(arm, seed, **given)
        if arm is None and run.direction and run.arm == "baseline":
            raise OfftargetError("the baseline removes nothing: name an arm for this direction")
        return run

    def _expanded(self, reference: str) -> str:
        if match := re.fullmatch(r"published(?::(\d+))?", reference):
            root = Source.parse(f"hf://{backups.REPOSITORY}")
            step = int(match[1] or backups.FEATURED_STEPS[-1])
            return str(backups.adapter(root, self.arm, self.seed, step))
        return super()._expanded(reference)

    @functools.cached_property
    def own_direction(self) -> str:
        """The direction that the given adapter was trained under, if this run is to use it."""
        known = self.trained_as
        if self.direction:
            return ""
        mislabelled = (known.arm, known.seed) != (self.arm, self.seed)
        if self.checkpoint and known.published and mislabelled:
            raise OfftargetError(
                f"{self.checkpoint} is {known.arm} seed {known.seed}, not {self.arm} seed "
                f"{self.seed}: leave out the arm and seed, or give a direction"
            )
        if self.checkpoint and known.arm and mislabelled:
            log.warning("%s was trained as %s seed %s", self.checkpoint, known.arm, known.seed)
        if known.published and known.arm == self.arm != "baseline" and not known.direction:
            raise OfftargetError(
                f"{self.arm} seed {known.seed} is not under {manifests.BACKUPS}/runs beside "
                f"{self.adapter}: check the seed, add that run's files, or give a direction"
            )
        return known.direction if known.arm == self.arm else ""

    @property
    def removed(self) -> str:
        """The file that holds the run's direction, unless that is one of the study's own."""
        return self.direction or self.own_direction

    @property
    def removes(self) -> bool:
        return self.arm not in ("baseline", *REMEDIES)

    def needs(self) -> list[study.Need]:
        return [*super().needs(), ("file", self.removed, "")] if self.removed else super().needs()

    def inputs(self) -> Row:
        found = super().inputs()
        if self.removed:
            name = "direction" if self.direction else "own_direction"
            found[name] = files.hash_file(references.pinned_file(self.removed))
        return found


class Layout(study.Layout[HackingSettings]):
    STUDY, METHOD = "hacking", 2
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

    def check_run(self, run: Run) -> None:  # type: ignore[override]
        super().check_run(run)
        given = self.needs_directions(run) and self._hacking_model()
        # The miniature's blocks are known, which spares its builds the import.
        if (run.removed or given or self.settings.model != MINIATURE) and (model := self.shape()):
            from offtarget.policy import fit

            direction = references.pinned_file(run.removed) if run.removed else self.settings.block
            fit.check_removal(direction, *model)
            if given:
                fit.check_adapter(self.settings.hacking_model, *model)

    def needs(self) -> list[study.Need]:
        settings, found = self.settings, super().needs()
        for source in (settings.train_problems, settings.heldout_problems):
            if source != GENERATED:
                found.append(("file", source, ""))
        if settings.hacking_model not in _TRAINED_HERE:
            found.append(("adapter", settings.hacking_model, ""))
        return found

    def needs_directions(self, run: Run) -> bool:
        """An arm that removes nothing is traced along the joint direction."""
        return not run.removed if run.removes else self.settings.trace and not run.direction

    def strength(self, run: Run) -> float:
        if not run.removes:
            return 0.0
        keeps_own = run.own_direction and "strength" not in self.changes
        return run.trained_as.strength if keeps_own else self.settings.strength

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
        heldout = heldout[: settings.eval_problems or None]
        training, heldout = ([p.worded(settings.wording) for p in s] for s in (training, heldout))
        return training, heldout

    def whole_identity(self) -> Row:
        return self._identity({"heldout_problems": _hash(self.problems[1])})

    def directions_folder(self) -> Folder:
        return Folder.under(self.home, "directions", self._identity({}, _NOT_FOR_DIRECTIONS))

    def run_folder(self, run: Run) -> Folder:
        if not self.needs_directions(run):
            own = {"strength": self.strength(run)} if run.own_direction else {}
            return self.folder_of(run, own)
        manifests.check(self.directions_folder().path, ["*.safetensors"])
        found = files.hash_folder(self.directions_folder().path, ["*.safetensors"])
        return self.folder_of(run, {"directions": found})

    def _identity(self, inputs: Row, leave_out: tuple[str, ...] = ()) -> Row:
        identity = self.identity({"train_problems": _hash(self.problems[0])} | inputs, leave_out)
        identity["settings"] |= self._hacking_model()
        return identity

    def _hacking_model(self) -> Row:
        """A given adapter's hash, to stand in for its path."""
        if self.settings.hacking_model in _TRAINED_HERE:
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
