"""Running a graph of notebooks: each once those before it have succeeded, several at a time."""

import contextlib
import graphlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from offtarget.errors import OfftargetError
from offtarget.experiment import Experiment
from offtarget.experiment.tasks import Task
from offtarget.pipeline import executed
from offtarget.pipeline.runners import Notebook, Runner
from offtarget.records.folders import Folder

State = Literal["waiting", "running", "reused", "done", "failed", "skipped"]
_WATCH_SECONDS = 0.2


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
    state: State = field(default="waiting", init=False)
    fault: str = field(default="", init=False)
    folder: Folder | None = field(default=None, init=False)
    # The executed notebook, once it has begun.
    output: Path | None = field(default=None, init=False)

    @property
    def title(self) -> str:
        return f"{self.name} ({self.place})" if self.place else self.name

    @property
    def succeeded(self) -> bool:
        return self.state in ("done", "reused")


class Watcher(Protocol):
    def __call__(self, jobs: Sequence[Job]) -> None:
        """Is shown all jobs, several times a second and once at the end."""


def execute(
    jobs: Sequence[Job],
    runner: Runner,
    watchers: Sequence[Watcher] = (),
    before: Callable[[Job], None] = lambda job: None,
) -> None:
    """Leave each job `reused`, `done`, `failed` or `skipped`. Earlier ones get a free slot first.

    `before` is called as a job is about to start, and stops them all if it raises.
    """
    graph = graphlib.TopologicalSorter({job: job.after for job in jobs})
    graph.prepare()
    ready: set[Job] = set()
    running: dict[Future[str], Job] = {}
    with contextlib.closing(runner):
        while graph.is_active():
            for job in graph.get_ready():
                _settle_without_running(job)
                if job.state == "waiting":
                    ready.add(job)
                else:
                    graph.done(job)
            for job in [job for job in jobs if job in ready][: runner.slots - len(running)]:
                ready.remove(job)
                before(job)
                running[_start(job, runner)] = job
            for future in wait(running, _WATCH_SECONDS, FIRST_COMPLETED).done:
                job = running.pop(future)
                job.fault = future.result() or _left_undone(job)
                job.state = "failed" if job.fault else "done"
                graph.done(job)
            for watch in watchers:
                watch(jobs)


def _settle_without_running(job: Job) -> None:
    """Find the job's folder, and end the job if it cannot run or need not."""
    if job.state != "waiting":
        return
    if not all(earlier.succeeded for earlier in job.after):
        job.state = "skipped"
    elif job.task:
        try:
            job.folder = job.task.folder
            if job.folder.done:
                job.state = "reused"
        except OfftargetError as error:
            job.state, job.fault = "failed", str(error)


def _left_undone(job: Job) -> str:
    """The fault of a notebook that raised nothing and yet did not finish the job's folder."""
    if job.folder is None or job.folder.done:
        return ""
    return (
        f"{job.title} did not finish: its code called exit(), or a file that it depends on "
        "changed during the build, and then the same command continues"
    )


def _start(job: Job, runner: Runner) -> Future[str]:
    notebooks = job.experiment.out / "notebooks" / job.experiment.study.name
    notebooks.mkdir(parents=True, exist_ok=True)
    # Named after its results, so that a build with other settings does not overwrite it.
    name = job.folder.path.name if job.folder else job.name
    job.output = executed.free_path(notebooks / f"{name}.ipynb")
    job.state = "running"
    return runner.start(Notebook(job.notebook, job.output, job.parameters, Path.cwd()))


def raise_for_failures(jobs: Sequence[Job]) -> None:
    """Raise the first failure, with the notebook of each job that failed."""
    failed = [job for job in jobs if job.state == "failed"]
    if failed:
        first, *others = (str(job.output or job.title) for job in failed)
        also = f"; also failed: {', '.join(others)}" if others else ""
        raise OfftargetError(f"{failed[0].fault} (in {first}{also})")
