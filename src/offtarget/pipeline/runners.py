"""Where a notebook runs: in a process on this machine, or in one on a Dask worker."""

import contextlib
import json
import math
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self

from offtarget import __version__, machine, resources
from offtarget.errors import OfftargetError, first_line
from offtarget.records import hub

WAIT_VARIABLE, WAIT_MINUTES = "OFFTARGET_WORKER_WAIT_MINUTES", 30
_SLOW_IMPORTS = ("offtarget.training", "offtarget.analysis.about", "scipy.stats")


@dataclass(frozen=True)
class Notebook:
    """A notebook of the library, or any by its absolute path, to execute from the folder `cwd`."""

    notebook: str
    output: Path
    parameters: Mapping[str, Any]
    cwd: Path


class Running(Protocol):
    def poll(self) -> str | None:
        """None while it runs. Then the cause of its failure, which is empty after a success."""

    def stop(self) -> None:
        """End it, if it still runs."""


class Runner(Protocol):
    @property
    def slots(self) -> int: ...

    def start(self, request: Notebook, slot: int) -> Running: ...

    def close(self) -> None:
        """Let go of what was kept for later notebooks."""


class Process:
    """A worker, which imports `modules` once and then does one piece of work at a time."""

    def __init__(
        self, modules: Sequence[str] = (), environment: Mapping[str, str] | None = None
    ) -> None:
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115  Closed by `close`.
        ours, theirs = os.pipe()
        self._answers = os.fdopen(ours, "rb", buffering=0)
        self._process: Any = subprocess.Popen(
            [sys.executable, "-Pm", "offtarget.pipeline.worker", str(theirs), *modules],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[theirs],
            env={**os.environ, **(environment or {})},
            start_new_session=True,
        )
        os.close(theirs)
        self._fault: str | None = ""

    @property
    def closed(self) -> bool:
        return self._log.closed

    def begin(self, requests: Sequence[Notebook], commits: Mapping[str, str]) -> Self:
        """The requests go one after another through one kernel, in the first one's folder."""
        notebooks = [
            [str(resources.NOTEBOOKS / each.notebook), str(each.output), dict(each.parameters)]
            for each in requests
        ]
        line = json.dumps([notebooks, str(requests[0].cwd), commits]) + "\n"
        self._log.truncate(0)
        self._fault = None
        with contextlib.suppress(BrokenPipeError):  # `poll` reports it.
            self._process.stdin.write(line.encode())
        return self

    def poll(self) -> str | None:
        if self._fault is None and select.select([self._answers], [], [], 0)[0]:
            code = int(self._answers.readline() or self._process.wait())
            self._log.seek(0)
            lines = self._log.read().decode(errors="replace").strip().splitlines()
            cause = lines[-1] if lines and code > 0 else "the notebook was killed"
            self._fault = cause if code else ""
        return self._fault

    def stop(self) -> None:
        if self._fault != "":
            self.close()

    def close(self) -> None:
        if not self.closed:
            with self._process, self._log, self._answers, contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)


class Local:
    """Each slot has a worker. The slots take turns at the `gpus`."""

    def __init__(self, slots: int, gpus: Sequence[str] = ()) -> None:
        self.slots, self.gpus = slots, gpus
        self._workers: dict[int, Process] = {}

    def start(self, request: Notebook, slot: int) -> Running:
        if slot not in self._workers or self._workers[slot].closed:
            own = {"CUDA_VISIBLE_DEVICES": self.gpus[slot % len(self.gpus)]} if self.gpus else {}
            # An import may start CUDA, which does not survive a fork.
            self._workers[slot] = Process(() if machine.gpus() else _SLOW_IMPORTS, own)
        return self._workers[slot].begin([request], hub.commits)

    def close(self) -> None:
        while self._workers:
            self._workers.popitem()[1].close()


class Cluster:
    """Dask starts a notebook again if its worker dies, and it continues from its checkpoint."""

    def __init__(self, address: str, slots: int) -> None:
        try:
            from distributed import Client
        except ImportError:
            raise OfftargetError("--scheduler needs Dask: install the cluster extra") from None
        try:
            self._minutes = float(os.environ.get(WAIT_VARIABLE) or WAIT_MINUTES)
        except ValueError:
            raise OfftargetError(f"{WAIT_VARIABLE} must be a number of minutes") from None
        try:
            self.slots, self.client = slots, Client(address, timeout=10, set_as_default=False)
        except (OSError, ValueError) as error:
            raise OfftargetError(f"no Dask scheduler at {address}: {first_line(error)}") from error
        self._asked, self._empty_since = -math.inf, math.inf

    def start(self, request: Notebook, slot: int) -> Running:
        future = self.client.submit(_on_a_worker, request, hub.commits, __version__, pure=False)
        return _Submitted(future, self)

    def close(self) -> None:
        """Each notebook has had a process of its own."""

    def deserted(self) -> str | None:
        """The fault, once the scheduler has had no worker for longer than we wait."""
        if (now := time.monotonic()) > self._asked + 1:
            self._asked = now
            if self.client.nthreads():
                self._empty_since = math.inf
            elif self._empty_since == math.inf:
                self._empty_since = now
                note = f"the scheduler has no worker: waiting up to {self._minutes:g} minutes"
                print(note, file=sys.stderr)
        if now - self._empty_since < 60 * self._minutes:
            return None
        return (
            f"the scheduler has had no worker for {self._minutes:g} minutes: start one, "
            f"or raise {WAIT_VARIABLE}, and the same command continues"
        )


@dataclass(frozen=True)
class _Submitted:
    future: Any
    cluster: Cluster

    def poll(self) -> str | None:
        try:
            return self.future.result() if self.future.done() else self.cluster.deserted()
        except Exception as error:  # Whatever the worker or the cluster raised.
            return f"on the cluster: {type(error).__name__}: {first_line(error)}"

    def stop(self) -> None:
        self.future.release()


def _on_a_worker(request: Notebook, commits: Mapping[str, str], version: str) -> str:
    from distributed import Reschedule, Status, get_worker

    worker = get_worker()
    if version != __version__:
        return f"{worker.address} has offtarget {__version__}, not {version}: install the same"
    if not (request.cwd / request.output).parent.is_dir():
        return f"{worker.address} cannot see {request.cwd / request.output}: use a shared folder"
    task = worker.state.tasks[worker.get_current_task()]
    process = Process().begin([request], commits)
    try:
        while (fault := process.poll()) is None:
            # Dask cannot stop a running task, when its client lets go or its worker's life ends.
            if task.state == "cancelled" or worker.status in (Status.closing, Status.closed):
                raise Reschedule
            time.sleep(0.2)
    finally:
        process.close()
    return fault
