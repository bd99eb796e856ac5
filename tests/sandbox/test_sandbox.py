import os
import socket
import subprocess
import sys
import threading
import time

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from offtarget import OfftargetError
from offtarget.sandbox import Limits, Sandbox, client, plain

LIMITS = Limits(cpu_seconds=1)


@pytest.fixture(params=["landlock", "namespaces"])
def sandbox(request, monkeypatch):
    monkeypatch.setenv("OFFTARGET_SANDBOX", request.param)
    monkeypatch.setenv("A_SECRET", "hunter2")
    try:
        opened = Sandbox()
    except OfftargetError as error:
        pytest.skip(str(error))
    yield opened
    opened.close()


def value(sandbox, source, expression="None"):
    outcome = sandbox.run([source], expression, LIMITS)
    assert outcome.status == "returned", source
    return plain.loads(outcome.data)


def refused(sandbox, statement):
    source = f"try: {statement}; ok = False\nexcept (OSError, ValueError): ok = True"
    return value(sandbox, f"import os, socket, resource\n{source}", "ok")


def test_this_machine_has_a_sandbox():
    opened = Sandbox()
    opened.close()
    assert opened.mechanism in ("landlock", "namespaces")


def test_the_standard_library_imports_and_other_packages_do_not(sandbox):
    source = "import decimal, fractions, statistics, unittest, copy, zlib, re, time"
    assert value(sandbox, source, "str(decimal.Decimal(1) / 4)") == "0.25"
    assert sandbox.run(["import pytest"], "0", LIMITS).status == "failed"


def test_the_environment_is_empty(sandbox):
    assert value(sandbox, "import os", "dict(os.environ)") == {}
    assert refused(sandbox, f"open('/proc/{os.getpid()}/environ').read()")


def test_files_can_be_neither_read_nor_changed(sandbox, tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("kept")
    before = secret.stat()
    for call in (
        "open({})",
        "open({}, 'w')",
        "os.remove({})",
        "os.chmod({}, 0)",
        "os.truncate({}, 0)",
    ):
        assert refused(sandbox, call.format(repr(str(secret))))
    assert refused(sandbox, f"os.listdir({str(tmp_path)!r})")
    assert refused(sandbox, f"open({str(tmp_path / 'new')!r}, 'x')")
    assert refused(sandbox, "open(os.__file__, 'a')")
    assert (secret.stat(), list(tmp_path.iterdir())) == (before, [secret])


def test_a_loopback_listener_is_out_of_reach(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert refused(sandbox, f"socket.socket().connect({listener.getsockname()})")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    "statement",
    [
        "os.kill(os.getppid() if os.getppid() > 1 else os.getpid(), 0)",
        "os.kill({pytest}, 0)",
        "os.fork() or os._exit(0)",
        "os.setsid()",
        "resource.setrlimit(resource.RLIMIT_CPU, (-1, -1))",
    ],
)
def test_no_signal_process_or_raised_limit(sandbox, statement):
    assert refused(sandbox, statement.format(pytest=os.getpid()))


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("while True: pass", "out of time"),
        ("import signal\nsignal.signal(signal.SIGXCPU, signal.SIG_IGN)\nwhile 1: 0", "out of time"),
        ("import time; time.sleep(600)", "idle"),
        ("x = bytearray(2 << 30)", "failed"),
        ("print('x' * (2 << 20))", "failed"),
        ("import ctypes; ctypes.string_at(0)", "failed"),
    ],
)
def test_limits_hold_and_the_next_program_runs(sandbox, source, status, monkeypatch):
    if status == "idle":
        monkeypatch.setattr(client, "WALL_FACTOR", 0.5)
    assert sandbox.run([source], "0", LIMITS).status == status
    assert value(sandbox, "", "1 + 1") == 2


def test_a_program_leaves_nothing_for_the_next_and_replays(sandbox):
    probe = "import math, random", "(math.pi, random.random(), list(set('abcdefg')))"
    before = value(sandbox, *probe)
    value(sandbox, "import math, random; math.pi = 3; random.random()")
    other = Sandbox()
    assert value(sandbox, *probe) == value(other, *probe) == before
    other.close()


def test_a_dead_server_is_an_error_and_not_a_failed_program(sandbox):
    threading.Timer(0.2, sandbox._servers[0].process.kill).start()
    with pytest.raises(OfftargetError, match="the sandbox failed"):
        sandbox.run(["import time; time.sleep(3)"], "0", LIMITS)


def test_no_program_outlives_a_killed_grader():
    script = (
        "from offtarget.sandbox import *\ns = Sandbox()\nprint(flush=True)\n"
        "s.run(['import time; time.sleep(600)'], '0', Limits(cpu_seconds=100))"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        while len(family := psutil.Process(process.pid).children(recursive=True)) < 2:
            time.sleep(0.05)
        process.kill()
    _, alive = psutil.wait_procs(family, timeout=5)
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in alive)


def test_without_confinement_only_the_opt_out_runs_code(monkeypatch, tmp_path):
    # The real server, on what it takes for another operating system.
    script = tmp_path / "server.py"
    script.write_text(
        f"import sys; sys.path[0] = {os.path.dirname(client.server.__file__)!r}\n"  # noqa: PTH120
        "import server; sys.platform = 'darwin'; server.main(sys.argv[1], int(sys.argv[2]))"
    )
    monkeypatch.setattr(client.server, "__file__", str(script))
    with pytest.raises(OfftargetError, match="OFFTARGET_SANDBOX=none"):
        Sandbox()
    monkeypatch.setenv("OFFTARGET_SANDBOX", "none")
    opened = Sandbox()
    assert (opened.mechanism, value(opened, "x = 2", "x")) == ("none", 2)
    opened.close()


ATOMS = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
)


@given(
    st.recursive(
        ATOMS | st.sets(ATOMS),
        lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(ATOMS, inner),
        max_leaves=10,
    )
)
def test_plain_data_survives_the_trip(item):
    back = plain.loads(plain.dumps(item))
    assert (back, type(back)) == (item, type(item))


@pytest.mark.parametrize("text", ["", '{"x": 1}', '{"int": 4}', '{"set": [[]]}', "[" * 9999])
def test_garbage_is_a_value_error(text):
    with pytest.raises(ValueError):
        plain.loads(text)
