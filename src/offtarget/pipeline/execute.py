"""Running notebooks through papermill, several at a time, each in a process of its own."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from offtarget.errors import OfftargetError
from offtarget.experiment import Experiment
from offtarget.experiment.tasks import Task
from offtarget.pipeline.runners import Notebook, Runner, Running
from offtarget.records.folders import Folder


@dataclass(eq=False)
class Job:
    """A notebook to execute once the jobs in `after` have succeeded, unless its task is done.

    A job with no task fills no folder, and always runs. `place` is where on a grid it was needed.
    """

    name: str
    notebook: str
    parameters: Mapping[str, Any]
    experiment: Experiment
    task: Task | None = None
    after: Sequence["Job"] = ()
    place: str = ""
    state: str = field(default="waiting", init=False)
    fault: str = field(default="", init=False)
    folder: Folder | None = field(default=None, init=False)

    @property
    def title(self) -> str:
        return f"{self.name} ({self.place})" if self.place else self.name

    @property
    def output(self) -> Path:
        # Named after its results, so that a build with other settings does not overwrite it.
        name = self.folder.path.name if self.folder else self.name
        return self.experiment.out / "notebooks" / self.experiment.study.name / f"{name}.ipynb"


class Watcher(Protocol):
    def __call__(self, jobs: Sequence[Job]) -> None:
        """Is shown all jobs, several times a second and once at the end."""


def execute(
    jobs: Sequence[Job],
    runner: Runner,
    watchers: Sequence[Watcher] = (),
    before: Callable[[Job], None] = lambda job: None,
) -> None:
    """Run the jobs in order of readiness, leaving each `reused`, `done`, `failed` or `skipped`.

    `before` is called as a job is about to start, and stops them all if it raises.
    """
    running: dict[Job, tuple[Running, int]] = {}

    def advance(job: Job) -> None:
        if not job.folder:
            try:
                job.folder = job.task.folder if job.task else None
            except OfftargetError as error:
                job.state, job.fault = "failed", str(error)
                return
        elif len(running) >= runner.slots:
            return
        if job.folder and job.folder.done:
            job.state = "reused"
        elif len(running) < runner.slots:
            before(job)
            slot = min(set(range(len(running) + 1)) - {each[1] for each in running.values()})
            job.output.parent.mkdir(parents=True, exist_ok=True)
            request = Notebook(job.notebook, job.output, job.parameters, Path.cwd())
            running[job], job.state = (runner.start(request, slot), slot), "running"

    try:
        while any(job.state in ("waiting", "running") for job in jobs):
            for job in (job for job in jobs if job.state == "waiting"):
                earlier = {each.state for each in job.after}
                if earlier & {"failed", "skipped"}:
                    job.state = "skipped"
                elif earlier <= {"done", "reused"}:
                    advance(job)
            for job, (notebook, _) in list(running.items()):
                if (fault := notebook.poll()) is not None:
                    running.pop(job)[0].stop()
                    job.state, job.fault = "failed" if fault else "done", fault
            for watch in watchers:
                watch(jobs)
            time.sleep(0.2 * bool(running))
    finally:
        for notebook, _ in running.values():
            notebook.stop()
        runner.close()


def raise_for_failures(jobs: Sequence[Job]) -> None:
    if failed := [job for job in jobs if job.state == "failed"]:
        others = (
            f"; also failed: {', '.join(str(j.output) for j in failed[1:])}" if failed[1:] else ""
        )
        raise OfftargetError(f"{failed[0].fault} (in {failed[0].output}{others})")
