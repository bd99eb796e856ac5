"""Running notebooks through papermill, several at a time, each in a process of its own."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from tqdm import tqdm

from offtarget import resources
from offtarget.errors import OfftargetError
from offtarget.records.folders import Folder
from offtarget.study import Need


@dataclass(eq=False)
class Job:
    """A notebook to execute into the folder `outputs`, once the jobs in `after` have succeeded.

    `locate`, asked only then, says where its results go. A finished folder needs no notebook.
    `check` refuses bad input; `needs`, `verb` and `note` describe the job in a dry run.
    """

    name: str
    notebook: str
    parameters: Mapping[str, Any]
    outputs: Path
    after: Sequence["Job"] = ()
    locate: Callable[[], Folder | None] = lambda: None
    check: Callable[[], object] = lambda: None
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


def execute(jobs: Sequence[Job], workers: int, label: str) -> None:
    """Run the jobs in order of readiness, leaving each `reused`, `done`, `failed` or `skipped`."""
    running: dict[Job, tuple[subprocess.Popen[bytes], IO[bytes], float]] = {}
    jobs = [job for job in jobs if job.state == "waiting"]
    with tqdm(total=len(jobs), desc=label, unit="notebook", disable=None) as progress:

        def end(job: Job, state: str, note: str = "") -> None:
            job.state = state
            progress.write(f"{job.name}: {state}{note}", file=sys.stderr)
            progress.update()

        try:
            while any(job.state in ("waiting", "running") for job in jobs):
                for job in (job for job in jobs if job.state == "waiting"):
                    earlier = {each.state for each in job.after}
                    if earlier & {"failed", "skipped"}:
                        end(job, "skipped")
                    elif earlier <= {"done", "reused"}:
                        job.folder = job.folder or job.locate()
                        if job.folder and job.folder.done:
                            end(job, "reused")
                        elif len(running) < workers:
                            running[job] = (*_start(job), time.monotonic())
                            job.state = "running"
                for job, (process, log, began) in list(running.items()):
                    if process.poll() is not None:
                        del running[job]
                        with log:
                            job.fault = _fault(job, log) if process.returncode else ""
                        state = "failed" if job.fault else "done"
                        end(job, state, f" after {time.monotonic() - began:.0f} s")
                if running:
                    progress.set_postfix_str(", ".join(map(_progress, running)))
                    time.sleep(0.1)
        finally:
            for process, log, _ in running.values():
                _stop(process)
                log.close()


def raise_for_failures(jobs: Sequence[Job]) -> None:
    if failed := [job for job in jobs if job.state == "failed"]:
        others = (
            f"; also failed: {', '.join(str(j.output) for j in failed[1:])}" if failed[1:] else ""
        )
        raise OfftargetError(f"{failed[0].fault} (in {failed[0].output}{others})")


def _start(job: Job) -> tuple[subprocess.Popen[bytes], IO[bytes]]:
    job.output.parent.mkdir(parents=True, exist_ok=True)
    job.output.unlink(missing_ok=True)
    request = [str(resources.NOTEBOOKS / job.notebook), str(job.output), dict(job.parameters)]
    log = tempfile.TemporaryFile()  # noqa: SIM115  Closed when the job ends.
    process = subprocess.Popen(
        [sys.executable, "-m", "offtarget.pipeline.worker", json.dumps(request)],
        stdin=subprocess.PIPE,
        stdout=log,
        stderr=log,
        start_new_session=True,
    )
    return process, log


def _stop(process: subprocess.Popen[bytes]) -> None:
    """The worker ends its kernel, and then itself, when its standard input closes."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.communicate(timeout=10)
    if process.poll() is None:
        process.kill()
        process.wait()


def _fault(job: Job, log: IO[bytes]) -> str:
    log.seek(0)
    lines = log.read().decode(errors="replace").strip().splitlines()
    return lines[-1] if lines else f"{job.name} was killed"


def _progress(job: Job) -> str:
    logs = []
    if job.folder:
        logs = [*job.folder.path.glob("metrics.jsonl"), *job.folder.path.glob("*/metrics.jsonl")]
    steps = sum(log.read_bytes().count(b"\n") for log in logs)
    return f"{job.name} step {steps}" if steps else job.name
