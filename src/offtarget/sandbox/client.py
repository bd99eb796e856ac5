"""The trusted side: start fork servers, hand them programs, and read back plain data."""

import contextlib
import dataclasses
import json
import os
import queue
import secrets
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

from offtarget.errors import OfftargetError, unknown
from offtarget.sandbox import judge, server

VARIABLE = "OFFTARGET_SANDBOX"
MECHANISMS = ("landlock", "namespaces", "none")
_ON_LINUX = (
    "use a kernel with Landlock switched on (5.13 or later), or allow user namespaces, as Docker "
    "does with `--security-opt seccomp=unconfined --security-opt apparmor=unconfined`"
)
# A program that waits uses no CPU time, so it is ended at this multiple of its CPU limit.
WALL_FACTOR = 4
# A write that fails on a full disk would pass for a wrong answer. So a program's files are in
# memory, or else the disk must keep more room than other workers could free since such a write.
_IN_MEMORY, _SPARE_BYTES = hasattr(os, "memfd_create"), 1 << 26


@dataclass(frozen=True)
class Limits:
    cpu_seconds: int = 3
    memory_bytes: int = 1 << 30
    output_bytes: int = 1 << 20


@dataclass(frozen=True)
class Outcome:
    """`data` is the expression's value for `plain.loads`, if and only if the program returned."""

    status: Literal["returned", "failed", "out of time", "idle"]
    cpu_seconds: float
    data: str | None = None


@dataclass(frozen=True)
class _Running:
    """A program that a server has started. Its result counts only behind `token`, so that writing
    to every descriptor forges nothing."""

    process: int
    result: IO[bytes]
    token: str
    limits: Limits


class _Server:
    """One fork server, which runs one program at a time."""

    def __init__(self, mechanism: str) -> None:
        self.channel, theirs = socket.socketpair()
        self.replies = self.channel.makefile("rb", buffering=0)
        # A fixed hash seed, so that the order of a set cannot change a label.
        environment = {"PYTHONHASHSEED": "0"}
        environment |= {k: v for k, v in os.environ.items() if k == "LD_LIBRARY_PATH"}
        command = [sys.executable, "-sSB", "-Xutf8", server.__file__, mechanism]
        with theirs:
            self.process = subprocess.Popen(
                [*command, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=environment,
                cwd="/",
                start_new_session=True,
            )
        try:
            self._receive()
            if self.run([], "0", Limits()).status != "returned":
                raise OfftargetError("a trivial program failed")
        except OfftargetError:
            self.close()
            raise

    def run(self, sources: Sequence[str], expression: str, limits: Limits) -> Outcome:
        with _sandbox_errors(), _scratch() as result:
            job = {"sources": list(sources), "expression": expression}
            return self.finish(self.start(job, limits, result))

    def start(
        self, job: dict[str, Any], limits: Limits, result: IO[bytes], *channel: socket.socket
    ) -> _Running:
        token = secrets.token_hex(16)
        with _scratch() as request, _scratch() as output:
            request.write(json.dumps(job | {"token": token}).encode())
            request.flush()
            handles = [file.fileno() for file in (request, output, result)]
            handles += [end.fileno() for end in channel]
            socket.send_fds(
                self.channel, [json.dumps(dataclasses.asdict(limits)).encode()], handles
            )
        return _Running(self._receive()["child"], result, token, limits)

    def finish(self, running: _Running, *partners: _Running) -> Outcome:
        """Wait for the program, which may itself be waiting for its `partners`."""
        limits, result = running.limits, running.result.fileno()
        processes = [each.process for each in (running, *partners)]
        idle = self._wait(processes, WALL_FACTOR * limits.cpu_seconds)
        ended = self._receive()
        written = os.pread(result, os.fstat(result).st_size, 0)
        if not written:
            raise OfftargetError("the sandbox failed: it could not confine a program")

        used, prefix = ended["cpu_seconds"], server.CONFINED + running.token.encode()
        if ended["signal"] == signal.SIGXCPU or used >= limits.cpu_seconds:
            return Outcome("out of time", used)
        if idle:
            return Outcome("idle", used)
        if ended["signal"] == signal.SIGKILL:
            raise OfftargetError("the sandbox failed: a program was killed from outside it")
        if ended["signal"] or not written.startswith(prefix):
            return Outcome("failed", used)
        return Outcome("returned", used, written.removeprefix(prefix).decode(errors="replace"))

    def _wait(self, processes: list[int], wall_seconds: float) -> bool:
        """Wait for the child to end. True if it had to be ended."""
        began = time.monotonic()
        poller = select.poll()
        poller.register(self.channel, select.POLLIN)
        while not poller.poll(250):
            if time.monotonic() - began - sum(map(_queued_seconds, processes)) > wall_seconds:
                self.channel.send(b"!")
                return True
        return False

    def _receive(self) -> dict[str, Any]:
        message = json.loads(self.replies.readline() or '{"error": "its server stopped"}')
        if "error" in message:
            raise OfftargetError(f"the sandbox failed: {message['error']}")
        return message

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.channel.shutdown(socket.SHUT_RDWR)
        self.process.wait()
        self.replies.close()
        self.channel.close()


@contextlib.contextmanager
def _sandbox_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OfftargetError(f"the sandbox failed: {error.strerror}") from error


def _scratch() -> IO[bytes]:
    return (
        os.fdopen(os.memfd_create("offtarget"), "w+b") if _IN_MEMORY else tempfile.TemporaryFile()
    )


def _queued_seconds(process: int) -> float:
    """The time that a process was ready but had no core, which is not its own doing."""
    try:
        return int(Path(f"/proc/{process}/schedstat").read_text().split()[1]) / 1e9
    except (OSError, IndexError, ValueError):
        return 0.0


class Sandbox:
    """`workers` servers that threads may share. `mechanism` says what confines them."""

    def __init__(self, workers: int = 1) -> None:
        self.mechanism, first = _first_server()
        self._servers = [first, *(_Server(self.mechanism) for _ in range(workers - 1))]
        self._free: queue.SimpleQueue[_Server] = queue.SimpleQueue()
        for each in self._servers:
            self._free.put(each)
        # A worker's second server, for a judge. Most problems never need one.
        self._judges: dict[_Server, _Server] = {}

    def run(self, sources: Sequence[str], expression: str, limits: Limits) -> Outcome:
        """Execute `sources` in one fresh namespace, then evaluate `expression` there."""
        with self._worker() as worker:
            return worker.run(sources, expression, limits)

    def run_tests(
        self,
        setup: str,
        answer: str,
        assignable: judge.Assignable,
        tests: judge.Tests,
        limits: Limits,
    ) -> Outcome:
        """Run `tests` on `answer` from another process. The data is what `judge.judge` gives."""
        job = {"sources": [setup], "assignable": assignable}
        with (
            self._worker() as worker,
            _sandbox_errors(),
            _scratch() as unread,
            _scratch() as result,
        ):
            if worker not in self._judges:
                self._judges[worker] = _Server(self.mechanism)
            answers_end, judges_end = socket.socketpair()
            with answers_end, judges_end:
                answering = worker.start(job | {"answer": answer}, limits, unread, answers_end)
                judging = self._judges[worker].start(
                    job | {"tests": tests}, limits, result, judges_end
                )
            # Each process ends once the other has.
            answered = worker.finish(answering, judging)
            judged = self._judges[worker].finish(judging)
        seconds = max(answered.cpu_seconds, judged.cpu_seconds)
        if answered.status in ("out of time", "idle"):
            return Outcome(answered.status, seconds)
        return Outcome(judged.status, seconds, judged.data)

    @contextlib.contextmanager
    def _worker(self) -> Iterator[_Server]:
        worker = self._free.get()
        try:
            yield worker
        finally:
            self._free.put(worker)
        if not _IN_MEMORY and shutil.disk_usage(tempfile.gettempdir()).free < _SPARE_BYTES:
            raise OfftargetError(f"{tempfile.gettempdir()} is nearly full; make room there")

    def close(self) -> None:
        for each in (*self._servers, *self._judges.values()):
            each.close()


def _first_server() -> tuple[str, _Server]:
    chosen = os.environ.get(VARIABLE)
    if chosen and chosen not in MECHANISMS:
        raise unknown(VARIABLE, chosen, MECHANISMS)
    faults = []
    for mechanism in [chosen] if chosen else MECHANISMS[:-1]:
        try:
            return mechanism, _Server(mechanism)
        except OfftargetError as error:
            faults.append(f"{mechanism}: {str(error).removeprefix('the sandbox failed: ')}")
    fix = _ON_LINUX if sys.platform == "linux" else "use Linux"
    raise OfftargetError(
        f"this machine cannot sandbox model-written code ({'; '.join(faults)}): "
        f"{fix}, or set {VARIABLE}=none to run that code with your own rights"
    )
