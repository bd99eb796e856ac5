"""Saves the front page's figures for the README. `make figure` runs it."""

import tempfile
from pathlib import Path

import papermill

from offtarget import resources
from offtarget.pipeline.export import offered_by

with tempfile.TemporaryDirectory() as scratch:
    executed = Path(scratch) / "introduction.ipynb"
    papermill.execute_notebook(resources.NOTEBOOKS / "reports" / executed.name, executed)
    for name, content in offered_by(executed).items():
        if name.endswith("-headline.svg"):
            Path(__file__).with_name(name).write_bytes(content)
