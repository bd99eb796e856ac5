"""The one runner: it makes what a task needs, reuses what is finished, and records the rest."""

import contextlib
import dataclasses
import functools
import logging
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from offtarget.errors import OfftargetError, unknown
from offtarget.experiment import keys, rescoring, reuse, runs, shipping, tasks
from offtarget.experiment.arms import Arm, Run
from offtarget.experiment.study import RUN, Stage, Study
from offtarget.experiment.tasks import Task
from offtarget.identity import digest
from offtarget.machine import check_vllm
from offtarget.records import checks, progress, references, results
from offtarget.records.files import Row
from offtarget.records.folders import Folder, read_record, write_table
from offtarget.settings import MINIATURE, convert

log = logging.getLogger(__name__)


class Experiment:
    """A study under one profile. Keyword arguments change the profile's settings.

    Each method first makes what it needs, reuses what is finished, and returns its folder.
    """

    def __init__(
        self, study: Study, /, profile: str | None = None, out: str | Path = "out", **changes: Any
    ) -> None:
        self.study, self.changes = study, changes
        self._profile_is_named = profile is not None
        self.profile = study.usual_profile if profile is None else convert("profile", profile, str)
        if self.profile not in study.profiles:
            raise unknown("profile", profile, study.profiles)
        settings = study.profiles[self.profile]
        if changes.get("model", settings.model) != settings.model:
            # A profile's revision belongs to the profile's model.
            settings = settings.updated({"revision": ""})
        self.settings: Any = settings.updated(changes)
        if any(not 0 < steps < self.settings.steps for steps in self.settings.extend):
            raise OfftargetError(f"extend must list lengths below steps ({self.settings.steps})")
        if self.settings.model == MINIATURE and MINIATURE not in (s.name for s in study.stages):
            raise OfftargetError(
                f"{study.name} has no miniature: set model to a folder or Hub name"
            )
        self.out = Path(convert("out", out, str)).expanduser()
        self.home = self.out / "runs" / study.name
        self._id, self._editions = "", rescoring.Editions(self.home, self._task_with)

    def prepare(self) -> Path:
        """Check the inputs, and train or fetch the base model. Returns the model's folder."""
        # In a notebook, the user's functions and files may have changed since the last call.
        self._id = ""
        self._editions.forget()
        self.check()
        miniature = self.task(MINIATURE)
        if miniature.stages:
            self._make(miniature)
        return miniature.model

    def make(self, stage: str) -> Path:
        """The folder of a stage that all runs share."""
        task = self.task(self.study.stage(stage).folder)
        if task.kind == RUN or not task.stages:
            raise OfftargetError(
                f"{stage} is no shared stage of {self.study.name}'s {self.profile}"
            )
        self.prepare()
        return self._make(task)

    def run(self, arm: str | None = None, seed: int | None = None, **given: Any) -> Path:
        """Train one arm and seed, or load `checkpoint`, and evaluate it."""
        if not self._profile_is_named:
            profile = runs.fitting_profile(self.study, self.changes, arm, seed, given)
            return Experiment(self.study, profile, self.out, **self.changes).run(arm, seed, **given)
        task = self._ready(arm, seed, **given)
        folder = self._make(task)
        self.join([task])
        return folder

    def make_shared(self, **run: Any) -> dict[str, Path]:
        """The folders that a run builds on, by name. It takes the arguments of `run`."""
        return {need.kind: self._make(need) for need in self._ready(**run).needs}

    def train(self, **run: Any) -> Path:
        """The first half of `run`: training, if the arm has any, and no evaluation."""
        task = self._ready(**run)
        self.make_shared(**run)  # The run's folder is named after what those hold.
        trains = [index for index, stage in enumerate(task.stages, 1) if stage.trains]
        return self._make(task, trains[0]) if trains else task.folder.path

    def _ready(self, arm: str | None = None, seed: int | None = None, **given: Any) -> Task:
        run = self.resolve(arm, seed, **given)
        self.check(run)
        self.prepare()
        self.check(run)  # Again, now that a miniature has a shape.
        return self.task(RUN, run)

    @property
    def has_last_stage(self) -> bool:
        return bool(self.study.afterwards_if and getattr(self.settings, self.study.afterwards_if))

    def finish(self) -> None:
        """Do what the study does with its finished runs, if the settings ask for that."""
        if self.has_last_stage:
            self.prepare()
            self.study.afterwards(self)

    def resolve(self, arm: str | None, seed: int | None, **given: Any) -> Run:
        run = self.study.prepare_run(runs.resolve(self.study, arm, seed, given), self)
        return run.under(self.settings)

    def task(self, kind: str, run: Run | None = None) -> Task:
        return Task(self.study, self.settings, self.home, kind, run, self._editions)

    def _task_with(self, stage: Stage, arm: str, seed: int) -> Task | None:
        """The task that has the stage for an arm and seed, if the study still has one."""
        if stage.folder != RUN:
            return self.task(stage.folder)
        if all(arm != each.name for each in self.study.arms):
            return None
        task = tasks.of_arm(self.study, self.settings, self.home, self.study.arm(arm), seed)
        return task if stage in task.stages else None

    def shape(self) -> tuple[str, str] | None:
        """The model and revision that inputs must fit. A miniature has none until it is made."""
        miniature = self.task(MINIATURE)
        if miniature.stages:
            return (str(miniature.model), "") if miniature.done else None
        return self.settings.model, self.settings.revision

    def check(self, run: Run | None = None) -> None:
        """Fail now, and not after training, on bad input."""
        if self.settings.sampler == "vllm":
            check_vllm()
        if run:
            runs.check_fit(run, self.shape())
            self.study.check_run(run, self)
        else:
            keys.values(self.settings, set(self.settings.names()) - {"model"})
            _ = self._checked

    @functools.cached_property
    def _checked(self) -> Row:
        return self.study.check(self.settings)

    def failed_checks(self, task: Task) -> list[str]:
        """The checks that the finished folders under a run fail, of those that bear on it."""
        return [
            row["check"]
            for need in task.needs
            for stage in need.stages
            for row in (stage.checks(need.folder.path, task.run) if task.run and need.done else ())
            if row["state"] == checks.FAILS
        ]

    @property
    def id(self) -> str:
        """A digest of all that the runs of one result table have in common.

        The first arm that trains stands for the others, so that one more arm joins the same table.
        """
        if not self._id:
            study, settings = self.study, self.settings
            first = next(arm for arm in study.arms if arm.trains)
            shared = {
                "settings": keys.values(settings, settings.names()),
                "model": self.task(MINIATURE).model_hash,
                "methods": {stage.name: stage.method for stage in study.stages},
                "uses": tasks.uses_of(study, settings, first),
                "editions": {s.name: self._editions.of_stage(s) for s in study.stages if s.rescore},
                "version": study.version,
            }
            self._id = digest(shared)[:12]
        return self._id

    def join(self, finished: Sequence[Task]) -> None:
        """Put finished runs in this experiment's table, whichever experiment made them."""
        description = self.description()
        for folder in {task.folder.path for task in finished}:
            results.share(folder, description)

    def mark_missing(self, run: Run) -> None:
        """Leave word of a run that failed, even if it never had a folder, so the book names it."""
        # What stopped the run may stop this too, and is reported for the run.
        with contextlib.suppress(OfftargetError, OSError):
            task = self.task(RUN, run)
            identity = {"never_began": self.id, "inputs": runs.inputs(run)}
            facts = self._facts(task, []) | {"never_began": True}
            Folder.under(self.home, task.name, identity).begin(facts)

    def _make(self, task: Task, only_first: int | None = None) -> Path:
        """With `only_first`, that many stages are made and the folder is left unfinished."""
        if task.done:
            return task.folder.path
        used = [self._make(need) for need in task.needs]
        for name in self.failed_checks(task) if task.run and task.run.trains else ():
            log.warning("%s builds on a stage that fails the check: %s", task.name, name)
        from offtarget.policy.loading import hardware

        folder = task.folder
        with folder.locked():
            if not folder.done:
                facts = self._facts(task, used) | {"hardware": hardware(self.settings)}
                folder.begin(facts)
                if shipped := shipping.shipped(task):
                    shutil.copytree(shipped, folder.path, dirs_exist_ok=True)
                    facts["shipped"] = True
                else:
                    for stage in task.stages[:only_first]:
                        facts |= self._fill(task, stage)
                folder.begin(facts)
                if only_first is None:
                    folder.finish()
        return folder.path

    def _fill(self, task: Task, stage: Stage) -> Row:
        """Finish one stage, unless this folder or a sibling has. Returns its facts."""
        folder, key = task.folder.path, task.key(stage)
        record = reuse.record_of(folder, stage, key)
        if record.exists() and (damaged := reuse.faults(record)):
            record.unlink()
            # Training says which of its files is damaged, and how to go on. The rest is made again.
            for name in () if stage.trains else damaged:
                (folder / name).unlink(missing_ok=True)
        # Not beside the runs, where users' programs take every folder for one.
        locks = self.out / ".locks"
        locks.mkdir(exist_ok=True)
        with progress.of(folder, stage.name), FileLock(locks / f"{key}.lock"):
            if not (record.exists() or reuse.adopt(task, stage, key)):
                self._work(task, stage)
        return read_record(record)["facts"]

    def _work(self, task: Task, stage: Stage) -> None:
        """Run a stage, store its tables, and record that it is finished."""
        work, folder = task.work(stage), task.folder.path
        if task.run and stage.trains and "extend" in task.reads(stage) and task.settings.extend:
            self._extend(task.run, folder)
        with rescoring.refusing_exit(stage):
            tables = stage.fill(work) or {}
        first_columns, written = task.run.name if task.run else {}, []
        for name, rows in tables.items():
            if rows:
                table = f"{self.study.name}_{name}" if name else self.study.name
                written.append(write_table(folder, table, (first_columns | row for row in rows)))
        reuse.seal(folder, stage, task.key(stage), written, work.facts)

    def _extend(self, run: Run, folder: Path) -> None:
        """Give the folder the training of the next shorter run, which is made if need be."""
        if not (folder / "checkpoints").exists():
            *earlier, steps = sorted(self.settings.extend)
            evaluated = [step for step in self.settings.eval_steps if step <= steps]
            changes = self.changes | {"steps": steps, "extend": earlier, "eval_steps": evaluated}
            shorter = Experiment(self.study, self.profile, self.out, **changes)
            reuse.inherit(shorter._make(shorter.task(RUN, run)), folder)

    def description(self) -> Row:
        """What a result table's record says of all its runs."""
        return self._description() | {"experiment": self.id}

    def _description(self) -> Row:
        study = self.study
        return {
            "study": study.name,
            "profile": self.profile,
            "changes": self.settings.differences(study.profiles[self.profile]),
            "settings": dataclasses.asdict(self.settings),
            "question": study.question,
            "outcome": dataclasses.asdict(study.outcome),
            "versus": {arm.name: arm.versus for arm in study.arms},
        }

    def definition(self, arm: Arm) -> str:
        """A digest of what an arm does. Two arms of one name never share a table."""
        task = tasks.of_arm(self.study, self.settings, self.home, arm)
        uses = [task.uses(stage) for stage in task.stages]
        definition = [self.settings.typed(arm.changes), sorted(set(uses) - {""})]
        editions = [self._editions.of_interventions(task, s) for s in task.stages if s.trains]
        return digest([*definition, editions] if any(editions) else definition)[:12]

    def _facts(self, task: Task, used: Sequence[Path]) -> Row:
        """What a folder's `run.json` says of it."""
        facts = self._description() | {"kind": task.kind} | self._checked
        needs = [*keys.sources(self.settings).values(), *(runs.needs(task.run) if task.run else ())]
        commits = {need.reference: references.resolved(*need[1:]) for need in needs}
        facts["commits"] = {name: commit for name, commit in commits.items() if commit}
        run = task.run
        if run:
            facts |= run.name | {
                "origin": run.origin,
                "strength": run.strength,
                "experiment": self.id,
            }
            facts["definition"] = self.definition(run.arm)
            facts["uses"] = [path.name for path in used]
            facts |= {"source": runs.source_of(run)} if run.adapter else {}
        return facts
