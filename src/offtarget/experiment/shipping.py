"""The starts and directions in `data/starts/`, which spare a build their training.

Each folder's `recipe.json` holds all that made it, and only a task with that recipe takes it.
"""

import shutil
from pathlib import Path

from offtarget import resources
from offtarget.experiment import registry
from offtarget.experiment.tasks import Task
from offtarget.identity import digest
from offtarget.records import files
from offtarget.records.files import Row
from offtarget.records.folders import FORMAT, read_record

RECIPE = "recipe.json"


def recipe(task: Task) -> Row:
    """The identities of a shared folder's stages, without what differs between machines."""
    left_out, stages = ["model", *task.settings.names("rounding")], {}
    for stage in task.stages:
        identity, earlier = task.identity(stage), task.after(stage)
        settings = {k: v for k, v in identity["settings"].items() if k not in left_out}
        after = {k: v for k, v in identity["after"].items() if earlier[k] is not task}
        stages[stage.name] = identity | {"settings": settings, "after": after}
    return {"weights": files.hash_folder(task.model, ["*.safetensors"]), "stages": stages}


def folder_of(task: Task) -> Path:
    return resources.STARTS / task.study.name / task.kind


def shipped(task: Task) -> Path | None:
    """The package's folder for this task, if the task would make that again."""
    path = folder_of(task) / RECIPE
    if task.run or not (task.settings.shipped and path.exists()):
        return None
    return path.parent if digest(read_record(path)["recipe"]) == digest(recipe(task)) else None


def expected(task: Task) -> bool:
    """Whether a task is set up as the shipped one was. Unlike `shipped`, it needs no inputs."""
    if task.run or not (task.settings.shipped and (folder_of(task) / RECIPE).exists()):
        return False
    study = registry.find(task.study.name)
    usual = study.profiles[study.usual_profile]
    usual = usual.updated({name: getattr(task.settings, name) for name in usual.names("rounding")})
    return task.plan == Task(study, usual, task.home, task.kind).plan


def ship(task: Task) -> None:
    """Put a finished folder's last stage and tables into the package's data."""
    source, target = task.folder.path, folder_of(task)
    shutil.rmtree(target, ignore_errors=True)
    for pattern in (*task.stages[-1].files, "tables/*"):
        for path in source.glob(pattern):
            files.write_bytes(target / path.relative_to(source), path.read_bytes())
    write_recipe(task)


def write_recipe(task: Task) -> None:
    files.write_json(folder_of(task) / RECIPE, {"format": FORMAT, "recipe": recipe(task)})
