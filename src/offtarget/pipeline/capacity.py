"""Where a build runs on this machine, and how many of its notebooks at a time.

The number at a time never changes a result. The device does, by rounding, so it is a setting.
"""

import contextlib
import dataclasses

from offtarget import machine, memory, resources
from offtarget.errors import OfftargetError
from offtarget.experiment import runs
from offtarget.pipeline.planning import Asked, Plan
from offtarget.pipeline.runners import Local
from offtarget.records import files, references
from offtarget.records.files import Row
from offtarget.settings import MINIATURE, Settings

# What a build changes when it takes a GPU that nobody asked for.
ON_A_GPU = {"device": "cuda"}
_MINIATURE_CONFIG = {
    "hidden_size": 64,
    "num_hidden_layers": 4,
    "intermediate_size": 192,
    "vocab_size": 600,
}
# Of the host's memory, a run takes so much for its libraries, and so many times its weights.
_HOST_MEMORY = {"cpu": (0.75 * memory.GIB, 4), "cuda": (2.5 * memory.GIB, 1)}


def plan_here(asked: Asked) -> tuple[Plan, str]:
    """The plan, moved to this machine's GPU if it can be, and the reason if it stays on the CPU."""
    plan = Plan.of(asked)
    every = _settings(plan)
    if any(settings.device == "cuda" for settings in every):
        return plan, ""
    cards = tuple(machine.gpus())
    if not cards:
        return plan, "no NVIDIA GPU was found"
    if "device" in asked.changes or "device" in asked.grid:
        return plan, "device=cpu leaves the GPU unused"
    if any(settings.model == MINIATURE or settings.sampler == "vllm" for settings in every):
        return plan, "a miniature or vLLM takes the GPU only with --set device=cuda"
    if not machine.free_gpu_bytes(cards):
        return plan, "torch cannot use the GPU, and --set device=cuda says why"
    return Plan.of(dataclasses.replace(asked, changes={**ON_A_GPU, **asked.changes})), ""


def check_device(plan: Plan) -> None:
    wants_gpu = any(settings.device == "cuda" for settings in _settings(plan))
    if wants_gpu and not (machine.gpus() or machine.has_amd_gpu()):
        raise OfftargetError(
            "device is cuda and this machine has no GPU: set device=cpu, or give --scheduler"
        )


def this_machine(plan: Plan, slots: int | None = None) -> Local:
    """As many notebooks at a time as `slots`, or as cores, memory and the GPUs have room for."""
    every = _settings(plan)
    fitting = min(map(_room_on_the_host, every))
    on_gpu = [settings for settings in every if settings.device == "cuda"]
    if not on_gpu:
        return Local(slots or max(1, fitting))
    cards = tuple(machine.gpus())
    run_bytes = max(memory.run_bytes(model_config(each) or {}, each) for each in on_gpu)
    free = dict(zip(cards, machine.free_gpu_bytes(cards), strict=False))
    room = {card: max(1, free.get(card, 0) // run_bytes) for card in cards}
    # Every card gets a run before any gets a second.
    places = [
        card for turn in range(max(room.values(), default=0)) for card in cards if turn < room[card]
    ]
    return Local(slots or max(1, len(cards), min(fitting, len(places))), places)


def announcement(plan: Plan, runner: Local, reason: str) -> str:
    """A build's first line. `reason` is that of `plan_here`."""
    count = len(set(runner.gpus[: runner.slots]))
    device = f"{count} GPUs" if count > 1 else "the GPU"
    if all(settings.device == "cpu" for settings in _settings(plan)):
        device = f"the CPU ({reason})"
    built = " and ".join(dict.fromkeys(runs.title(point.experiment) for point in plan.points))
    return f"Building {built} on {device}, {runner.slots} at a time."


def model_config(settings: Settings) -> Row | None:
    """The model's `config.json`, if it can be had. Its weights are not fetched."""
    if settings.model == MINIATURE:
        return _MINIATURE_CONFIG
    path = resources.MODELS / f"{settings.model.rpartition('/')[2].lower()}.json"
    with contextlib.suppress(OfftargetError):
        if not path.exists():
            path = references.config_folder(settings.model, settings.revision) / "config.json"
        config = files.read_json(path)
        return config if isinstance(config, dict) else None
    return None


def _settings(plan: Plan) -> list[Settings]:
    return [point.experiment.settings for point in plan.points]


def _room_on_the_host(settings: Settings) -> int:
    libraries, copies = _HOST_MEMORY[settings.device]
    weights = memory.Shape.of(model_config(settings) or {}).weights
    run_bytes = libraries + copies * weights * (2 if settings.dtype == "bfloat16" else 4)
    return min(machine.cores() // settings.threads, int(machine.free_host_bytes() // run_bytes))
