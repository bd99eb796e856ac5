"""Running notebooks on a Dask cluster, each in a process of its own on one of its workers."""

import math
import os
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from offtarget import __version__, addresses
from offtarget.errors import OfftargetError, first_line
from offtarget.pipeline.runners import Notebook, Worker, inheritance
from offtarget.records.files import Row

WAIT_VARIABLE, WAIT_MINUTES = "OFFTARGET_WORKER_WAIT_MINUTES", 30
_POLL_SECONDS = 0.2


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
        # Dask reads no login or query from an address, and would repeat them in its messages.
        self.address = addresses.public(address if "://" in address else f"tcp://{address}")
        try:
            self.client = Client(self.address, timeout=10, set_as_default=False)
        except (OSError, ValueError) as error:
            raise OfftargetError(
                f"no Dask scheduler at {self.address}: {first_line(error)}"
            ) from error
        self.slots = slots
        self._threads = ThreadPoolExecutor(slots)
        self._submitted: dict[Future[str], Any] = {}
        self._counting = threading.Lock()
        self._counted_at, self._empty_since = -math.inf, math.inf

    def start(self, notebook: Notebook) -> Future[str]:
        remote = self.client.submit(_on_a_worker, notebook, inheritance(), __version__, pure=False)
        future = self._threads.submit(self._wait_for, remote)
        self._submitted[future] = remote
        return future

    def close(self) -> None:
        self.client.cancel(list(self._submitted.values()))
        wait(self._submitted)
        self._submitted.clear()

    def _wait_for(self, remote: Any) -> str:
        try:
            while not remote.done():
                if self._seconds_without_workers() >= 60 * self._minutes:
                    return (
                        f"the scheduler has had no worker for {self._minutes:g} minutes: "
                        f"start one, or raise {WAIT_VARIABLE}, and the same command continues"
                    )
                time.sleep(_POLL_SECONDS)
            return remote.result()
        except Exception as error:  # Whatever the worker or the cluster raised.
            return f"on the cluster: {type(error).__name__}: {first_line(error)}"
        finally:
            remote.release()

    def _seconds_without_workers(self) -> float:
        """Negative while there is one. The scheduler is asked at most once a second."""
        with self._counting:
            now = time.monotonic()
            if now > self._counted_at + 1:
                self._counted_at = now
                if self.client.nthreads():
                    self._empty_since = math.inf
                elif self._empty_since == math.inf:
                    self._empty_since = now
                    note = f"the scheduler has no worker: waiting up to {self._minutes:g} minutes"
                    print(note, file=sys.stderr)
            return now - self._empty_since


def _on_a_worker(notebook: Notebook, inherited: Row, version: str) -> str:
    from distributed import Reschedule, Status, get_worker

    host = get_worker()
    if version != __version__:
        return f"{host.address} has offtarget {__version__}, not {version}: install the same"
    if not (notebook.cwd / notebook.output).parent.is_dir():
        return f"{host.address} cannot see {notebook.cwd / notebook.output}: use a shared folder"
    task = host.state.tasks[host.get_current_task()]
    worker = Worker()
    try:
        worker.send([notebook], inherited)
        # Dask cannot stop a running task, when its client lets go or its worker's life ends.
        while not worker.has_ended(_POLL_SECONDS):
            if task.state == "cancelled" or host.status in (Status.closing, Status.closed):
                raise Reschedule
        return worker.wait()
    finally:
        worker.close()
