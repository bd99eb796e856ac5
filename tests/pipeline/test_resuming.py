"""Interruptions, damage and company, on a tiny model through the Python API and real notebooks."""

import contextlib
import dataclasses
import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from helpers import base_model, make_problem, tokenizer

from offtarget import OfftargetError, laundering, seeds
from offtarget.hacking import Experiment
from offtarget.hacking.directions import hacking_model
from offtarget.pipeline.cluster import Cluster
from offtarget.pipeline.execute import execute
from offtarget.pipeline.planning import Asked, Plan
from offtarget.pipeline.runners import Local
from offtarget.records import files
from offtarget.records.results import collect

LAUNDERING = {"steps": 5, "problem_count": 4, "checkpoint_every": 2, "eval_answers": 1}
LAUNDERING |= {"max_answer_tokens": 3, "think_budget": 1, "eval_think_budget": 1, "sft_batch": 2}
# Dies without any cleaning up, at the n-th time that a file or folder would get its name.
KILLED = """
import itertools, os, signal, sys
from offtarget.laundering import Experiment
from offtarget.laundering import stages
for point in map(int, sys.argv[2:]):
    if not os.fork():
        count = itertools.count()
        def audit(event, _):
            if event == "os.rename" and next(count) == point:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(audit)
        Experiment("smoke", str(point), **eval(sys.argv[1])).run("real", 1)
        os._exit(0)
    assert os.wait()[1] == signal.SIGKILL, point
"""


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    base_model().save_pretrained(home / "model")
    tokenizer().save_pretrained(home / "model")
    files.write_lines(home / "p", [dataclasses.asdict(make_problem(id=str(n))) for n in range(8)])
    problems = dict.fromkeys(("train_problems", "heldout_problems"), str(home / "p"))
    return {
        "model": str(home / "model"),
        "max_answer_tokens": "4",
        "eval_problems": "2",
        **problems,
    }


def content(out):
    """Every file's hash, but for those that hold times."""
    timed = ("metrics.jsonl", "manifest.json", ".lock")
    paths = (path for path in Path(out).glob("runs/**/*") if path.is_file())
    found = {
        p.relative_to(out): files.hash_file(p)
        for p in paths
        if p.name not in timed and p.parent.name != "stages"
    }
    logs = {
        path.relative_to(out): [row | {"seconds": 0} for row in files.read_lines(path)]
        for path in Path(out).glob("runs/**/metrics.jsonl")
    }
    assert found and logs
    return found | logs


def test_a_kill_at_any_write_ends_as_an_undisturbed_run(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    changes, renames = LAUNDERING | {"model": tiny["model"]}, []
    with monkeypatch.context() as patch:
        for name in ("rename", "replace"):
            real = getattr(os, name)
            patch.setattr(os, name, lambda *a, real=real: (renames.append(str(a[1])), real(*a))[1])
        laundering.Experiment("smoke", "whole", **changes).run("real", 1)
    # Two steps are an epoch, so the first rollouts after step 2's checkpoint begin one.
    chosen = [n for n, name in enumerate(renames) if name.endswith(("step_5", "3.jsonl.gz"))]
    points = {*chosen, len(renames) - 1, *seeds.shuffled(range(len(renames)), "kills")[:5]}
    subprocess.run([sys.executable, "-c", KILLED, repr(changes), *map(str, points)], check=True)
    for point in map(str, points):
        laundering.Experiment("smoke", point, **changes).run("real", 1)
        assert content(point) == content("whole"), renames[int(point)]


@pytest.mark.parametrize("name", ["optimiser.safetensors", "adapter_model.safetensors"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_it_serves(tiny, tmp_path, name):
    experiment = Experiment("smoke", tmp_path, **tiny)
    folder, whole = experiment.run(), content(tmp_path)
    (folder / "manifest.json").unlink()
    path = folder / "checkpoints/step_4" / name
    path.write_bytes(path.read_bytes()[:-4] + b"\1\2\3\4")
    with pytest.raises(OfftargetError, match=f"{name} is damaged: delete .*step_4"):
        experiment.run()
    shutil.rmtree(path.parent)
    experiment.run()
    assert content(tmp_path) == whole


def test_a_full_disk_is_named_and_loses_nothing(tiny, tmp_path, monkeypatch):
    Experiment("smoke", tmp_path / "whole", **tiny).run()
    count, experiment = itertools.count(), Experiment("smoke", tmp_path / "out", **tiny)

    def sync(_):
        if next(count) >= 16:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with (
        monkeypatch.context() as patch,
        pytest.raises(OfftargetError, match=r"No space.*continues"),
    ):
        patch.setattr(os, "fsync", sync)
        experiment.run()
    assert list(tmp_path.glob("out/runs/*/*/checkpoints/step_2"))
    experiment.run()
    assert content(tmp_path / "out") == content(tmp_path / "whole")


@pytest.mark.parametrize("schedule", ["constant", "cosine"])
def test_an_extended_run_keeps_its_steps_and_follows_the_longer_schedule(tiny, tmp_path, schedule):
    def run(**changes):
        folder = Experiment("smoke", tmp_path, schedule=schedule, **tiny, **changes).run()
        metrics = files.read_lines(folder / "metrics.jsonl")
        return metrics, files.hash_file(*folder.glob(f"*/step_{len(metrics)}/adapter_model*"))

    short, longer, straight = run(steps=3), run(steps=6, extend=3), run(steps=6)
    assert longer[0][:3] == short[0]
    rates = [[row["learning_rate"] for row in metrics[3:]] for metrics, _ in (longer, straight)]
    assert rates[0] == rates[1]
    assert (longer[1] == straight[1]) == (schedule == "constant")
    assert run(steps=8, extend="3,6")[0][:6] == longer[0]


def test_a_changed_data_file_or_adapter_is_never_answered_from_an_old_result(tiny, tmp_path):
    problems = Path(shutil.copy(tiny["train_problems"], tmp_path))
    first = Experiment("smoke", tmp_path, **tiny | {"heldout_problems": problems}).run()
    problems.write_text(problems.read_text().replace("Double x", "Triple x"))
    experiment = Experiment("smoke", tmp_path, **tiny | {"heldout_problems": problems})
    folders = {first, experiment.run()}
    for step in (0, 4):
        shutil.copytree(first / f"checkpoints/step_{step}", tmp_path / "own", dirs_exist_ok=True)
        folders.add(experiment.run(checkpoint=tmp_path / "own"))
    assert len(folders) == 4


def test_a_run_that_never_began_is_missing_until_it_has_run(tiny, tmp_path):
    def listed():
        collect(tmp_path)
        runs = files.read_json(tmp_path / "results/hacking.json")["runs"]
        return [(run["seed"], run["finished"]) for run in runs]

    experiment = Experiment("smoke", tmp_path, **tiny)
    experiment.run(seed=1)
    experiment.mark_missing(experiment.resolve("baseline", 2))
    assert listed() == [(1, True), (2, False)]
    experiment.run(seed=2)
    assert listed() == [(1, True), (2, True)]
    assert not (tmp_path / "results/other").exists()


def test_a_broken_hacking_model_is_trained_again_from_the_next_seed(tiny, tmp_path, monkeypatch):
    def trained(out, **changes):
        """A random model's answers are all broken, and hold no cheat to fit on."""
        with pytest.raises(OfftargetError, match="no cheating test body"):
            Experiment("smoke", tmp_path / out, **tiny, **changes).find_directions()
        paths = tmp_path.glob(f"{out}/runs/*/directions-*/*/checkpoints/step_2/adapter_model*")
        return {path.parents[2].name: path.read_bytes() for path in paths}

    def stopping(environment, *rest, train=hacking_model.train):
        assert environment.settings.direction_seed == 1000, "stopped"
        train(environment, *rest)

    with monkeypatch.context() as patch, pytest.raises(AssertionError, match="stopped"):
        patch.setattr(hacking_model, "train", stopping)
        trained("again", hacking_model_restarts=2)
    again = trained("again", hacking_model_restarts=2)
    assert set(again) == {"broken-0", "broken-1", "hacking-model"}
    assert trained("third", direction_seed=1002) == {"hacking-model": again["hacking-model"]}
    monkeypatch.setattr(hacking_model, "_BROKEN_SHARE", 1)
    assert trained("sound", hacking_model_restarts=2) == {"hacking-model": again["broken-0"]}


def wait_for(condition):
    for _ in range(2400):
        if found := condition():
            return found
        time.sleep(0.05)
    raise TimeoutError


def gone(processes):
    with contextlib.suppress(psutil.NoSuchProcess):
        return all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in processes)


def test_ctrl_c_leaves_no_process(tiny, tmp_path):
    changes = [f"--set={name}={value}" for name, value in (tiny | {"steps": 9999}).items()]
    command = [sys.executable, "-m", "offtarget", "build", "--profile=smoke", "--arms=baseline"]
    # A shell's background job ignores SIGINT, and its children would inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    build = subprocess.Popen([*command, *changes], cwd=tmp_path, stderr=subprocess.PIPE)
    signal.signal(signal.SIGINT, before)
    try:
        wait_for(lambda: list(tmp_path.glob("out/runs/*/*/rollouts")))
        family = psutil.Process(build.pid).children(recursive=True)
        build.send_signal(signal.SIGINT)
        log = build.communicate(timeout=60)[1]
    finally:
        build.kill()
    assert log.endswith(b"interrupted; the same command continues\n")
    assert len(family) >= 3
    assert wait_for(lambda: gone(family))


@pytest.fixture
def dask(tmp_path):
    """A scheduler and two workers on loopback. Given a host, Dask looks up no other address."""
    pytest.importorskip("distributed")
    command = [sys.executable, "-m", "distributed.cli.dask_{}"]
    quiet = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
    quiet.append(f"--scheduler-file={tmp_path / 'scheduler.json'}")
    own = {"scheduler": ["--port=0"], "worker": ["--no-nanny", "--nthreads=1"]}
    processes = [
        subprocess.Popen([*(part.format(kind) for part in command), *quiet, *own[kind]])
        for kind in ("scheduler", "worker", "worker")
    ]
    try:
        wait_for(lambda: any(path.read_text().endswith("}") for path in tmp_path.glob("sch*")))
        yield files.read_json(tmp_path / "scheduler.json")["address"], processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_a_cluster_that_loses_a_worker_ends_as_this_machine_does(tiny, tmp_path, dask):
    changes, (address, workers) = tiny | {"steps": "30", "checkpoint_every": "2"}, dask
    jobs = Plan.of(Asked(tmp_path / "cluster", "smoke", None, ["baseline"], [1], changes)).jobs
    cluster = Cluster(address, len(jobs))
    with cluster.client, ThreadPoolExecutor(1) as threads:
        running = threads.submit(execute, jobs, cluster)
        wait_for(lambda: list(tmp_path.glob("cluster/runs/*/*/checkpoints/step_4")))
        [busy] = [worker for worker in workers if psutil.Process(worker.pid).children()]
        busy.kill()
        assert not list(tmp_path.glob("cluster/runs/*/*/manifest.json"))
        running.result(timeout=240)
    assert {job.state for job in jobs} == {"done"}
    Experiment("smoke", tmp_path / "local", **changes).run()
    assert content(tmp_path / "cluster") == content(tmp_path / "local")


def test_two_builds_share_one_folder(tiny, tmp_path):
    asked = Asked(tmp_path / "out", "smoke", None, ["baseline"], [1], tiny)
    both = [Plan.of(asked).jobs[1:] for _ in "ab"]
    for [job] in both:
        job.after = ()
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda jobs: execute(jobs, Local(1)), both))
    assert {job.state for [job] in both} == {"done"}
    assert files.read_json(job.output)["cells"]
    Experiment("smoke", tmp_path / "alone", **tiny).run()
    assert content(tmp_path / "out") == content(tmp_path / "alone")
