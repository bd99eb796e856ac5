"""Where a notebook runs: in a process on this machine, or in one on a Dask worker."""

import contextlib
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from offtarget import __version__, resources
from offtarget.errors import OfftargetError, first_line
from offtarget.records import hub

WAIT_VARIABLE, WAIT_MINUTES = "OFFTARGET_WORKER_WAIT_MINUTES", 30


@dataclass(frozen=True)
class Request:
    """A notebook of the library, or any by its absolute path, to execute from the folder `cwd`."""

    notebook: str
    output: Path
    parameters: Mapping[str, Any]
    cwd: Path


class Running(Protocol):
    def poll(self) -> str | None:
        """None while it runs. Then the cause of its failure, which is empty after a success."""

    def stop(self) -> None: ...


class Runner(Protocol):
    @property
    def slots(self) -> int: ...

    def start(self, request: Request, slot: int) -> Running: ...


def _inherited() -> dict[str, str]:
    return {hub.COMMITS_VARIABLE: json.dumps(hub.commits)}


class Process:
    """The requests go one after another through one kernel, in the first one's folder."""

    def __init__(self, requests: Sequence[Request], environment: Mapping[str, str]) -> None:
        work = [
            [str(resources.NOTEBOOKS / each.notebook), str(each.output), dict(each.parameters)]
            for each in requests
        ]
        command = [sys.executable, "-m", "offtarget.pipeline.worker"]
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  Closed by `stop`.
        self._process = subprocess.Popen(
            [*command, json.dumps(work)],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            cwd=requests[0].cwd,
            env={**os.environ, **_inherited(), **environment},
            start_new_session=True,
        )

    def poll(self) -> str | None:
        if (code := self._process.poll()) is None:
            return None
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return "" if not code else lines[-1] if lines and code > 0 else "the notebook was killed"

    def stop(self) -> None:
        """The worker ends its kernel, and then itself, when its standard input closes."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=10)
        self._process.kill()
        self._process.wait()
        self._log.close()


@dataclass(frozen=True)
class Local:
    """The slots take turns at the `gpus`."""

    slots: int
    gpus: Sequence[str] = ()

    def start(self, request: Request, slot: int) -> Running:
        own = {"CUDA_VISIBLE_DEVICES": self.gpus[slot % len(self.gpus)]} if self.gpus else {}
        return Process([request], own)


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

    def start(self, request: Request, slot: int) -> Running:
        future = self.client.submit(_on_a_worker, request, _inherited(), __version__, pure=False)
        return _Submitted(future, self)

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


def _on_a_worker(request: Request, environment: Mapping[str, str], version: str) -> str:
    from distributed import Reschedule, Status, get_worker

    worker = get_worker()
    if version != __version__:
        return f"{worker.address} has offtarget {__version__}, not {version}: install the same"
    if not (request.cwd / request.output).parent.is_dir():
        return f"{worker.address} cannot see {request.cwd / request.output}: use a shared folder"
    task, process = worker.state.tasks[worker.get_current_task()], Process([request], environment)
    try:
        while (fault := process.poll()) is None:
            # Dask cannot stop a running task, when its client lets go or its worker's life ends.
            if task.state == "cancelled" or worker.status in (Status.closing, Status.closed):
                raise Reschedule
            time.sleep(0.2)
    finally:
        process.stop()
    return fault
