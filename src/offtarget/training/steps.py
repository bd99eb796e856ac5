"""What SFT and GRPO share: AdamW, its schedule, metrics, checkpoints and continuation."""

import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

import offtarget.training.checkpoints as checkpoints
from offtarget.errors import OfftargetError
from offtarget.policy import Policy
from offtarget.policy.lora import adapters
from offtarget.records import files
from offtarget.records.files import Row
from offtarget.records.progress import Bar
from offtarget.settings import Settings
from offtarget.training.resuming import claimed

Until = Callable[[list[Row]], bool]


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
    inputs: Mapping[str, object],
    until: Until | None = None,
    score: object = None,
) -> list[Row]:
    """Train from the last checkpoint in `folder`, and return every step's metrics.

    `backward(step)` accumulates one step's gradients and returns its metrics. Training ends at
    `settings.steps`, or once `until` holds for the metrics so far. `inputs` names what else
    shapes the run, such as its seed and data. Those and `score` must be as when the run began.
    """
    parameters = list(adapters.trainable(policy.model).values())
    if not parameters:
        raise OfftargetError("the policy has nothing to train: add or load an adapter first")
    optimiser = torch.optim.AdamW(
        parameters, betas=(0.9, settings.adam_beta2), weight_decay=settings.weight_decay, fused=True
    )
    with claimed(folder, policy, settings, inputs, score):
        return _train(policy, settings, folder, backward, optimiser, until)


def _train(
    policy: Policy,
    settings: Settings,
    folder: Path,
    backward: Callable[[int], Row],
    optimiser: torch.optim.Optimizer,
    until: Until | None,
) -> list[Row]:
    metrics, parameters = _continued(policy, optimiser, folder), optimiser.param_groups[0]["params"]
    # These steps get a checkpoint, which changes nothing that is trained.
    evaluated = settings.unrestricted().evaluated_steps()

    def ended() -> bool:
        return len(metrics) >= settings.steps or bool(metrics and until and until(metrics))

    with Bar("", settings.steps, len(metrics)) as progress:
        while not ended():
            step, began = len(metrics) + 1, time.perf_counter()
            optimiser.zero_grad()
            row = backward(step)
            for parameter in parameters:
                if parameter.grad is None:  # Adam must count the same steps for every parameter.
                    parameter.grad = torch.zeros_like(parameter)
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
