"""A start: the adapter, made by SFT, that every run of a study trains on from."""

from collections.abc import Callable, Sequence
from pathlib import Path

from offtarget.policy import Group, Policy
from offtarget.policy.lora import adapters
from offtarget.policy.tensors import read_tensors, write_tensors
from offtarget.settings import Settings
from offtarget.training.sft import train_sft


def schedule(settings: Settings, steps: int, batch: int, learning_rate: float) -> Settings:
    return settings.updated(
        {
            "steps": steps,
            "prompts_per_step": batch,
            "learning_rate": learning_rate,
            "schedule": "cosine",
            "warmup_steps": steps // 20,
            "max_grad_norm": 1.0,
            "checkpoint_every": 100,
            "eval_steps": (),
            "extend": (),
        }
    )


def teach(
    settings: Settings,
    examples: Callable[[Policy], Sequence[Group]],
    seed: int,
    folder: Path,
    halved: bool,
) -> None:
    """Leave the start in `folder/adapter`, `halved` to fp16 if it is to be small enough to ship."""
    policy = Policy.load(settings)
    policy.add_adapter(settings, seed)
    train_sft(policy, examples(policy), settings, seed=seed, folder=folder / "sft")
    policy.save_adapter(folder / "adapter")
    if halved:
        path = folder / "adapter" / adapters.WEIGHTS
        write_tensors(path, {name: each.half() for name, each in read_tensors(path).items()})
