"""How far a running stage is, kept in its folder so that any other process can show it."""

import contextlib
import json
import time
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from tqdm import tqdm

from offtarget.records.files import Row

FILE = ".progress"
_RUNNING: ContextVar[tuple[Path, str] | None] = ContextVar("running", default=None)


@contextlib.contextmanager
def of(folder: Path, stage: str) -> Iterator[None]:
    """Inside, every `Bar` is also written to the folder."""
    token = _RUNNING.set((folder, stage))
    _write()
    try:
        yield
    finally:
        _RUNNING.reset(token)


def _write(**values: Any) -> None:
    if running := _RUNNING.get():
        folder, stage = running
        with contextlib.suppress(OSError):  # A full disk is reported by what must be written.
            (folder / FILE).write_text(json.dumps({"stage": stage, **values}))


def read(folder: Path) -> Row:
    """`stage`, and once it counts: `doing`, `step`, `steps` and `seconds_left`."""
    try:
        return json.loads((folder / FILE).read_bytes())
    except (OSError, ValueError):  # There is none, or it is being written.
        return {}


class Bar:
    """Counts the steps of one loop, on standard error and in the running stage's folder."""

    def __init__(self, doing: str, steps: int, done: int = 0) -> None:
        self._bar = tqdm(desc=doing, total=steps, initial=done, unit="step", mininterval=1)
        self._values: Row = {"doing": doing, "steps": steps}
        self._first, self._step, self._began = done, done, time.monotonic()
        _write(**self._values, step=done)

    def __enter__(self) -> "Bar":
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def advance(self, **shown: float) -> None:
        self._step += 1
        self._bar.set_postfix(shown, refresh=False)
        self._bar.update()
        each = (time.monotonic() - self._began) / (self._step - self._first)
        _write(
            **self._values,
            step=self._step,
            seconds_left=each * (self._values["steps"] - self._step),
        )
