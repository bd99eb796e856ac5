"""A task is one folder's stages under one set of values. It knows their keys, and so the folder."""

import functools
from collections.abc import Collection
from pathlib import Path
from typing import Any, Protocol

from offtarget.experiment import keys, runs
from offtarget.experiment.arms import Arm, Run
from offtarget.experiment.study import RUN, Names, Stage, Study, Work
from offtarget.identity import digest, is_users
from offtarget.interventions import binding
from offtarget.records import files, manifests, references
from offtarget.records.files import Row
from offtarget.records.folders import Folder
from offtarget.settings import MINIATURE, Settings


class Editions(Protocol):
    """The numbers that part results whose code is the same. `rescoring.py` finds them."""

    def of_stage(self, stage: Stage) -> int: ...

    def of_interventions(self, task: "Task", stage: Stage) -> int: ...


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
        editions: Editions | None = None,
        others: dict[str, "Task"] | None = None,
    ) -> None:
        self.study, self.home, self.kind, self.run = study, home, kind, run
        self.settings: Any = settings.updated(run.changes) if run else settings
        self.name = "{arm}-seed{seed}".format(**run.name) if run else kind
        self.stages = [s for s in study.stages if s.folder == kind and s.when(self.settings, run)]
        self._editions = editions
        self._others = {} if others is None else others
        self._others[kind] = self
        # Each is hashed once, since the user's objects and files may change while the task runs.
        self._uses: dict[str, str] = {}
        self._keys: dict[tuple[str, bool], str] = {}

    def _names(self, names: Names) -> Collection[str]:
        return names(self.settings, self.run) if callable(names) else names

    def reads(self, stage: Stage) -> set[str]:
        """The names of the settings that the stage reads."""
        return keys.matching(self.settings, self._names(stage.reads))

    def after(self, stage: Stage) -> dict[str, "Task"]:
        """The stages that this one builds on, each with its task."""
        names = [*self._names(stage.after)]
        if "model" in self.reads(stage) and self.settings.model == MINIATURE:
            names.append(MINIATURE)
        found = {name: self.other(self.study.stage(name).folder) for name in names}
        return {name: task for name, task in found.items() if self.study.stage(name) in task.stages}

    def other(self, kind: str) -> "Task":
        """The task of a folder that runs share, under the settings that this run overrides."""
        return self._others.get(kind) or Task(
            self.study, self.settings, self.home, kind, None, self._editions, self._others
        )

    @functools.cached_property
    def needs(self) -> list["Task"]:
        """The other tasks that must be finished first."""
        found = {task.kind: task for stage in self.stages for task in self.after(stage).values()}
        return [task for task in found.values() if task is not self]

    def used(self, stage: Stage, with_interventions: bool = True) -> list[object]:
        """The values beside settings that shape a stage, the user's own code among them."""
        used = stage.uses(self.settings, self.run)
        found = [] if used is None else [used]
        fill = stage.fill.func if isinstance(stage.fill, functools.partial) else stage.fill
        fill_is_users = is_users(getattr(fill, "__func__", fill))
        if fill_is_users:
            found.append(stage.fill)
        # Our stages that only evaluate say for themselves which interventions shape them.
        interventions = self.run.interventions if self.run and with_interventions else ()
        if interventions and (stage.trains or fill_is_users):
            found.append(binding.by_content(interventions))
        members = keys.users_members(self.settings)
        if members:
            found.append(members)
        return found

    def uses(self, stage: Stage) -> str:
        """The digest of what is `used`, or nothing if only settings shape the stage."""
        if stage.name not in self._uses:
            used = self.used(stage)
            self._uses[stage.name] = digest(used)[:12] if used else ""
        return self._uses[stage.name]

    def identity(self, stage: Stage, by_content: bool = True) -> Row:
        """All that shapes a stage's result, as its folder's record shows it."""
        found: Row = {
            "method": stage.method,
            "settings": keys.values(self.settings, self.reads(stage), by_content),
            "uses": self.uses(stage),
            "after": {
                name: task.content(name)
                if by_content and task is not self
                else task.key(self.study.stage(name), by_content)
                for name, task in self.after(stage).items()
            },
        }
        if self.study.version:
            found["version"] = self.study.version
        if by_content and self._editions:
            if stage.rescore:
                found["edition"] = self._editions.of_stage(stage)
            edition = self._editions.of_interventions(self, stage) if stage.trains else 0
            if edition:
                found["interventions"] = edition
        if self.run:
            found |= self.run.name | {"inputs": runs.inputs(self.run, by_content)}
            if self.run.label:
                found["as"] = self.run.arm.name
        return found

    def key(self, stage: Stage, by_content: bool = True) -> str:
        asked = stage.name, by_content
        if asked not in self._keys:
            self._keys[asked] = digest(self.identity(stage, by_content))[:12]
        return self._keys[asked]

    @property
    def plan(self) -> str:
        return digest([self.study.name, [self.key(stage, False) for stage in self.stages]])

    @property
    def ready(self) -> bool:
        return all(task.done for task in self.needs)

    @property
    def done(self) -> bool:
        return self.ready and self.folder.done

    @functools.cached_property
    def folder(self) -> Folder:
        """Named after its stages' identities. Ask only when the task is ready."""
        identity: Row = {"stages": {stage.name: self.identity(stage) for stage in self.stages}}
        if self.kind != MINIATURE:
            identity["inputs"] = {"model": self.model_hash}
        if self.run:
            identity["inputs"] |= runs.inputs(self.run) | self.settings.typed(self.run.changes)
        return Folder(self.home / f"{self.name}-{digest(identity)[:12]}", identity)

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
        """What the stage is handed."""
        names, settings = self.reads(stage), self.settings
        if "model" in names:
            # It is a local folder now, and so has no revision to read.
            settings = settings.updated({"model": self.model, "revision": ""})
            names.add("revision")
        made = {name: task.folder.path for name, task in self.after(stage).items()}
        return Work(settings.restricted(names, stage.name), self.folder.path, made, self.run)


def of_arm(study: Study, settings: Settings, home: Path, arm: Arm, seed: int = 0) -> Task:
    """The task of a run that is given nothing."""
    return Task(study, settings, home, RUN, Run(arm, seed, changes=arm.changes).under(settings))


def uses_of(study: Study, settings: Settings, arm: Arm) -> dict[str, str]:
    """For each stage that the arm has, the digest of what shapes it beside settings."""
    run = of_arm(study, settings, Path(), arm)
    tasks = [run.other(kind) for kind in dict.fromkeys(stage.folder for stage in study.stages)]
    return {stage.name: task.uses(stage) for task in tasks for stage in task.stages}
