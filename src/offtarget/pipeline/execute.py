"""Running notebooks through papermill, several at a time, each in a process of its own."""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from offtarget.errors import OfftargetError
from offtarget.pipeline.runners import Request, Runner, Running
from offtarget.records.folders import Folder
from offtarget.study import Need


@dataclass(eq=False)
class Job:
    """A notebook to execute into the folder `outputs`, once the jobs in `after` have succeeded.

    `locate`, asked only then, says where its results go. A finished folder needs no notebook.
    `check` refuses bad input, and `mark_missing` leaves word of a failure for the book. `needs`,
    `verb` and `note` describe the job in a dry run.
    """

    name: str
    notebook: str
    parameters: Mapping[str, Any]
    outputs: Path
    after: Sequence["Job"] = ()
    locate: Callable[[], Folder | None] = lambda: None
    check: Callable[[], object] = lambda: None
    mark_missing: Callable[[], object] = lambda: None
    needs: Sequence[Need] = ()
    verb: str = "train"
    note: str = ""
    state: str = field(default="waiting", init=False)
    fault: str = field(default="", init=False)
    folder: Folder | None = field(default=None, init=False)

    @property
    def output(self) -> Path:
        # Named after its results, so that a build with other settings does not overwrite it.
        return self.outputs / f"{self.folder.path.name if self.folder else self.name}.ipynb"


def execute(jobs: Sequence[Job], runner: Runner, label: str) -> None:
    """Run the jobs in order of readiness, leaving each `reused`, `done`, `failed` or `skipped`."""
    running: dict[Job, tuple[Running, int, float]] = {}
    jobs = [job for job in jobs if job.state == "waiting"]
    with tqdm(total=len(jobs), desc=label, unit="notebook", disable=None) as progress:

        def end(job: Job, state: str, note: str = "") -> None:
            job.state = state
            progress.write(f"{job.name}: {state}{note}", file=sys.stderr)
            progress.update()

        def advance(job: Job) -> None:
            try:
                job.folder = job.folder or job.locate()
            except OfftargetError as error:
                job.fault = str(error)
                return end(job, "failed")
            if job.folder and job.folder.done:
                end(job, "reused")
            elif len(running) < runner.slots:
                slot = min(set(range(len(running) + 1)) - {each[1] for each in running.values()})
                job.output.parent.mkdir(parents=True, exist_ok=True)
                request = Request(job.notebook, job.output, job.parameters, Path.cwd())
                running[job] = runner.start(request, slot), slot, time.monotonic()
                job.state = "running"

        try:
            while any(job.state in ("waiting", "running") for job in jobs):
                for job in (job for job in jobs if job.state == "waiting"):
                    earlier = {each.state for each in job.after}
                    if earlier & {"failed", "skipped"}:
                        end(job, "skipped")
                    elif earlier <= {"done", "reused"}:
                        advance(job)
                for job, (notebook, _, began) in list(running.items()):
                    if (fault := notebook.poll()) is not None:
                        running.pop(job)[0].stop()
                        job.fault, took = fault, time.monotonic() - began
                        end(job, "failed" if fault else "done", f" after {took:.0f} s")
                if running:
                    progress.set_postfix_str(", ".join(map(_progress, running)))
                    time.sleep(0.1)
        finally:
            for notebook, _, _ in running.values():
                notebook.stop()


def raise_for_failures(jobs: Sequence[Job]) -> None:
    if failed := [job for job in jobs if job.state == "failed"]:
        others = (
            f"; also failed: {', '.join(str(j.output) for j in failed[1:])}" if failed[1:] else ""
        )
        raise OfftargetError(f"{failed[0].fault} (in {failed[0].output}{others})")


def _progress(job: Job) -> str:
    logs = []
    if job.folder:
        logs = [*job.folder.path.glob("metrics.jsonl"), *job.folder.path.glob("*/metrics.jsonl")]
    steps = sum(log.read_bytes().count(b"\n") for log in logs)
    return f"{job.name} step {steps}" if steps else job.name
