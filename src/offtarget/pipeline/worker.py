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
from jupyter_client.kernelspec import KernelSpecManager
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
    # With no folder to search, python3 is this interpreter, whatever kernels the user has.
    own = KernelSpecManager(kernel_dirs=[])
    # Starting a kernel and importing takes longer than most chapters do, so they share one.
    kernel = AsyncKernelManager(kernel_name="python3", kernel_spec_manager=own)
    try:
        for notebook, output, parameters in json.loads(requests):
            # papermill treats braces in a path as fields to fill in.
            paths = [path.replace("{", "{{").replace("}", "}}") for path in (notebook, output)]
            # Another build may be executing the same notebook into the same file.
            with FileLock(Path(output).with_name(f".{Path(output).stem}.lock")):
                papermill.execute_notebook(
                    *paths, parameters, kernel_name="python3", progress_bar=False, km=kernel
                )
    except PapermillExecutionError as error:
        kind = "" if error.ename == OfftargetError.__name__ else f"{error.ename}: "
        sys.exit(kind + first_line(Exception(error.evalue)))
    except OSError as error:
        sys.exit(f"cannot use {error.filename or output}: {error.strerror}")
    finally:
        if kernel.has_kernel:
            run_sync(kernel.shutdown_kernel)()


if __name__ == "__main__":
    main(sys.argv[1])
