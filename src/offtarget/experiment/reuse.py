"""Three ways to fill a folder without the work: from a sibling, a shorter run, or the package."""

import logging
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from offtarget import resources
from offtarget.experiment.study import Stage
from offtarget.experiment.tasks import Task
from offtarget.records import files, manifests
from offtarget.records.files import Row
from offtarget.records.folders import FORMAT, listing, read_record

RECIPE = "recipe.json"
# They change a result by rounding alone, so ours serves on any machine.
_ROUNDING = ("model", "device", "dtype", "fast_path", "threads", "sampler", "shipped")
log = logging.getLogger(__name__)


def record_of(folder: Path, stage: Stage, key: str) -> Path:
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
        if task.run and stage.trains and "steps" in task.reads(stage):
            wanted = (
                s for s in task.settings.evaluated_steps() if s > max((0, *task.settings.extend))
            )
            if lacking := [s for s in wanted if not (donor / f"checkpoints/step_{s}").is_dir()]:
                log.warning("%s kept no checkpoint of step %d", donor.name, lacking[0])
                continue
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).unlink(missing_ok=True)
            _link(donor / name, folder / name)
        files.write_bytes(record_of(folder, stage, key), record.read_bytes())
        return True
    return False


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


def recipe(task: Task) -> Row:
    """All that makes a shared folder what it is, on any machine."""
    stages = {}
    for stage in task.stages:
        identity = task.identity(stage)
        settings = {k: v for k, v in identity["settings"].items() if k not in _ROUNDING}
        after = {k: v for k, v in identity["after"].items() if task.after(stage)[k] is not task}
        stages[stage.name] = identity | {"settings": settings, "after": after}
    return {"weights": files.hash_folder(task.model, ["*.safetensors"]), "stages": stages}


def shipped_folder(task: Task) -> Path:
    return resources.STARTS / task.study.name / task.kind


def shipped(task: Task) -> Path | None:
    """Our own folder for this task, if its values would make that again."""
    path = shipped_folder(task) / RECIPE
    if task.run or not (task.settings.shipped and path.exists()):
        return None
    same = files.hash_value(read_record(path)["recipe"]) == files.hash_value(recipe(task))
    return path.parent if same else None


def ship(task: Task) -> None:
    """Put a finished folder's last stage and tables into the package's data."""
    source, target = task.folder.path, shipped_folder(task)
    shutil.rmtree(target, ignore_errors=True)
    for pattern in (*task.stages[-1].files, "tables/*"):
        for path in source.glob(pattern):
            files.write_bytes(target / path.relative_to(source), path.read_bytes())
    files.write_json(target / RECIPE, {"format": FORMAT, "recipe": recipe(task)})
