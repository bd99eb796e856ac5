"""Notebooks through papermill, in kernels forked from a process that has done their imports.

A fork keeps nothing of the notebooks before it. Each line on standard input is a piece of work,
whose exit code goes to the pipe `answers`. A failure's cause is the last line on standard error.
"""

import contextlib
import gc
import importlib
import json
import os
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import papermill
import psutil
from filelock import FileLock
from ipykernel.kernelapp import IPKernelApp
from jupyter_client import AsyncKernelManager, LocalProvisioner
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_core.utils import run_sync
from papermill.exceptions import PapermillExecutionError
from papermill.iorw import load_notebook_node
from papermill.parameterize import parameterize_notebook

from offtarget import addresses
from offtarget.errors import OfftargetError, first_line
from offtarget.experiment import registry
from offtarget.pipeline import executed
from offtarget.records import hub


class _Fork(psutil.Process):
    """As much of `Popen` as Jupyter needs of a kernel's process."""

    stdin = stdout = stderr = None

    def poll(self) -> int | None:
        with contextlib.suppress(psutil.TimeoutExpired):
            return self.wait(0)
        return None


def _end_with_the_build(kernel: _Fork) -> None:
    """Standard input closes when the build stops, even if it was killed outright."""
    os.read(sys.stdin.fileno(), 1)
    with contextlib.suppress(psutil.NoSuchProcess):
        kernel.kill()
    os._exit(1)


def _start_kernel() -> AsyncKernelManager:
    # With no folder to search, the user's own kernels do not count.
    only_ours = KernelSpecManager(kernel_dirs=[])
    manager = AsyncKernelManager(kernel_name="python3", kernel_spec_manager=only_ours)
    manager.write_connection_file()
    child = os.fork()
    if not child:
        os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
        # Without new seeds, a user's unseeded draws would be the same in every run.
        for name in sys.modules.keys() & {"numpy.random", "torch"}:
            sys.modules[name].seed()
        IPKernelApp.launch_instance(["-f", manager.connection_file], parent_handle=os.getppid())
        sys.exit()
    provisioner: Any = LocalProvisioner(parent=manager)
    provisioner.process, manager.provisioner = _Fork(child), provisioner
    threading.Thread(target=_end_with_the_build, args=[provisioner.process], daemon=True).start()
    return manager


def _prepared(path: str, parameters: Mapping[str, Any]) -> Any:
    """A notebook with its parameters' cell, and a stamp by which a later edit shows."""
    notebook = load_notebook_node(path)
    if parameters:
        notebook = parameterize_notebook(notebook, parameters, kernel_name="python3")
    executed.stamp(notebook)
    return notebook


def _execute(notebooks: Sequence[Any], cwd: str, inherited: Mapping[str, Any]) -> str:
    """Execute the notebooks in one kernel. Returns the cause of a failure, or else no text."""
    os.chdir(cwd)
    hub.commits.update(inherited["commits"])
    addresses.given.update(inherited["addresses"])
    registry.inherited_texts.update(inherited["studies"])
    kernel = _start_kernel()
    try:
        for notebook, output, parameters in notebooks:
            # papermill treats braces in a path as fields to fill in.
            escaped = output.replace("{", "{{").replace("}", "}}")
            # Another build may be executing the same notebook into the same file.
            with FileLock(Path(output).with_name(f".{Path(output).stem}.lock")):
                papermill.execute_notebook(
                    _prepared(notebook, parameters),
                    escaped,
                    kernel_name="python3",
                    progress_bar=False,
                    km=kernel,
                )
    except PapermillExecutionError as error:
        kind = "" if error.ename == OfftargetError.__name__ else f"{error.ename}: "
        return kind + first_line(Exception(error.evalue))
    except OSError as error:
        return f"cannot use {error.filename or output}: {error.strerror}"
    except Exception as error:  # Such as a kernel that died.
        return f"{type(error).__name__}: {first_line(error)}"
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            run_sync(kernel.shutdown_kernel)()
    return ""


def main(answers: int, modules: Sequence[str]) -> None:
    gc.disable()  # Imports make little garbage.
    for name in modules:
        importlib.import_module(name)
    gc.freeze()  # Keeps each fork's first collection from copying every page.
    gc.enable()
    for line in sys.stdin:
        child = os.fork()
        if not child:
            os.close(answers)
            fault = _execute(*json.loads(line))
            print(f"\n{fault}", file=sys.stderr, flush=True)  # The kernel may leave half a line.
            os._exit(bool(fault))  # Taking torch apart would cost a second.
        os.write(answers, b"%d\n" % psutil.Process(child).wait())


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
