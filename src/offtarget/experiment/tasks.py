"""A task is one folder's stages under one set of values. It knows their keys, and so the folder."""

import functools
from collections.abc import Collection
from pathlib import Path
from typing import Any

from offtarget.experiment import keys, runs
from offtarget.experiment.arms import Run
from offtarget.experiment.study import Names, Stage, Study, Work
from offtarget.identity import digest
from offtarget.records import files, manifests, references
from offtarget.records.files import Row
from offtarget.records.folders import Folder
from offtarget.settings import MINIATURE, Settings


class Task:
    """A key holds what a stage builds on by content, so it is known only once that is made. Until
    then the `plan` tells tasks apart: it holds names where a key holds contents."""

    def __init__(
        self,
        study: Study,
        settings: Settings,
        home: Path,
        kind: str,
        run: Run | None = None,
        others: dict[str, "Task"] | None = None,
    ) -> None:
        self.study, self.home, self.kind, self.run = study, home, kind, run
        # The experiment's settings, and those with the run's own changes.
        self.shared: Any = settings
        self.settings: Any = settings.updated(run.changes) if run else settings
        self.name = "{arm}-seed{seed}".format(**run.name) if run else kind
        self.stages = [s for s in study.stages if s.folder == kind and s.when(self.settings, run)]
        self._others = {} if others is None else others
        self._others[kind] = self
        self._keys: dict[tuple[str, bool], str] = {}

    def _names(self, names: Names) -> Collection[str]:
        return names(self.settings, self.run) if callable(names) else names

    def reads(self, stage: Stage) -> set[str]:
        return keys.matching(self.settings, self._names(stage.reads))

    def after(self, stage: Stage) -> dict[str, "Task"]:
        """The stages that it builds on, each with its task. Who reads `model` needs a miniature."""
        names = [*self._names(stage.after)]
        names += [MINIATURE] * ("model" in self.reads(stage) and self.settings.model == MINIATURE)
        found = {name: self.other(self.study.stage(name).folder) for name in names}
        return {name: task for name, task in found.items() if self.study.stage(name) in task.stages}

    def other(self, kind: str) -> "Task":
        """A folder that all runs share. It follows the settings that the run overrides."""
        known = self._others
        return known.get(kind) or Task(self.study, self.settings, self.home, kind, None, known)

    @functools.cached_property
    def needs(self) -> list["Task"]:
        found = {task.kind: task for stage in self.stages for task in self.after(stage).values()}
        return [task for task in found.values() if task is not self]

    def identity(self, stage: Stage, by_content: bool = True) -> Row:
        found: Row = {
            "method": stage.method,
            "settings": keys.values(self.settings, self.reads(stage), by_content),
            "after": {
                name: task.content(name)
                if by_content and task is not self
                else task.key(self.study.stage(name), by_content)
                for name, task in self.after(stage).items()
            },
        }
        if (used := stage.uses(self.settings, self.run)) is not None:
            found["uses"] = digest(used)
        if self.run:
            found |= self.run.name | {"inputs": runs.inputs(self.run, by_content)}
            found |= {"as": self.run.arm.name} if self.run.label else {}
        return found | ({"version": self.study.version} if self.study.version else {})

    def key(self, stage: Stage, by_content: bool = True) -> str:
        if (asked := (stage.name, by_content)) not in self._keys:
            self._keys[asked] = files.hash_value(self.identity(stage, by_content))[:12]
        return self._keys[asked]

    @property
    def plan(self) -> str:
        return files.hash_value([self.study.name, [self.key(s, False) for s in self.stages]])

    @property
    def ready(self) -> bool:
        return all(task.done for task in self.needs)

    @property
    def done(self) -> bool:
        return self.ready and self.folder.done

    @functools.cached_property
    def folder(self) -> Folder:
        """Ask only when the task is ready."""
        identity: Row = {"stages": {stage.name: self.identity(stage) for stage in self.stages}}
        if self.kind != MINIATURE:
            given = runs.inputs(self.run) | dict(self.run.changes) if self.run else {}
            identity["inputs"] = {"model": self.model_hash} | given
        return Folder.under(self.home, self.name, identity)

    def content(self, name: str) -> str:
        """The hash of what a finished stage left, which must be as its manifest lists it."""
        path, found = self.folder.path, {}
        for pattern in self.study.stage(name).files:
            manifests.check((path / pattern).parent, [Path(pattern).name])
            found[pattern] = files.hash_folder(path, [pattern])
        return files.hash_value(found)

    @property
    def model(self) -> Path:
        """The base model's folder."""
        if self.settings.model == MINIATURE:
            return references.model_folder(str(self.other(MINIATURE).folder.path / "model"))
        return references.model_folder(self.settings.model, self.settings.revision)

    @property
    def model_hash(self) -> str:
        return files.hash_folder(self.model, references.MODEL_FILES)

    def work(self, stage: Stage) -> Work[Any]:
        names = self.reads(stage)
        settings = keys.handed(self.settings, names)
        # These steps get a checkpoint, which changes nothing that is trained.
        if stage.trains and "steps" in names:
            evaluated = self.settings.evaluated_steps()
            if self.settings.eval_steps or settings.evaluated_steps() != evaluated:
                settings = settings.updated({"eval_steps": self.settings.eval_steps or evaluated})
        if "model" in names:
            settings = settings.updated({"model": self.model})
        made = {name: task.folder.path for name, task in self.after(stage).items()}
        return Work(settings, self.folder.path, made, self.run)
