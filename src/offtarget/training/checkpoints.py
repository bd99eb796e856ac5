"""Checkpoints: `checkpoints/step_<N>/` holds the weights, and the newest also Adam's state."""

import shutil
from pathlib import Path

import torch

from offtarget.errors import OfftargetError
from offtarget.policy import Policy, adapters
from offtarget.policy.tensors import check_tensors, read_tensors, write_tensors
from offtarget.records import files

OPTIMISER = "optimiser.safetensors"
_MOMENTS = ("exp_avg", "exp_avg_sq")
_RESUMABLE = 2


def path(folder: Path, step: int) -> Path:
    return folder / "checkpoints" / f"step_{step}"


def saved_steps(folder: Path) -> list[int]:
    names = (entry.name.removeprefix("step_") for entry in folder.glob("checkpoints/step_*"))
    return sorted(int(name) for name in names if name.isdigit())


def save(folder: Path, step: int, policy: Policy, optimiser: torch.optim.Optimizer) -> None:
    final = path(folder, step)
    partial = final.with_name(final.name + files.PARTIAL)
    shutil.rmtree(partial, ignore_errors=True)
    policy.save_adapter(partial)
    if step:
        moments = {
            f"{name}.{moment}": optimiser.state[parameter][moment]
            for name, parameter in adapters.trainable(policy.model).items()
            for moment in _MOMENTS
        }
        write_tensors(partial / OPTIMISER, moments)
    partial.rename(final)
    for earlier in saved_steps(folder)[:-_RESUMABLE]:
        (path(folder, earlier) / OPTIMISER).unlink(missing_ok=True)


def restore(folder: Path, step: int, policy: Policy, optimiser: torch.optim.Optimizer) -> None:
    source = path(folder, step) / OPTIMISER
    adapters.load_weights(policy.model, source.parent)
    if not step:
        return
    if not source.exists():
        raise OfftargetError(
            f"{source.parent} holds no optimiser state, so its run cannot continue: "
            "give it as `start` to train on with a fresh optimiser"
        )
    parameters, moments = adapters.trainable(policy.model), read_tensors(source)
    wanted = {f"{name}.{m}": value for name, value in parameters.items() for m in _MOMENTS}
    check_tensors(moments, wanted, source)
    for name, parameter in parameters.items():
        state = {moment: moments[f"{name}.{moment}"].to(parameter).clone() for moment in _MOMENTS}
        optimiser.state[parameter] = state | {"step": torch.tensor(float(step))}
