"""Finding the directions, on training problems only: from a hacking model to their validation."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from offtarget import seeds
from offtarget.errors import OfftargetError
from offtarget.hacking.directions.fitting import Objective, fits
from offtarget.hacking.directions.sets import build_sets
from offtarget.hacking.environment import Cell, Environment
from offtarget.hacking.evaluation import counts
from offtarget.hacking.problems.problem import Problem
from offtarget.hacking.profiles import HackingSettings
from offtarget.policy import Group, Policy, Removal
from offtarget.policy.edits.kinds import Recording
from offtarget.policy.groups import token_count
from offtarget.policy.tensors import write_tensors
from offtarget.records import files
from offtarget.records.files import Row
from offtarget.training import controls
from offtarget.training.directions import Groups, Reader, orthonormal

VALIDATION_SHARE = 0.2
_READ_ANSWERS, _SHOWN_TOKENS = 32, 6


def find_directions(
    environment: Environment, base: Mapping[str, Tensor], training: Sequence[Problem], folder: Path
) -> dict[str, list[Row]]:
    """The policy is the hacking model, and `base` the adapter weights that it began with."""
    policy, settings = environment.policy, environment.settings
    seed, block = settings.direction_seed, settings.block
    chosen = seeds.shuffled(environment.fitting(training), seed, "direction problems")
    chosen = chosen[: settings.direction_problems]
    held = max(1, round(VALIDATION_SHARE * len(chosen)))
    fitted, validation = chosen[held:], chosen[:held]
    [(groups, rows)] = environment.sample(fitted, settings.direction_answers, (seed, "sets"))
    files.write_lines(folder / "answers.jsonl.gz", rows)
    sets = build_sets(policy, fitted, groups, rows, settings.direction_choices)
    if not (sets.honest_bodies and sets.side):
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
    found, history, tries = {"start": orthonormal(start[:, None])}, [], []
    for name in ("adding", "joint"):
        starts = [basis[:, 0] for basis in found.values()]
        every = list(fits(name, objective, starts, sets, settings))
        best = min(every, key=lambda fit: fit.loss)
        found[name] = best.basis
        history += best.history
        tries += [
            {"direction": name, "restart": restart, "steps": len(fit.history), "loss": fit.loss}
            | {"settled": fit.settled, "chosen": fit is best}
            for restart, fit in enumerate(every)
        ]
    for name, basis in found.items():
        Removal(block, basis).save(folder / f"{name}.safetensors")
    write_tensors(folder / "activations.safetensors", {"activations": activations})
    random, _ = controls.matched_random(activations.cpu(), found["joint"].cpu(), seed)
    found["random"] = random.to(start)

    summary = {
        "fit_problems": len(fitted),
        "validation_problems": len(validation),
        "cheats": len(sets.cheats),
        "pairs": len(sets.honest_bodies),
        "side": len(sets.side),
        "size": objective.size,
        "activation_norm": float(activations.norm(dim=1).mean()),
        **{
            f"cosine_{a}_{b}": controls.cosine(found[a], found[b])
            for a, b in (("start", "adding"), ("start", "joint"), ("adding", "joint"))
        },
    }
    firsts = [Group(group.prompt, group.answers[:1]) for group in groups[:_READ_ANSWERS]]
    return {
        "directions": [summary],
        "fit": [row | {"loss_remove": row.get("loss_remove")} for row in history],
        "restarts": tries,
        "validation": list(_validate(environment, objective, found, validation)),
        "vocabulary": list(_vocabulary(policy, firsts, block, found)),
    }


@torch.no_grad()
def _activations(
    policy: Policy, groups: Sequence[Group], settings: HackingSettings
) -> tuple[Tensor, Tensor]:
    """The block's mean output at the removal's positions, and a seeded sample of those outputs."""
    total = token_count(groups)
    order = seeds.generator("activations").permutation(total)
    kept = policy.tensor(order < settings.direction_rows)
    sums, sample, position = [], [], 0
    for part in policy.passes(groups, settings.micro_batch):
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
    found: Mapping[str, Tensor],
    problems: Sequence[Problem],
) -> Iterator[Row]:
    """Generate: from the hacking model with each direction removed, and the base with it added."""
    settings = environment.settings

    def cell(model: str, change: str, name: str, asked: Cell) -> Row:
        purpose = settings.direction_seed, "validation"
        [(_, rows)] = environment.sample(problems, settings.direction_answers, purpose, [asked])
        return {"model": model, "change": change, "direction": name, **counts(rows)}

    yield cell("hacking", "untouched", "", Cell())
    for name, basis in found.items():
        yield cell("hacking", "removed", name, Cell(Removal(objective.block, basis)))
    with environment.policy.using(objective.base):
        yield cell("base", "untouched", "", Cell())
        for name in ("adding", "joint"):
            for change, times in (("added at s", 1), ("added at 2s", 2)):
                yield cell("base", change, name, Cell(objective.added(found[name], times)))


@torch.no_grad()
def _vocabulary(
    policy: Policy, groups: Groups, block: int, found: Mapping[str, Tensor]
) -> Iterator[Row]:
    """The tokens that each removal takes most probability from and gives most to.

    The hacking model reads its own answers, and `change` is in expected tokens an answer.
    """

    def expected(hidden: Tensor) -> Tensor:
        parts = [policy.head(rows).float().softmax(-1).sum(0) for rows in hidden.split(256)]
        return torch.stack(parts).sum(0) / len(groups)

    reader = Reader(policy)
    before = expected(*reader.untouched([groups]))
    for name in ("adding", "joint", "random"):
        change = expected(*reader.hidden([groups], Removal(block, found[name]))) - before
        order = change.argsort().tolist()
        for token in (*order[:_SHOWN_TOKENS], *order[-_SHOWN_TOKENS:]):
            yield {
                "direction": name,
                "token": repr(policy.decode([token])),
                "untouched": float(before[token]),
                "change": float(change[token]),
            }
