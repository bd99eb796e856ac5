"""Saves the front page's figures for the README. `make figure` runs it."""

import tempfile
from pathlib import Path

import papermill

from offtarget import resources
from offtarget.pipeline.export import offered_by

with tempfile.TemporaryDirectory() as scratch:
    executed = Path(scratch) / "introduction.ipynb"
    papermill.execute_notebook(resources.NOTEBOOKS / "reports" / executed.name, executed)
    for offer in offered_by(executed):
        Path(__file__).with_name(f"{offer.name}.svg").write_bytes(offer.files["svg"])
