import contextlib
import sys
import time

import nbformat
import psutil
import pytest

from offtarget import addresses
from offtarget.pipeline import executed, runners
from offtarget.pipeline.cluster import WAIT_VARIABLE, Cluster
from offtarget.pipeline.runners import Local, Notebook
from offtarget.records import files, hub

# Given a host, Dask looks up no other address.
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


def request(folder, source):
    """A user's own notebook, which names a kernel that is not ours."""
    kernel = {"name": "theirs", "language": "python", "display_name": ""}
    cells = [nbformat.v4.new_code_cell(source)]
    path = folder / "own.ipynb"
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), path)
    return Notebook(str(path), folder / "executed.ipynb", {}, folder)


def fault_of(future):
    return future.result(timeout=240)


@pytest.fixture
def local(monkeypatch):
    """One slot, whose worker skips the slow imports."""
    monkeypatch.setattr(runners, "_SLOW_IMPORTS", ())
    with contextlib.closing(Local(1)) as runner:
        yield runner


def test_a_notebook_runs_in_our_interpreter_on_the_builds_commits(local, tmp_path, monkeypatch):
    for name in ("python3", "theirs"):
        other = {"argv": ["false"], "display_name": "", "language": "python"}
        files.write_json(tmp_path / "kernels" / name / "kernel.json", other)
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setitem(hub.commits, "hf://own/name", "c" * 40)
    addresses.public("http://127.0.0.1/file?token=1")
    source = (
        "import sys\nfrom offtarget.records.references import resolved\n"
        "from offtarget.addresses import request_for\n"
        "assert request_for('http://127.0.0.1/file')[0].endswith('?token=1')\n"
        "import atexit, os\natexit.register(os.write, 1, b'half a line')\n"
        "raise ValueError(sys.executable + resolved('hf://own/name/folder'))"
    )
    fault = fault_of(local.start(request(tmp_path, source)))
    assert fault == f"ValueError: {sys.executable}{'c' * 40}"


def test_notebooks_share_imports_and_nothing_else(tmp_path):
    source = (
        "import os, psutil, sys\ntorch = sys.modules['torch']\n"
        "assert not torch.cuda.is_initialized()\n"
        "assert not hasattr(torch, 'left') and 'LEFT' not in os.environ\n"
        "torch.left = os.environ['LEFT'] = '1'\n"
        "print(psutil.Process().parent().ppid(), file=open('workers', 'a'))\n"
        "import numpy\nprint(numpy.random.rand(), torch.rand(1).item(), file=open('draws', 'a'))\n"
        "import atexit\natexit.register(os.remove, 'own.ipynb')"
    )
    with contextlib.closing(Local(1)) as local:
        for _ in range(2):
            assert fault_of(local.start(request(tmp_path, source))) == ""
            assert not (tmp_path / "own.ipynb").exists()
    assert len(set((tmp_path / "draws").read_text().split())) == 4
    [worker] = set((tmp_path / "workers").read_text().split())
    assert not psutil.pid_exists(int(worker))


def test_a_slot_goes_on_after_any_of_its_processes_is_killed(local, tmp_path):
    killing = "import psutil, time\npsutil.Process(){}.kill()\ntime.sleep(600)"
    for up, cause in enumerate(("Kernel died", "was killed", "was killed")):
        source = killing.format(".parent()" * up)
        assert cause in fault_of(local.start(request(tmp_path, source)))
    assert fault_of(local.start(request(tmp_path, ""))) == ""


def test_each_slot_sees_its_own_gpu(tmp_path):
    with contextlib.closing(Local(3, ["3", "5"])) as local:
        for _ in range(3):
            local.start(request(tmp_path, ""))
        workers = [psutil.Process(worker.process.pid) for worker in local.workers.values()]
        assert [worker.environ()["CUDA_VISIBLE_DEVICES"] for worker in workers] == ["3", "5", "3"]


def test_an_executed_notebook_is_replaced_until_somebody_edits_it(local, tmp_path):
    notebook = request(tmp_path, "x = 1\nraise ValueError(x)")
    assert executed.free_path(tmp_path / "own.ipynb").name == "own.2.ipynb"
    assert fault_of(local.start(notebook)) == "ValueError: 1"
    assert executed.free_path(notebook.output) == notebook.output
    notebook.output.write_text(notebook.output.read_text().replace("x = 1", "x = 2"))
    assert executed.free_path(notebook.output).name == "executed.2.ipynb"


@pytest.fixture
def dask():
    return pytest.importorskip("distributed")


def test_a_cluster_with_no_worker_says_so_and_gives_up(dask, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv(WAIT_VARIABLE, "0.001")
    with dask.LocalCluster(n_workers=0, **LOOPBACK) as empty:
        cluster = Cluster(empty.scheduler_address, 1)
        with cluster.client:
            fault = fault_of(cluster.start(request(tmp_path, "")))
    assert "has had no worker for 0.001 minutes" in fault
    assert "the scheduler has no worker: waiting" in capsys.readouterr().err


def test_a_notebook_moves_on_when_its_worker_retires(dask, tmp_path):
    # The lock stands for a run folder's: the second try can begin only once the first has ended.
    source = (
        "import filelock, pathlib, time\nbegun = pathlib.Path('begun')\n"
        "with filelock.FileLock('lock', timeout=30):\n"
        "    if not begun.exists(): begun.touch(); time.sleep(600)"
    )
    sizes = {"n_workers": 2, "threads_per_worker": 1, "processes": False, "protocol": "tcp"}
    with dask.LocalCluster(**sizes, **LOOPBACK, worker_dashboard_address="127.0.0.1:0") as two:
        cluster = Cluster(two.scheduler_address, 1)
        with cluster.client:
            running = cluster.start(request(tmp_path, source))
            while not (tmp_path / "begun").exists():
                assert not running.done()
                time.sleep(0.05)
            [busy] = [worker for worker in two.workers.values() if worker.state.executing]
            two.loop.add_callback(busy.close_gracefully)  # As --lifetime does.
            assert fault_of(running) == ""
