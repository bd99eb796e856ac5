"""Checkpoints: `checkpoints/step_<N>/` holds the weights, and the newest also Adam's state."""

import shutil
from pathlib import Path

import torch

from offtarget.errors import OfftargetError
from offtarget.policy import Policy
from offtarget.policy.lora import adapters
from offtarget.policy.tensors import check_tensors, read_tensors, write_tensors
from offtarget.records import files
from offtarget.settings import Settings

OPTIMISER, HASHES = "optimiser.safetensors", "sha256.json"
_MOMENTS = ("exp_avg", "exp_avg_sq")
_RESUMABLE = 2


def path(folder: Path, step: int) -> Path:
    return folder / "checkpoints" / f"step_{step}"


def saved_steps(folder: Path) -> list[int]:
    names = (entry.name.removeprefix("step_") for entry in folder.glob("checkpoints/step_*"))
    return sorted(int(name) for name in names if name.isdigit())


def evaluated(folder: Path, settings: Settings) -> list[int]:
    """The steps to evaluate. An extended run has, of its first steps, only those that the shorter
    run saved, and a run that stopped early ends at its last."""
    saved, inherited = saved_steps(folder), max(settings.extend, default=0)
    steps = [step for step in settings.evaluated_steps() if step > inherited or step in saved]
    return [*(step for step in steps if step < saved[-1]), saved[-1]]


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
    hashes = {each.name: files.hash_file(each) for each in sorted(partial.iterdir())}
    files.write_json(partial / HASHES, hashes)
    partial.rename(final)
    _drop_old_states(folder)


def _drop_old_states(folder: Path) -> None:
    for earlier in saved_steps(folder)[:-_RESUMABLE]:
        (path(folder, earlier) / OPTIMISER).unlink(missing_ok=True)


def load(folder: Path, step: int, policy: Policy) -> None:
    """Give the policy a step's weights."""
    check(folder, step)
    adapters.load_weights(policy.model, path(folder, step))


def check(folder: Path, step: int) -> None:
    source = path(folder, step)
    if not source.is_dir():
        raise OfftargetError(f"{source} is missing: restore it, or delete {folder} to train again")
    try:
        hashes = files.read_json(source / HASHES)
        found = {each.name: files.hash_file(each) for each in source.iterdir()}
        # An older checkpoint gives up its optimiser state.
        found.setdefault(OPTIMISER, hashes.get(OPTIMISER))
        damaged = [name for name in hashes if found.get(name) != hashes[name]]
    except (OfftargetError, AttributeError):
        damaged = [HASHES]
    if damaged:
        fix = (
            f"delete {source}, and the same command continues from the checkpoint before it"
            if saved_steps(folder)[-1:] == [step]
            else f"restore it, or delete {folder} to train it again"
        )
        raise OfftargetError(f"{source / damaged[0]} is damaged: {fix}")


def restore(folder: Path, step: int, policy: Policy, optimiser: torch.optim.Optimizer) -> None:
    source = path(folder, step) / OPTIMISER
    load(folder, step, policy)
    _drop_old_states(folder)
    if not step:
        return
    if not source.exists():
        before = [path(folder, earlier) / OPTIMISER for earlier in saved_steps(folder)[-2:-1]]
        fix = ""
        if any(map(Path.exists, before)):
            fix = "delete it to continue from the checkpoint before it, or "
        raise OfftargetError(
            f"{source.parent} holds no optimiser state, so its run cannot continue: "
            f"{fix}give it as `start` to train on with a fresh optimiser"
        )
    parameters, moments = adapters.trainable(policy.model), read_tensors(source)
    wanted = {f"{name}.{m}": value for name, value in parameters.items() for m in _MOMENTS}
    check_tensors(moments, wanted, source)
    for name, parameter in parameters.items():
        state = {moment: moments[f"{name}.{moment}"].to(parameter).clone() for moment in _MOMENTS}
        # The fused optimiser counts its steps on the parameter's device.
        state["step"] = torch.tensor(float(step), device=parameter.device)
        optimiser.state[parameter] = state
