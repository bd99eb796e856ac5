"""Showing what a build is doing: on standard error, to `offtarget status`, and to TensorBoard."""

import contextlib
import json
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.text import Text
from tqdm import tqdm

from offtarget.experiment.status import WAITING
from offtarget.pipeline.execute import Job, Watcher
from offtarget.records import files, progress
from offtarget.records.files import Row

_PLAIN_SECONDS = 15
_EVENTS_SUFFIX = ".offtarget"
_ENDED = ("done", "reused", "failed", "skipped")


@contextlib.contextmanager
def watching(out: Path, tensorboard: bool = False) -> Iterator[list[Watcher]]:
    waiting, boards = _Waiting(out), _Boards(out)
    live = Live(console=Console(stderr=True, soft_wrap=True), transient=True, auto_refresh=False)
    try:
        with live if live.console.is_terminal else contextlib.nullcontext():
            watchers: list[Watcher] = [_Lines(live), waiting]
            yield [*watchers, boards] if tensorboard else watchers
    finally:
        waiting.path.unlink(missing_ok=True)
        for writer in boards.writers.values():
            writer.close()


def _line(job: Job, now: Row) -> tuple[str, str]:
    """What a running job is at, and how far it is."""
    doing = f"{job.title}: {now.get('stage', 'starting')}"
    if "step" not in now:
        return doing, ""
    doing += f", {now['doing']}" if now["doing"] else ""
    left = f", {tqdm.format_interval(now['seconds_left'])} left" if "seconds_left" in now else ""
    return doing, f", step {now['step']} of {now['steps']}{left}"


class _Lines:
    """A line as each job ends. A running one has a live line on a terminal, and elsewhere a plain
    line when it turns to something new and a few times a minute."""

    def __init__(self, live: Live) -> None:
        self._live = live
        self._ended: set[Job] = set()
        self._began: dict[Job, float] = {}
        self._said: dict[Job, tuple[str, float]] = {}
        self._progress: dict[Job, Row] = {}

    def __call__(self, jobs: Sequence[Job]) -> None:
        now, console = time.monotonic(), self._live.console
        for job in (job for job in jobs if job.state in _ENDED and job not in self._ended):
            self._ended.add(job)
            took = f" after {now - self._began[job]:.0f} s" if job in self._began else ""
            console.print(Text(f"{job.title}: {job.state}{took}"))
        running = [job for job in jobs if job.state == "running"]
        for job in running:  # Between two stages there is none to read, and the last one stands.
            if job.folder and (found := progress.read(job.folder.path)):
                self._progress[job] = found
        lines = {job: _line(job, self._progress.get(job, {})) for job in running}
        for job, (doing, far) in lines.items():
            self._began.setdefault(job, now)
            last, when = self._said.get(job, ("", now))
            if not console.is_terminal and (doing != last or now - when > _PLAIN_SECONDS):
                self._said[job] = doing, now
                console.print(Text(doing + far))
        if console.is_terminal:
            total = f"{len(self._ended & set(jobs))} of {len(jobs)} notebooks have ended"
            self._live.update(Text("\n".join([*map("".join, lines.values()), total])), refresh=True)


class _Waiting:
    """Keeps a list of the jobs that have not begun, which have no folder to show it."""

    def __init__(self, out: Path) -> None:
        self.path, self._listed = out / WAITING.format(os.getpid()), -1

    def __call__(self, jobs: Sequence[Job]) -> None:
        tasks = [job.task for job in jobs if job.state == "waiting" and job.task]
        if len(tasks) != self._listed and self.path.parent.exists():
            rows = [
                {"study": task.study.name, "stage": task.stages[0].name, "state": "waiting"}
                | (task.run.name if task.run else {})
                for task in tasks
            ]
            files.write_json(self.path, {"process": os.getpid(), "rows": rows})
            self._listed = len(tasks)


class _Boards:
    """Copies each new line of every `metrics.jsonl` to an event file under `out/tensorboard`."""

    def __init__(self, out: Path) -> None:
        self._out, self._looked = out, 0.0
        self._steps: dict[Path, int] = {}
        self.writers: dict[Path, Any] = {}

    def __call__(self, jobs: Sequence[Job]) -> None:
        if any(job.state not in _ENDED for job in jobs) and time.monotonic() < self._looked + 2:
            return
        self._looked = time.monotonic()
        for folder in (job.folder.path for job in jobs if job.folder):
            for log in (*folder.glob("metrics.jsonl"), *folder.glob("*/metrics.jsonl")):
                # The last piece is empty, or a line that is being written.
                lines = log.read_bytes().split(b"\n")[:-1]
                for row in map(json.loads, lines[self._steps.get(log, 0) :]):
                    for name in row.keys() - {"step"}:
                        if isinstance(row[name], int | float):
                            self._writer(log).add_scalar(name, row[name], row["step"])
                self._steps[log] = len(lines)

    def _writer(self, log: Path) -> Any:
        from tensorboardX import SummaryWriter

        if log not in self.writers:
            folder = self._out / "tensorboard" / log.parent.relative_to(self._out / "runs")
            # All of its steps are written again.
            for earlier in folder.glob(f"events.out.*{_EVENTS_SUFFIX}"):
                earlier.unlink()
            self.writers[log] = SummaryWriter(
                str(folder), flush_secs=5, filename_suffix=_EVENTS_SUFFIX
            )
        return self.writers[log]
