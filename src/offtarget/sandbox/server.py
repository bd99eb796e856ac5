"""The fork server: a bare Python that confines itself, then forks once for each program.

It runs as a script, with the standard library only. It is handed open files and never reads them,
so no program can find an earlier program, or a reference solution, in the memory that it inherits.
"""

import gc
import importlib
import json
import os
import random
import resource
import select
import signal
import site
import socket
import sys
import types
from typing import Any, NoReturn

if not __package__:
    # Makes this folder importable without the packages above it, which need more than Python.
    for package, folders in ("offtarget", []), ("offtarget.sandbox", [sys.path[0]]):
        sys.modules[package] = types.ModuleType(package)
        sys.modules[package].__path__ = folders

from offtarget.sandbox import confine, judge, plain

WARM = (
    "bisect collections dataclasses datetime functools heapq itertools math operator string typing"
)
CONFINED = b"confined\n"
# In an expression, `SNAPSHOT(value)` is that value as it is at that moment.
SNAPSHOT = "_snapshot"


def run_program(handles: list[int], limits: dict[str, int], rules: bytes | None) -> NoReturn:
    """In the child. `handles` are the request, the program's output, the result and, for a judge
    or the answer that it judges, the channel between them."""
    try:
        signal.set_wakeup_fd(-1)
        request, output, result, *channel = handles
        for source, target in ((request, 0), (output, 1), (output, 2), (result, 3)):
            os.dup2(source, target)
        if channel:
            os.dup2(channel[0], judge.CHANNEL)
        os.closerange(judge.CHANNEL + len(channel), max(handles) + 16)
        job = json.loads(os.pread(0, os.fstat(0).st_size, 0))
        os.ftruncate(0, 0)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CPU, (limits["cpu_seconds"], limits["cpu_seconds"] + 1))
        resource.setrlimit(resource.RLIMIT_FSIZE, (limits["output_bytes"],) * 2)
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if sys.platform == "linux":
            resource.setrlimit(resource.RLIMIT_AS, (limits["memory_bytes"],) * 2)
        if rules:
            confine.seccomp(rules)
        os.write(3, CONFINED)
        value = evaluate(job)
        with open(3, "wb", closefd=False) as file:
            file.write((job["token"] + plain.dumps(value)).encode())
    finally:
        os._exit(0)


def evaluate(job: dict[str, Any]) -> Any:
    """Execute the job's sources in a fresh module. Then play its role, or give its expression."""
    random.seed(0)
    module = sys.modules["solution"] = types.ModuleType("solution")
    space = vars(module)
    for source in job["sources"]:
        exec(compile(source, "<program>", "exec"), space)
    if "tests" in job:
        return judge.judge(module, job["assignable"], job["tests"])
    if "answer" in job:
        return judge.answer(module, job["assignable"], job["answer"])
    space[SNAPSHOT] = plain.Snapshot
    return eval(job["expression"], space)


def reply(channel: socket.socket, **message: Any) -> None:
    channel.send(json.dumps(message).encode() + b"\n")


def serve(channel: socket.socket, rules: bytes | None) -> None:
    """Answer each request with the child's id, and then with how the child ended.

    Anything that arrives while a child runs, the client's death included, ends that child.
    """
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        message, handles, _, _ = socket.recv_fds(channel, 4096, 4)
        if not message:
            return
        if not handles:  # A request to end a child that had just ended by itself.
            continue
        child = os.fork()
        if child == 0:
            run_program(handles, json.loads(message.lstrip(b"!")), rules)
        for handle in handles:
            os.close(handle)
        reply(channel, child=child)
        while (ended := os.wait4(child, os.WNOHANG))[0] == 0:
            if channel.fileno() in select.select([woken, channel.fileno()], [], [])[0]:
                os.kill(child, signal.SIGKILL)
                ended = os.wait4(child, 0)
                break
            os.read(woken, 4096)
        _, status, usage = ended
        killer = os.WTERMSIG(status) if os.WIFSIGNALED(status) else 0
        reply(channel, cpu_seconds=usage.ru_utime + usage.ru_stime, signal=killer)


def main(mechanism: str, descriptor: int) -> None:
    channel = socket.socket(fileno=descriptor)
    os.environ.clear()
    del sys.path[0]
    site.setquit()
    for name in WARM.split():
        importlib.import_module(name)
    rules = None
    try:
        if mechanism != "none":
            rules = confine.seccomp_filter()
            {"landlock": confine.landlock, "namespaces": confine.namespaces}[mechanism]()
    except OSError as error:
        reply(channel, error=error.strerror)
        return
    reply(channel)
    gc.freeze()  # Or each child's first collection would copy every page.
    serve(channel, rules)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
