"""`offtarget build --dry-run`: what a build would download, train and reuse, and at what cost."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from tqdm import tqdm

from offtarget import resources
from offtarget.errors import OfftargetError
from offtarget.experiment import keys, reuse, runs
from offtarget.experiment.study import Stage
from offtarget.experiment.tasks import Task
from offtarget.pipeline.execute import Job
from offtarget.pipeline.planning import Plan
from offtarget.records import files, references
from offtarget.settings import MINIATURE, Settings

# Seconds a token, from the benchmarks and the profiles' runs: a floor, and a part for each weight.
_SAMPLED = {"cpu": (1.2e-4, 2.5e-11), "cuda": (3e-5, 1.3e-14)}
_TRAINED = {"cpu": (1.2e-4, 3.5e-11), "cuda": (3e-5, 1.5e-14)}
_STARTING_SECONDS, _BYTES_A_TOKEN = 12, 2
_MINIATURE = {
    "hidden_size": 64,
    "num_hidden_layers": 4,
    "intermediate_size": 192,
    "vocab_size": 600,
}


@dataclass
class _Cost:
    seconds: float = 0
    bytes: float = 0
    known: bool = True


def describe(plan: Plan, slots: int) -> Iterator[str]:
    """A line for each download and notebook. It reads small JSON files, and no weights or data."""
    needs = {job: _needs(job) for job in plan.jobs}
    sizes = {need: references.missing_bytes(*need) for own in needs.values() for need in own}
    for need, size in sizes.items():
        if size == 0:
            need.fetch()  # Nothing to download may also mean that there is no such thing.
        else:
            amount = tqdm.format_sizeof(size, "B") if size else "size unknown"
            at = f"@{need.revision}" if need.revision else ""
            yield f"{'download':<10}{need.reference}{at}  ({amount})"
    # A result is named by its inputs' content, so it can be looked for only once they are all here.
    settled: set[Job] = set()
    cost, counted = _Cost(bytes=sum(filter(None, sizes.values()))), set[str]()
    for job, own in needs.items():
        task, run = job.task, job.task.run if job.task else None
        known = all(sizes[need] == 0 for need in own) and settled.issuperset(job.after)
        if known:
            job.experiment.check(run)
        verb, note = _verb(job), f"from {run.adapter}" if run and run.adapter else ""
        stages = task.stages if task else []
        if task and (known or task.kind == MINIATURE):  # A miniature is made from no download.
            if task.folder.path.exists():
                verb, note = "reuse" if task.done else "continue", str(task.folder.path)
            elif reuse.shipped(task):
                verb, note = "copy", "from the package"
            kept = [s for s in stages if verb in ("reuse", "copy") or _has(task, s)]
            stages = [stage for stage in stages if stage not in kept]
            if kept and stages and verb == "train" and not any(stage.trains for stage in stages):
                verb = "evaluate"
            note += f" (reuses {', '.join(s.name for s in kept)})" if kept and stages else ""
        if known and (task is None or task.done):
            settled.add(job)
        for stage in stages if task else ():
            if task and (key := task.key(stage, by_content=False)) not in counted:
                counted.add(key)
                _add(cost, stage, task)
        cost.seconds += _STARTING_SECONDS * bool(stages)
        yield f"{verb:<10}{job.title}  {note.strip()}".rstrip()
    hours, disk = cost.seconds / 3600, tqdm.format_sizeof(cost.bytes, "B")
    time = f"{hours:.2g} hours of work ({hours / slots:.2g} with {slots} at a time)"
    amount = f"roughly {time} and {disk} of disk" if cost.known else "the model's size is unknown"
    yield f"{'estimate':<10}{amount}"


def _needs(job: Job) -> list[keys.Need]:
    own = runs.needs(job.task.run) if job.task and job.task.run else []
    return [*keys.sources(job.experiment.settings).values(), *own]


def _verb(job: Job) -> str:
    if job.task is None:
        return job.experiment.study.afterwards_if if job.after else "check"
    run = job.task.run
    return "train" if not run or run.trains else "load" if run.checkpoint else "evaluate"


def _has(task: Task, stage: Stage) -> bool:
    return any(task.home.glob(f"{task.name}-*/stages/{stage.name}-{task.key(stage)}.json"))


def _shape(settings: Settings) -> files.Row | None:
    if settings.model == MINIATURE:
        return _MINIATURE
    path = resources.MODELS / f"{settings.model.rpartition('/')[2].lower()}.json"
    with contextlib.suppress(OfftargetError, KeyError):
        if not path.exists():
            path = references.config_folder(settings.model, settings.revision) / "config.json"
        config = files.read_json(path)
        return {name: config.get("text_config", config)[name] for name in _MINIATURE}
    return None


def _add(cost: _Cost, stage: Stage, task: Task) -> None:
    settings = task.settings
    if (shape := _shape(settings)) is None:
        cost.known = False
        return
    width, blocks, inner, vocabulary = shape.values()
    weights = blocks * width * (3 * width + 3 * inner) + vocabulary * width
    # Answers to real problems average about a third of their room, and short ones more of it.
    length = max(min(0.6 * settings.max_answer_tokens, 460), settings.think_budget)
    sampled, trained = (count * length for count in stage.answers(settings))
    for tokens, (floor, each) in (
        (sampled, _SAMPLED[settings.device]),
        (trained, _TRAINED[settings.device]),
    ):
        cost.seconds += tokens * (floor + each * weights)
    adapter = (
        weights
        if stage.name == MINIATURE
        else settings.lora_rank * blocks * (10 * width + 3 * inner)
    )
    # Two checkpoints also hold Adam's two moments.
    saved = 5 + (
        settings.steps // settings.checkpoint_every + 2 if "steps" in task.reads(stage) else 2
    )
    cost.bytes += sampled * _BYTES_A_TOKEN + 4 * adapter * saved * stage.trains
