"""What the run notebooks call."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from offtarget.errors import OfftargetError
from offtarget.hacking.experiment import Experiment
from offtarget.hacking.layout import Run
from offtarget.hacking.profiles import HackingSettings
from offtarget.parameters import read_parameters
from offtarget.records import files

RUN_PATHS = ("checkpoint", "start", "direction")


def experiment_from(namespace: Mapping[str, Any]) -> Experiment:
    return Experiment(**read_parameters(namespace, ("profile", "out"), HackingSettings.names()))


def run_from(namespace: Mapping[str, Any]) -> Path:
    own = ("arm", "seed", *RUN_PATHS)
    values = read_parameters(namespace, (*own, "profile", "out"), HackingSettings.names())
    if "arm" not in values or "seed" not in values:
        raise OfftargetError("arm and seed must both have a value")
    run = Run(**{name: values.pop(name) for name in own if name in values})
    return Experiment(**values).run(**vars(run))


def table(folder: Path, name: str) -> pd.DataFrame:
    return pd.DataFrame(files.read_lines(folder / "tables" / f"{name}.jsonl"))
