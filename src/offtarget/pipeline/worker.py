"""One notebook through papermill. A failure's cause is the last line on standard error."""

import contextlib
import json
import os
import sys
import threading
from pathlib import Path

import papermill
import psutil
from filelock import FileLock
from papermill.exceptions import PapermillExecutionError

from offtarget.errors import OfftargetError, first_line


def _end_with_the_build() -> None:
    """Standard input closes when the build stops, even if it was killed outright."""
    os.read(sys.stdin.fileno(), 1)
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
    os._exit(1)


def main(request: str) -> None:
    threading.Thread(target=_end_with_the_build, daemon=True).start()
    notebook, output, parameters = json.loads(request)
    try:
        # papermill treats braces in a path as fields to fill in.
        paths = [path.replace("{", "{{").replace("}", "}}") for path in (notebook, output)]
        # Another build may be executing the same notebook into the same file.
        with FileLock(Path(output).with_name(f".{Path(output).stem}.lock")):
            papermill.execute_notebook(*paths, parameters, progress_bar=False)
    except PapermillExecutionError as error:
        kind = "" if error.ename == OfftargetError.__name__ else f"{error.ename}: "
        sys.exit(kind + first_line(Exception(error.evalue)))
    except OSError as error:
        sys.exit(f"cannot write {output}: {error.strerror}")


if __name__ == "__main__":
    main(sys.argv[1])
