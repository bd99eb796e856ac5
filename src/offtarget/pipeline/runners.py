"""Where a notebook runs: in a process on this machine, or in one on a Dask worker."""

import contextlib
import json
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


@dataclass(frozen=True)
class Request:
    """A notebook of the installed library, to execute into `output` from the folder `cwd`."""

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
            env={**os.environ, **environment},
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
            self.slots, self.client = slots, Client(address, timeout=10, set_as_default=False)
        except (OSError, ValueError) as error:
            raise OfftargetError(f"no Dask scheduler at {address}: {first_line(error)}") from error
        if not self.client.nthreads():
            print("the scheduler has no worker yet: waiting for one", file=sys.stderr)

    def start(self, request: Request, slot: int) -> Running:
        return _Submitted(self.client.submit(_on_a_worker, request, __version__, pure=False))


@dataclass(frozen=True)
class _Submitted:
    future: Any

    def poll(self) -> str | None:
        if not self.future.done():
            return None
        try:
            return self.future.result()
        except Exception as error:  # Whatever the worker or the cluster raised.
            return f"on the cluster: {type(error).__name__}: {first_line(error)}"

    def stop(self) -> None:
        self.future.release()


def _on_a_worker(request: Request, version: str) -> str:
    from distributed import get_worker

    worker = get_worker()
    if version != __version__:
        return f"{worker.address} has offtarget {__version__}, not {version}: install the same"
    if not (request.cwd / request.output).parent.is_dir():
        return f"{worker.address} cannot see {request.cwd / request.output}: use a shared folder"
    task, process = worker.state.tasks[worker.get_current_task()], Process([request], {})
    try:
        # Dask cannot stop a running task. It only marks one whose client has let go of it.
        while (fault := process.poll()) is None and task.state != "cancelled":
            time.sleep(0.2)
    finally:
        process.stop()
    return "the notebook was stopped" if fault is None else fault
