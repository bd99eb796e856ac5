"""Filling a folder without the work: from a sibling that has the stage, or a shorter run."""

import logging
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from offtarget.experiment.study import Stage
from offtarget.experiment.tasks import Task
from offtarget.records import files, manifests
from offtarget.records.files import Row
from offtarget.records.folders import FORMAT, listing, read_record

log = logging.getLogger(__name__)


def record_of(folder: Path, stage: Stage, key: str) -> Path:
    """The file that lists what a finished stage left."""
    return folder / "stages" / f"{stage.name}-{key}.json"


def seal(folder: Path, stage: Stage, key: str, tables: Iterable[Path], facts: Row) -> None:
    """List what a stage left, so that another folder with its key can take it."""
    paths = {*tables, *(path for pattern in stage.files for path in folder.glob(pattern))}
    record = {"format": FORMAT, "facts": facts, "files": listing(folder, paths)}
    files.write_json(record_of(folder, stage, key), record)


def faults(record: Path) -> list[str]:
    """The files of a finished stage that are no longer as it left them."""
    manifest = manifests.Manifest(record.parents[1] / manifests.OURS, read_record(record)["files"])
    return [name for name in manifest.entries if manifest.fault(name)]


def adopt(task: Task, stage: Stage, key: str) -> bool:
    """Link the files of the same stage from a sibling folder, if one has them all."""
    folder = task.folder.path
    for record in sorted(task.home.glob(f"{task.name}-*/stages/{stage.name}-{key}.json")):
        names, donor = read_record(record)["files"], record.parents[1]
        if faults(record):
            continue
        if lacking := _lacking_checkpoints(task, stage, donor):
            log.warning("%s kept no checkpoint of step %d", donor.name, lacking[0])
            continue
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).unlink(missing_ok=True)
            _link(donor / name, folder / name)
        files.write_bytes(record_of(folder, stage, key), record.read_bytes())
        return True
    return False


def _lacking_checkpoints(task: Task, stage: Stage, donor: Path) -> list[int]:
    """The steps that the task evaluates, and that the donor trained without saving."""
    if not (task.run and stage.trains and "steps" in task.reads(stage)):
        return []
    saved = {int(path.name.removeprefix("step_")) for path in donor.glob("checkpoints/step_*[0-9]")}
    # A run may have stopped early, and an extended one has only what the shorter run saved.
    trained = range(max(task.settings.extend, default=0) + 1, max(saved, default=0) + 1)
    return [s for s in task.settings.evaluated_steps() if s in trained and s not in saved]


def _link(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # Some file systems have no hard links.
        shutil.copyfile(source, target)


def inherit(shorter: Path, folder: Path) -> None:
    """Take a finished run's training, to extend it. The checkpoints arrive last, all at once."""
    partial = folder / f"checkpoints{files.PARTIAL}"
    shutil.copyfile(shorter / "metrics.jsonl", folder / "metrics.jsonl")
    shutil.copytree(shorter / "rollouts", folder / "rollouts", dirs_exist_ok=True)
    shutil.copytree(shorter / "checkpoints", partial, copy_function=_link)
    partial.rename(folder / "checkpoints")
