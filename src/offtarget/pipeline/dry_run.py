"""`offtarget build --dry-run`: what a build would download, train and reuse, and at what cost."""

from collections.abc import Iterator, Sequence

from tqdm import tqdm

from offtarget import memory
from offtarget.experiment import keys, runs, shipping
from offtarget.experiment.study import Stage
from offtarget.experiment.tasks import Task
from offtarget.pipeline.capacity import model_config
from offtarget.pipeline.execute import Job
from offtarget.pipeline.planning import Plan
from offtarget.records import references
from offtarget.settings import MINIATURE

# Seconds a token, from the benchmarks and the profiles' runs: a floor, and a part for each weight.
_SAMPLED = {"cpu": (1.2e-4, 2.5e-11), "cuda": (3e-5, 1.3e-14)}
_TRAINED = {"cpu": (1.2e-4, 3.5e-11), "cuda": (3e-5, 1.5e-14)}
_STARTING_SECONDS, _BYTES_A_TOKEN = 12, 2
_COPY = ("copy", "from the package", ())


def describe(plan: Plan, slots: int) -> Iterator[str]:
    """A line for each download and notebook. It reads small JSON files, and no weights or data."""
    needs = {job: _needs(job) for job in plan.jobs}
    sizes = {need: references.missing_bytes(*need) for each in needs.values() for need in each}
    for need, size in sizes.items():
        if size == 0:
            need.fetch()  # Nothing to download may also mean that there is no such thing.
        else:
            amount = tqdm.format_sizeof(size, "B") if size else "size unknown"
            at = f"@{need.revision}" if need.revision else ""
            yield f"{'download':<10}{need.reference}{at}  ({amount})"

    # A result is named by its inputs' content, so it can be looked for only once they are all here.
    finished: set[Job] = set()
    to_do: dict[str, tuple[Task, Stage]] = {}
    notebooks = 0
    for job in plan.jobs:
        has_inputs = all(sizes[need] == 0 for need in needs[job]) and finished.issuperset(job.after)
        if has_inputs:
            job.experiment.check(job.task.run if job.task else None)
            if job.task is None or job.task.done:
                finished.add(job)
        if job.task:
            verb, note, stages = _work(job.task, has_inputs)
            to_do |= {job.task.key(s, by_content=False): (job.task, s) for s in stages}
            notebooks += 1 if stages else 0
        else:
            verb, note = job.experiment.study.afterwards_if if job.after else "check", ""
        yield f"{verb:<10}{job.title}  {note.strip()}".rstrip()
    downloads = sum(size or 0 for size in sizes.values())
    yield f"{'estimate':<10}{_estimate(list(to_do.values()), notebooks, downloads, slots)}"


def _needs(job: Job) -> list[keys.Need]:
    given = runs.needs(job.task.run) if job.task and job.task.run else []
    return [*keys.sources(job.experiment.settings).values(), *given]


def _work(task: Task, has_inputs: bool) -> tuple[str, str, Sequence[Stage]]:
    """What a build would do about a task, a note on that, and the stages that it would make."""
    run, verb = task.run, "train"
    if run and not run.trains:
        verb = "load" if run.checkpoint else "evaluate"
    note = f"from {run.adapter}" if run and run.adapter else ""
    if not has_inputs and task.kind != MINIATURE:  # A miniature is made from no download.
        return _COPY if shipping.expected(task) else (verb, note, task.stages)
    if task.folder.path.exists():
        if task.done:
            return "reuse", str(task.folder.path), []
        verb, note = "continue", str(task.folder.path)
    elif shipping.shipped(task):
        return _COPY
    reused = [stage for stage in task.stages if _is_stored(task, stage)]
    stages = [stage for stage in task.stages if stage not in reused]
    if reused and stages:
        note += f" (reuses {', '.join(stage.name for stage in reused)})"
        if verb == "train" and not any(stage.trains for stage in stages):
            verb = "evaluate"
    return verb, note, stages


def _is_stored(task: Task, stage: Stage) -> bool:
    return any(task.home.glob(f"{task.name}-*/stages/{stage.name}-{task.key(stage)}.json"))


def _estimate(
    stages: Sequence[tuple[Task, Stage]], notebooks: int, downloads: int, slots: int
) -> str:
    seconds, disk = float(notebooks * _STARTING_SECONDS), float(downloads)
    for task, stage in stages:
        config = model_config(task.settings)
        if config is None:
            return "the model's size is unknown"
        stage_seconds, stage_bytes = _cost(task, stage, memory.Shape.of(config))
        seconds, disk = seconds + stage_seconds, disk + stage_bytes
    hours = seconds / 3600
    time = f"{hours:.2g} hours of work ({hours / slots:.2g} with {slots} at a time)"
    return f"roughly {time} and {tqdm.format_sizeof(disk, 'B')} of disk"


def _cost(task: Task, stage: Stage, shape: memory.Shape) -> tuple[float, float]:
    """A stage's seconds, and its bytes of disk."""
    settings = task.settings
    # Answers to real problems average about a third of their room, and short ones more of it.
    length = max(min(0.6 * settings.max_answer_tokens, 460), settings.think_budget)
    sampled, trained = (answers * length for answers in stage.answers(settings))
    seconds = 0.0
    for tokens, rates in ((sampled, _SAMPLED), (trained, _TRAINED)):
        floor, per_weight = rates[settings.device]
        seconds += tokens * (floor + per_weight * shape.weights)
    disk = sampled * _BYTES_A_TOKEN
    if stage.trains:
        lora = settings.lora_rank * shape.blocks * (10 * shape.width + 3 * shape.inner)
        values = shape.weights if stage.name == MINIATURE else lora
        midway = settings.steps // settings.checkpoint_every if "steps" in task.reads(stage) else 0
        # Beside those: the first and the last, the result, and two moments each for the last two.
        disk += 4 * values * (midway + 7)
    return seconds, disk
