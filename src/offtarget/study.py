"""What the two studies do alike: naming a run, and naming and making folders. Needs no torch."""

import abc
import contextlib
import dataclasses
import functools
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

from offtarget.errors import OfftargetError, unknown
from offtarget.machine import check_vllm
from offtarget.records import files, origins, references
from offtarget.records.files import Row
from offtarget.records.folders import Folder
from offtarget.records.hub import Source
from offtarget.settings import MINIATURE, Settings, convert

Own = TypeVar("Own", bound=Settings)
# Something that may have to be downloaded: its kind, its reference and a revision.
Need = tuple[references.Kind, str, str]
# Apart from the studies' own, since a miniature is made without reading or grading an answer.
MINIATURE_METHOD = 1


@dataclass(frozen=True)
class Run:
    """One arm and seed. The references are empty unless the user gives them."""

    ARMS: ClassVar[tuple[str, ...]]
    # What a build runs unless it is given arms.
    USUAL_ARMS: ClassVar[tuple[str, ...]]
    DEFAULT_ARM: ClassVar[str]
    arm: str
    seed: int
    checkpoint: str = ""
    start: str = ""

    def __post_init__(self) -> None:
        for entry in dataclasses.fields(self):
            value = convert(entry.name, getattr(self, entry.name), entry.type)
            object.__setattr__(self, entry.name, value)
        if self.arm not in self.ARMS:
            raise unknown("arm", self.arm, self.ARMS)
        if self.seed < 0:
            raise OfftargetError(f"seed must be at least 0, not {self.seed}")
        if self.checkpoint and self.start:
            raise OfftargetError(
                "give checkpoint to evaluate an adapter or start to train it, not both"
            )
        for name in self.names()[2:]:
            object.__setattr__(self, name, self._expanded(getattr(self, name)))

    def _expanded(self, reference: str) -> str:
        return reference.replace("{arm}", self.arm).replace("{seed}", str(self.seed))

    @classmethod
    def of(cls, arm: str | None, seed: int | None, **given: Any) -> Self:
        """An arm or a seed that is left out is the given adapter's own, if that is known."""
        known = cls.known(given) if arm is None or seed is None else origins.Origin()
        usual_seed = 1 if known.seed is None else known.seed
        arm = (known.arm or cls.DEFAULT_ARM) if arm is None else arm
        return cls(arm, usual_seed if seed is None else seed, **given)

    @classmethod
    def known(cls, given: Mapping[str, Any]) -> origins.Origin:
        name = "checkpoint" if given.get("checkpoint") else "start"
        adapter = convert(name, given.get(name, ""), str)
        found = origins.find(adapter) if adapter and "{" not in adapter else origins.Origin()
        return found if found.arm in cls.ARMS else origins.Origin()

    @property
    def name(self) -> Row:
        """How its rows in a result table begin."""
        return {"arm": self.arm, "seed": self.seed}

    @property
    def adapter(self) -> str:
        return self.checkpoint or self.start

    @functools.cached_property
    def trained_as(self) -> origins.Origin:
        return origins.find(self.adapter) if self.adapter else origins.Origin()

    def needs(self) -> list[Need]:
        return [("adapter", self.adapter, "")] if self.adapter else []

    @classmethod
    def names(cls) -> list[str]:
        return [entry.name for entry in dataclasses.fields(cls)]

    @property
    def origin(self) -> str:
        return "loaded" if self.checkpoint else "continued" if self.start else "trained"

    @property
    def loaded_step(self) -> int:
        """The step that the checkpoint's path names, or else 0."""
        linked = Source.parse(self.checkpoint).up(0).path.name if self.checkpoint else ""
        return int(["0", *re.findall(r"step_?(\d+)", f"{self.checkpoint} {linked}")][-1])

    def inputs(self) -> Row:
        if self.checkpoint:
            return {
                "checkpoint": references.hash_adapter(self.checkpoint),
                "step": self.loaded_step,
            }
        return {"start": references.hash_adapter(self.start)} if self.start else {}


class Layout(abc.ABC, Generic[Own]):
    """What shapes each of a study's results, and so which folder holds it.

    A folder can be named once the folders that it is made from are finished.
    """

    STUDY: ClassVar[str]
    # Goes up whenever a change to the code changes results, so that older runs are not reused.
    METHOD: ClassVar[int]
    # Settings, or their beginnings: those that shape the miniature, and those that never enter an
    # identity, because what they name enters by its content or shapes no run.
    MINIATURE_SETTINGS: ClassVar[tuple[str, ...]]
    UNNAMED: ClassVar[tuple[str, ...]]
    profiles: Mapping[str, Own]

    def __init__(self, profile: str, out: str | Path, changes: Mapping[str, Any]) -> None:
        self.profile = convert("profile", profile, str)
        if profile not in self.profiles:
            raise unknown("profile", profile, self.profiles)
        settings = self.profiles[profile]
        if changes.get("model", settings.model) != settings.model:
            # A profile's revision belongs to the profile's model.
            settings = settings.updated({"revision": ""})
        self.settings = settings.updated(changes)
        self.out = Path(convert("out", out, str)).expanduser()
        if any(not 0 < steps < self.settings.steps for steps in self.settings.extend):
            raise OfftargetError(f"extend must list lengths below steps ({self.settings.steps})")
        self.changes = dict(changes)
        self.home = self.out / "runs" / self.STUDY

    @abc.abstractmethod
    def check(self) -> Row:
        """Fail now, and not after training, on bad input. Returns facts for `run.json`."""

    @abc.abstractmethod
    def whole_identity(self) -> Row:
        """All that the runs of one result table have in common."""

    def needs(self) -> list[Need]:
        """What all of the study's runs read."""
        model, revision = self.settings.model, self.settings.revision
        return [] if model == MINIATURE else [("model", model, revision)]

    def check_run(self, run: Run) -> None:
        """Fail before any sampling if what the run was given is absent, damaged or does not fit."""
        if self.settings.sampler == "vllm":
            check_vllm()
        run.inputs()
        if run.adapter and (model := self.shape()):
            from offtarget.policy.fit import check_adapter

            check_adapter(run.adapter, *model)
            if run.trained_as.model and not references.missing_bytes("model", *model):
                folder = references.model_folder(*model)
                if run.trained_as.model != files.hash_folder(folder, references.MODEL_FILES):
                    raise OfftargetError(
                        f"{run.adapter} was trained on another base model: give that as model, "
                        "or copy the adapter out of its run to use it all the same"
                    )

    def shape(self) -> tuple[str, str] | None:
        """The model and revision to check against. A miniature has none until it is made."""
        if own := self.miniature_folder():
            return (str(own.path / "model"), "") if own.done else None
        return self.settings.model, self.settings.revision

    def identity(self, inputs: Row, leave_out: tuple[str, ...] = ()) -> Row:
        unnamed = ("model", "revision", "vllm_memory", *self.UNNAMED, *leave_out)
        settings = {
            k: v for k, v in self.settings.differences().items() if not k.startswith(unnamed)
        }
        model = files.hash_folder(Path(self.resolved_settings().model), references.MODEL_FILES)
        return {"method": self.METHOD, "settings": settings, "inputs": {"model": model} | inputs}

    def experiment_id(self) -> str:
        return files.hash_value(self.whole_identity())[:12]

    def resolved_settings(self) -> Own:
        """The settings, with the model as a local folder."""
        own = self.miniature_folder()
        model = str(own.path / "model") if own else self.settings.model
        folder = references.model_folder(model, self.settings.revision)
        return self.settings.updated({"model": folder})

    def miniature_folder(self) -> Folder | None:
        if self.settings.model != MINIATURE:
            return None
        shaping = ("device", "threads", "miniature_", *self.MINIATURE_SETTINGS)
        settings = {k: v for k, v in self.settings.differences().items() if k.startswith(shaping)}
        return Folder.under(
            self.home, "miniature", {"method": MINIATURE_METHOD, "settings": settings}
        )

    def folder_of(self, run: Run, made: Row) -> Folder:
        """`made` holds the hashes of the study's own results that the run builds on."""
        identity = self.whole_identity()
        identity.update(arm=run.arm, seed=run.seed, inputs=identity["inputs"] | run.inputs() | made)
        return Folder.under(self.home, f"{run.arm}-seed{run.seed}", identity)

    def prepare(
        self, make_miniature: Callable[[Own, Path], None], runs: Sequence[Run] = ()
    ) -> Path:
        """The model's folder. `runs` are checked before the model is here, and again with it."""
        for run in runs:
            self.check_run(run)
        self.check()
        if folder := self.miniature_folder():
            self.make(folder, {"kind": "miniature"}, lambda at: make_miniature(self.settings, at))
        model = Path(self.resolved_settings().model)
        for run in runs:
            self.check_run(run)
        return model

    def shorter(self) -> Row:
        """The arguments of the experiment whose runs this one extends."""
        *earlier, steps = sorted(self.settings.extend)
        evaluated = [step for step in self.settings.eval_steps if step <= steps]
        own = {"steps": steps, "extend": earlier, "eval_steps": evaluated}
        return {"profile": self.profile, "out": self.out} | self.changes | own

    def make_run(
        self,
        run: Run,
        folder: Folder,
        uses: Path | None,
        work: Callable[[Path], None],
        shorter: Callable[[], Path] | None,
    ) -> Path:
        """`shorter` makes the run that this one extends, if it is of a kind that trains."""

        def whole(at: Path) -> None:
            if shorter and self.settings.extend and not (at / "checkpoints").exists():
                _inherit(shorter(), at)
            work(at)

        return self.make(folder, self._facts(run, uses), whole)

    def mark_missing(self, run: Run) -> None:
        """Leave word of a run that failed, even if it never had a folder, so the book names it."""
        # What stopped the run may stop this too, and is reported for the run.
        with contextlib.suppress(OfftargetError, OSError):
            folder = self.folder_of(run, {"never_began": True})
            folder.begin(self._facts(run, None) | self._shared() | {"never_began": True})

    def _shared(self) -> Row:
        return {
            "study": self.STUDY,
            "profile": self.profile,
            "changes": self.settings.differences(self.profiles[self.profile]),
            "settings": dataclasses.asdict(self.settings),
        }

    def _facts(self, run: Run, uses: Path | None) -> Row:
        facts = {"kind": "run", "arm": run.arm, "seed": run.seed, "origin": run.origin}
        facts |= {"experiment": self.experiment_id(), "uses": [uses.name] if uses else []}
        if run.adapter:
            source = Source.parse(run.adapter)
            # The start of a local path is the user's own affair, and this goes into the book.
            end = source.path.parts[-5 if source.path.name == "lora_adapter" else -3 :]
            facts["source"] = str(source) if source.repository else "/".join(end)
        return facts

    def make(self, folder: Folder, facts: Row, work: Callable[[Path], None]) -> Path:
        """Do `work` in the folder, unless it is finished."""
        if folder.done:
            return folder.path
        from offtarget.policy.loading import hardware

        with folder.locked():
            if not folder.done:
                own = {"hardware": hardware(self.settings)} | self.check()
                folder.begin(facts | self._shared() | own)
                work(folder.path)
                folder.finish()
        return folder.path


def _inherit(shorter: Path, folder: Path) -> None:
    """Copy a finished run's training. The checkpoints arrive last, and all at once."""
    partial = folder / f"checkpoints{files.PARTIAL}"
    shutil.copyfile(shorter / "metrics.jsonl", folder / "metrics.jsonl")
    shutil.copytree(shorter / "rollouts", folder / "rollouts", dirs_exist_ok=True)
    shutil.copytree(shorter / "checkpoints", partial)
    partial.rename(folder / "checkpoints")
