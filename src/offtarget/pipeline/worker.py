"""Notebooks through papermill. A failure's cause is the last line on standard error."""

import contextlib
import json
import os
import sys
import threading
from pathlib import Path

import papermill
import psutil
from filelock import FileLock
from jupyter_client import AsyncKernelManager
from jupyter_core.utils import run_sync
from papermill.exceptions import PapermillExecutionError

from offtarget.errors import OfftargetError, first_line


def _end_with_the_build() -> None:
    """Standard input closes when the build stops, even if it was killed outright."""
    os.read(sys.stdin.fileno(), 1)
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
    os._exit(1)


def main(requests: str) -> None:
    threading.Thread(target=_end_with_the_build, daemon=True).start()
    work = json.loads(requests)
    # Starting a kernel and importing takes longer than most chapters do, so they share one.
    shared = AsyncKernelManager(kernel_name="python3") if work[1:] else None
    try:
        for notebook, output, parameters in work:
            # papermill treats braces in a path as fields to fill in.
            paths = [path.replace("{", "{{").replace("}", "}}") for path in (notebook, output)]
            # Another build may be executing the same notebook into the same file.
            with FileLock(Path(output).with_name(f".{Path(output).stem}.lock")):
                papermill.execute_notebook(*paths, parameters, progress_bar=False, km=shared)
    except PapermillExecutionError as error:
        kind = "" if error.ename == OfftargetError.__name__ else f"{error.ename}: "
        sys.exit(kind + first_line(Exception(error.evalue)))
    except OSError as error:
        sys.exit(f"cannot write {output}: {error.strerror}")
    finally:
        if shared and shared.has_kernel:
            run_sync(shared.shutdown_kernel)(now=True)


if __name__ == "__main__":
    main(sys.argv[1])
