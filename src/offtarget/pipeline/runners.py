"""Running notebooks on this machine, each in a kernel that a worker process forks."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from offtarget import addresses, resources
from offtarget.experiment import registry
from offtarget.records import hub
from offtarget.records.files import Row

# None of these starts CUDA, which would not survive a fork.
_SLOW_IMPORTS = ("offtarget.training", "offtarget.analysis.about", "scipy.stats")


@dataclass(frozen=True)
class Notebook:
    """A notebook of the library, or any by its absolute path, to execute from the folder `cwd`."""

    notebook: str
    output: Path
    parameters: Mapping[str, Any]
    cwd: Path


class Runner(Protocol):
    """Runs up to `slots` notebooks at a time."""

    slots: int

    def start(self, notebook: Notebook) -> Future[str]:
        """The future gives the cause of its failure, which is empty after a success."""

    def close(self) -> None:
        """End what still runs, and every process. A later `start` begins anew."""


def inheritance() -> Row:
    """What notebooks must know of this process: the Hub's commits, whole addresses and studies."""
    return {
        "commits": dict(hub.commits),
        "addresses": dict(addresses.given),
        "studies": dict(registry.texts),
    }


class Worker:
    """A process that imports `modules` once, and then executes what it is sent."""

    def __init__(
        self, modules: Sequence[str] = (), environment: Mapping[str, str] | None = None
    ) -> None:
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115  Closed by `close`.
        reading, writing = os.pipe()
        self._exit_codes = os.fdopen(reading, "rb", buffering=0)
        self.process: Any = subprocess.Popen(
            [sys.executable, "-Pm", "offtarget.pipeline.worker", str(writing), *modules],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[writing],
            env={**os.environ, **(environment or {})},
            start_new_session=True,
        )
        os.close(writing)

    def send(self, notebooks: Sequence[Notebook], inherited: Row) -> None:
        """The notebooks go one after another through one kernel, in the first one's folder."""
        listed = [
            [str(resources.NOTEBOOKS / each.notebook), str(each.output), dict(each.parameters)]
            for each in notebooks
        ]
        line = json.dumps([listed, str(notebooks[0].cwd), inherited]) + "\n"
        self._log.truncate(0)
        with contextlib.suppress(BrokenPipeError):  # `wait` reports it.
            self.process.stdin.write(line.encode())

    def has_ended(self, seconds: float) -> bool:
        """Whether the sent notebooks end within that time."""
        return bool(select.select([self._exit_codes], [], [], seconds)[0])

    def wait(self) -> str:
        """The cause of the sent notebooks' failure, which also ends the worker, or else no text."""
        code = int(self._exit_codes.readline() or self.process.wait())
        if not code:
            return ""
        self.kill()
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return lines[-1] if lines and code > 0 else "the notebook was killed"

    def kill(self) -> None:
        """End the worker and its forks, which lets a `wait` in another thread return."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def close(self) -> None:
        with self.process, self._log, self._exit_codes:
            self.kill()


class Local:
    """Each slot has a worker. Slot n uses the nth of the `gpus`, which start again at their end."""

    def __init__(self, slots: int, gpus: Sequence[str] = ()) -> None:
        self.slots, self.gpus = slots, gpus
        self.workers: dict[int, Worker] = {}
        self._latest: dict[int, Future[str]] = {}
        self._threads = ThreadPoolExecutor(slots)

    def start(self, notebook: Notebook) -> Future[str]:
        busy = {slot for slot, future in self._latest.items() if not future.done()}
        slot = min(set(range(self.slots)) - busy)
        if slot in self._latest and self._latest.pop(slot).result():
            self.workers.pop(slot).close()
        if slot not in self.workers:
            card = {"CUDA_VISIBLE_DEVICES": self.gpus[slot % len(self.gpus)]} if self.gpus else {}
            self.workers[slot] = Worker(_SLOW_IMPORTS, card)
        self.workers[slot].send([notebook], inheritance())
        self._latest[slot] = self._threads.submit(self.workers[slot].wait)
        return self._latest[slot]

    def close(self) -> None:
        for worker in self.workers.values():
            worker.kill()
        wait(self._latest.values())
        self._latest.clear()
        while self.workers:
            self.workers.popitem()[1].close()
