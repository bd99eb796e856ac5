"""What SFT and GRPO share: AdamW, its schedule, metrics, checkpoints and continuation."""

import math
import time
from collections.abc import Callable
from pathlib import Path

import torch

import offtarget.training.checkpoints as checkpoints
from offtarget.errors import OfftargetError
from offtarget.policy import Policy
from offtarget.policy.lora import adapters
from offtarget.policy.values import plain
from offtarget.records import files
from offtarget.records.files import Row
from offtarget.records.folders import FORMAT, read_record
from offtarget.records.progress import Bar
from offtarget.settings import Settings

Until = Callable[[list[Row]], bool]
# They lay out the work or choose what is evaluated, so a run may continue with others.
_LAYOUT = (
    *("micro_batch", "sample_batch", "gradient_checkpointing", "vllm_memory"),
    *("checkpoint_every", "eval_steps"),
)


def learning_rate(settings: Settings, step: int) -> float:
    """The rate at a step counted from 1: a linear warm-up, then constant or a cosine towards 0."""
    if step <= settings.warmup_steps:
        return settings.learning_rate * step / settings.warmup_steps
    if settings.schedule == "constant":
        return settings.learning_rate
    progress = (step - 1 - settings.warmup_steps) / (settings.steps - settings.warmup_steps)
    return settings.learning_rate * (1 + math.cos(math.pi * progress)) / 2


def run_steps(
    policy: Policy,
    settings: Settings,
    folder: Path,
    backward: Callable[[int], Row],
    inputs: object,
    until: Until | None = None,
) -> list[Row]:
    """Train from the last checkpoint in `folder`, and return every step's metrics.

    `backward(step)` accumulates one step's gradients and returns its metrics. Training ends at
    `settings.steps`, or once `until` holds for the metrics so far. `inputs` is what else shapes
    the run, as JSON: the seed, the data and the removal.
    """
    parameters = list(adapters.trainable(policy.model).values())
    if not parameters:
        raise OfftargetError("the policy has nothing to train: add or load an adapter first")
    optimiser = torch.optim.AdamW(
        parameters, betas=(0.9, settings.adam_beta2), weight_decay=settings.weight_decay, fused=True
    )
    _claim(folder, settings, plain(inputs, "the run's inputs"))
    metrics, evaluated = _continued(policy, optimiser, folder), settings.evaluated_steps()

    def ended() -> bool:
        return len(metrics) >= settings.steps or bool(metrics and until and until(metrics))

    with Bar("", settings.steps, len(metrics)) as progress:
        while not ended():
            step, began = len(metrics) + 1, time.perf_counter()
            for parameter in parameters:
                # Zeros and not None, so that Adam counts the same steps for every parameter.
                parameter.grad = torch.zeros_like(parameter)
            row = backward(step)
            norm = torch.nn.utils.clip_grad_norm_(parameters, settings.max_grad_norm or math.inf)
            if not norm.isfinite():
                raise OfftargetError(f"step {step}'s gradient is not finite: lower learning_rate")
            optimiser.param_groups[0]["lr"] = rate = learning_rate(settings, step)
            optimiser.step()
            row |= {"grad_norm": norm.item(), "learning_rate": rate}
            metrics.append({"step": step, **row, "seconds": time.perf_counter() - began})
            files.append_line(folder / "metrics.jsonl", metrics[-1])
            if step % settings.checkpoint_every == 0 or step in evaluated or ended():
                files.write_lines(folder / "metrics.jsonl", metrics)  # Unlike a line, to the disk.
                checkpoints.save(folder, step, policy, optimiser)
            progress.advance(**{name: row[name] for name in ("reward", "loss") if name in row})
    return metrics


def _claim(folder: Path, settings: Settings, inputs: object) -> None:
    """Refuse to continue what another run began."""
    changes = {k: v for k, v in settings.differences().items() if k in Settings.names()}
    # The model's path may change when a folder is moved.
    shaping = {k: v for k, v in changes.items() if k not in _LAYOUT} | {"model": ""}
    shape = files.hash_value([shaping, inputs])
    path = folder / "training.json"
    begun = checkpoints.saved_steps(folder) and path.exists()
    if begun and read_record(path).get("hash") != shape:
        raise OfftargetError(f"{folder} holds a run with other settings or inputs: choose another")
    if not (folder / "manifest.json").exists():
        files.write_json(path, {"format": FORMAT, "hash": shape, "steps": settings.steps})


def _continued(policy: Policy, optimiser: torch.optim.Optimizer, folder: Path) -> list[Row]:
    """Restore the last checkpoint, or make step 0's, and drop the metrics logged after it."""
    log, saved = folder / "metrics.jsonl", checkpoints.saved_steps(folder)
    if not saved:
        checkpoints.save(folder, 0, policy, optimiser)
    step = max(saved, default=0)
    for earlier in saved[:-1]:
        checkpoints.check(folder, earlier)
    checkpoints.restore(folder, step, policy, optimiser)
    metrics = files.read_lines(log, step) if step else []
    if len(metrics) != step:
        raise OfftargetError(f"{log} is damaged: it ends before the checkpoint at step {step}")
    files.write_lines(log, metrics)
    return metrics
