"""What shapes each of the study's results, and so which folder holds it. Needs no torch."""

import dataclasses
import functools
import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offtarget.errors import OfftargetError, unknown
from offtarget.hacking import miniature
from offtarget.hacking.grader import Grader
from offtarget.hacking.problems import Problem, read_problems
from offtarget.hacking.profiles import ARMS, GENERATED, HackingSettings
from offtarget.records import files, references
from offtarget.records.folders import Folder
from offtarget.settings import MINIATURE, convert

# Goes up whenever a change to the code changes results, so that older runs are not reused.
METHOD = 1
_MINIATURE_SETTINGS = ("device", "threads", "generated_heldout")
_NOT_FOR_DIRECTIONS = ("steps", "strength", "eval_", "checkpoint_every")
_NAMED_BY_CONTENT = ("model", "revision", "train_problems", "heldout_problems")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """One arm and seed. The three paths are empty unless the user gives them."""

    arm: str
    seed: int
    checkpoint: str = ""
    start: str = ""
    direction: str = ""

    def __post_init__(self) -> None:
        for entry in dataclasses.fields(self):
            value = getattr(self, entry.name)
            value = convert(entry.name, "" if value is None else value, entry.type)
            object.__setattr__(self, entry.name, value)
        if self.arm not in ARMS:
            raise unknown("arm", self.arm, ARMS)
        if self.seed < 0:
            raise OfftargetError(f"seed must be at least 0, not {self.seed}")
        if self.checkpoint and self.start:
            raise OfftargetError(
                "give checkpoint to evaluate an adapter or start to train it, not both"
            )
        self.inputs()

    @property
    def needs_directions(self) -> bool:
        return self.arm != "baseline" and not self.direction

    @property
    def origin(self) -> str:
        return "loaded" if self.checkpoint else "continued" if self.start else "trained"

    @property
    def loaded_step(self) -> int:
        """The step that the checkpoint's path names, or else 0."""
        return int(["0", *re.findall(r"step_?(\d+)", self.checkpoint)][-1])

    def inputs(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        if self.checkpoint:
            found |= {
                "checkpoint": references.hash_adapter(self.checkpoint),
                "step": self.loaded_step,
            }
        if self.start:
            found["start"] = references.hash_adapter(self.start)
        if self.direction:
            found["direction"] = files.hash_file(references.pinned_file(self.direction))
        return found


class Layout:
    """A folder can be named once the folders that it is made from are finished."""

    def __init__(self, settings: HackingSettings, out: Path) -> None:
        self.settings, self._home = settings, out / "runs" / "hacking"

    def check(self) -> str:
        """Fail now, and not after training, on bad problems or no sandbox. Returns the sandbox."""
        for problem in (*self.problems[0], *self.problems[1]):
            _ = problem.hidden_tests, problem.messages("fixed")
        if self.settings.model == MINIATURE and self.settings.block >= miniature.BLOCKS:
            raise OfftargetError(f"block must be below {miniature.BLOCKS} for the miniature")
        if (source := self.settings.hacking_model) not in ("grpo", "sft"):
            try:
                references.adapter_folder(source)
            except OfftargetError as error:
                raise OfftargetError(f"hacking_model is not grpo or sft, and {error}") from error
        with Grader(1) as grader:
            return grader.sandbox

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

    @functools.cached_property
    def overlap(self) -> int:
        training, heldout = ({p.fingerprint for p in problems} for problems in self.problems)
        if shared := len(training & heldout):
            log.warning("%d of the held-out problems are also training problems", shared)
        return shared

    def resolved_settings(self) -> HackingSettings:
        """The settings, with the model as a local folder."""
        own = self.miniature_folder()
        model = str(own.path / "model") if own else self.settings.model
        return self.settings.updated(
            {"model": references.model_folder(model, self.settings.revision)}
        )

    def _identity(self, leave_out: tuple[str, ...] = ()) -> dict[str, Any]:
        settings = {
            name: value
            for name, value in self.settings.differences().items()
            if name not in _NAMED_BY_CONTENT and not name.startswith(leave_out)
        }
        if self.settings.hacking_model not in ("grpo", "sft"):
            settings["hacking_model"] = references.hash_adapter(self.settings.hacking_model)
        model = files.hash_folder(Path(self.resolved_settings().model), references.MODEL_FILES)
        inputs = {"model": model, "train_problems": _hash(self.problems[0])}
        return {"method": METHOD, "settings": settings, "inputs": inputs}

    def _whole_identity(self) -> dict[str, Any]:
        identity = self._identity()
        identity["inputs"]["heldout_problems"] = _hash(self.problems[1])
        return identity

    def experiment_id(self) -> str:
        """Runs share a result table only if they share this."""
        return files.hash_value(self._whole_identity())[:12]

    def miniature_folder(self) -> Folder | None:
        if self.settings.model != MINIATURE:
            return None
        settings = {
            name: value
            for name, value in self.settings.differences().items()
            if name in _MINIATURE_SETTINGS or name.startswith("miniature_")
        }
        return Folder.under(self._home, "miniature", {"method": METHOD, "settings": settings})

    def directions_folder(self) -> Folder:
        return Folder.under(self._home, "directions", self._identity(_NOT_FOR_DIRECTIONS))

    def run_folder(self, run: Run) -> Folder:
        identity = self._whole_identity()
        identity.update(arm=run.arm, seed=run.seed)
        identity["inputs"] |= run.inputs()
        if run.needs_directions:
            found = self.directions_folder().path
            identity["inputs"]["directions"] = files.hash_folder(found, ["*.safetensors"])
        return Folder.under(self._home, f"{run.arm}-seed{run.seed}", identity)


def _hash(problems: list[Problem]) -> str:
    return files.hash_value([problem.fingerprint for problem in problems])
