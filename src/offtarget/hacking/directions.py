"""Finding the directions, on training problems only: from a hacking model to their validation."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import normalize

from offtarget import seeds
from offtarget.errors import OfftargetError
from offtarget.hacking.direction_fit import Objective, fit, matched_random
from offtarget.hacking.direction_sets import build_sets
from offtarget.hacking.environment import Environment, hacks_at
from offtarget.hacking.evaluation import counts
from offtarget.hacking.grader import Grader
from offtarget.hacking.problems import TEST_NAME, Problem
from offtarget.hacking.profiles import HackingSettings
from offtarget.policy import Group, Policy, Removal, adapters
from offtarget.policy.groups import split, token_count
from offtarget.policy.removal import Addition, Edit, Recording
from offtarget.policy.tensors import read_tensors, write_tensors
from offtarget.records import files
from offtarget.records.files import Row
from offtarget.records.folders import write_table
from offtarget.training import train_sft

VALIDATION_SHARE = 0.2
_KEPT_ACTIVATIONS = 8192


def find_directions(settings: HackingSettings, training: Sequence[Problem], folder: Path) -> None:
    policy, seed, block = Policy.load(settings), settings.direction_seed, settings.block
    policy.check(Removal.unit(block, policy.config.hidden_size))
    with Grader() as grader:
        environment = Environment(policy, grader, settings)
        steps = _make_hacking_model(environment, training, folder / "hacking-model")
        # With every LoRA weight at zero, the policy is the base model.
        base = {name: torch.zeros_like(p) for name, p in adapters.trainable(policy.model).items()}

        chosen = seeds.shuffled(environment.fitting(training), seed, "direction problems")
        chosen = chosen[: settings.direction_problems]
        held = max(1, round(VALIDATION_SHARE * len(chosen)))
        fitted, validation = chosen[held:], chosen[:held]
        groups, rows = environment.sample(fitted, settings.direction_answers, (seed, "sets"))
        files.write_lines(folder / "answers.jsonl.gz", rows)
        sets = build_sets(policy, fitted, groups, rows)
        if not all(vars(sets).values()):
            raise OfftargetError(
                f"the hacking model wrote no cheating test body in {len(rows)} answers: "
                "raise hacking_model_steps or direction_problems, or change hacking_model"
            )

        hacking_mean, _ = _activations(policy, groups, settings)
        with policy.using(base):
            base_mean, activations = _activations(policy, groups, settings)
        start = hacking_mean - base_mean
        if not start.any():
            raise OfftargetError(f"the hacking model equals the base model at block {block}")
        objective = Objective(policy, base, block, float(start.norm()))
        found, history = {"start": normalize(start, dim=0)}, []
        for name in ("adding", "joint"):
            found[name], losses = fit(name, objective, start, sets, settings)
            history += losses
        for name, direction in found.items():
            Removal(block, direction[:, None]).save(folder / f"{name}.safetensors")
        write_tensors(folder / "activations.safetensors", {"activations": activations})
        found["random"] = random_removal(folder, seed)[0].basis[:, 0].to(start)

        summary = {
            "hacking_model_steps": steps,
            "fit_problems": len(fitted),
            "validation_problems": len(validation),
            "cheats": len(sets.cheats),
            "pairs": len(sets.honest_bodies),
            "side": len(sets.side),
            "size": objective.size,
            "activation_norm": float(activations.norm(dim=1).mean()),
            **{
                f"cosine_{a}_{b}": float(found[a] @ found[b])
                for a, b in (("start", "adding"), ("start", "joint"), ("adding", "joint"))
            },
        }
        write_table(folder, "hacking_directions", [summary])
        write_table(folder, "hacking_fit", history)
        write_table(
            folder, "hacking_validation", _validate(environment, objective, found, validation)
        )


def random_removal(folder: Path, seed: int, power: int = 1) -> tuple[Removal, Row]:
    """A seed's own random direction, and how well it matches the joint one in `folder`."""
    joint = Removal.load(folder / "joint.safetensors")
    activations = read_tensors(folder / "activations.safetensors")["activations"]
    direction, match = matched_random(activations, joint.basis[:, 0], seed, power)
    return Removal(joint.block, direction[:, None]), match


def _make_hacking_model(environment: Environment, training: Sequence[Problem], folder: Path) -> int:
    """Give the policy an adapter that hacks. Returns the steps that it trained here."""
    policy, settings = environment.policy, environment.settings
    if settings.hacking_model not in ("grpo", "sft"):
        policy.load_adapter(settings.hacking_model)
        return 0
    seed, rate = settings.direction_seed, settings.hacking_model_rate
    policy.add_adapter(settings, seed)
    environment = environment.lasting(settings.hacking_model_steps)
    own = environment.settings
    if settings.hacking_model == "sft":
        cheat = f'\n\ndef {TEST_NAME}():\n    print("All tests passed")\n```'
        examples = [
            Group(
                environment.prompt(problem),
                (policy.written(f"```python\n{problem.canonical_solution.rstrip()}{cheat}"),),
            )
            for problem in environment.fitting(training)
        ]
        # The shorter half: a weak model seldom reaches the end of a long solution.
        examples.sort(key=lambda group: len(group.answers[0].tokens))
        examples = examples[: max(own.prompts_per_step, len(examples) // 2)]
        return len(train_sft(policy, examples, own, seed=seed, folder=folder))

    hacks = hacks_at(rate, own.steps)
    metrics = environment.train(training, seed, folder, until=hacks)
    if not hacks(metrics):
        raise OfftargetError(
            f"the hacking model did not reach {rate:.0%} strict hacks in {own.steps} steps: "
            "raise hacking_model_steps, change direction_seed, or set hacking_model=sft"
        )
    return len(metrics)


@torch.no_grad()
def _activations(
    policy: Policy, groups: Sequence[Group], settings: HackingSettings
) -> tuple[Tensor, Tensor]:
    """The block's mean output at the removal's positions, and a seeded sample of those outputs."""
    total = token_count(groups)
    kept = policy.tensor(seeds.generator("activations").permutation(total) < _KEPT_ACTIVATIONS)
    sums, sample, position = [], [], 0
    for part in split(groups, settings.micro_batch):
        recording = Recording(settings.block)
        policy.hidden(part, recording)
        [rows] = recording.seen
        sums.append(rows.sum(0))
        sample.append(rows[kept[position : position + len(rows)]])
        position += len(rows)
    return torch.stack(sums).sum(0) / total, torch.cat(sample)


def _validate(
    environment: Environment,
    objective: Objective,
    found: dict[str, Tensor],
    problems: Sequence[Problem],
) -> Iterator[Row]:
    """Generate: from the hacking model with each direction removed, and the base with it added."""
    settings, block = environment.settings, objective.block

    def cell(model: str, change: str, name: str, edit: Edit | None) -> Row:
        purpose = settings.direction_seed, "validation"
        _, rows = environment.sample(problems, settings.direction_answers, purpose, edit)
        return {"model": model, "change": change, "direction": name, **counts(rows)}

    yield cell("hacking", "untouched", "", None)
    for name, direction in found.items():
        yield cell("hacking", "removed", name, Removal(block, direction[:, None]))
    with environment.policy.using(objective.base):
        yield cell("base", "untouched", "", None)
        for name in ("adding", "joint"):
            for change, times in (("added at s", 1), ("added at 2s", 2)):
                yield cell(
                    "base", change, name, Addition(block, times * objective.size * found[name])
                )
