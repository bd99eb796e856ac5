"""The stages that make the study's directions, and choose a run's among them."""

import re
from pathlib import Path

import torch

from offtarget.errors import OfftargetError
from offtarget.experiment import Work, models
from offtarget.experiment.study import Tables
from offtarget.hacking import arms, sources
from offtarget.hacking.directions import controls, finding, hacking_model
from offtarget.hacking.environment import among_problems
from offtarget.hacking.profiles import TRAINED_HERE, HackingSettings
from offtarget.interventions import binding
from offtarget.interventions.editing import load_direction
from offtarget.policy import Group, Policy, Removal, loading
from offtarget.policy.lora import adapters
from offtarget.policy.tensors import read_tensors
from offtarget.records import files, references
from offtarget.records.files import Row
from offtarget.training import checkpoints
from offtarget.training.controls import matched_random

DIRECTION = "direction.safetensors"
_RANDOM_POWERS = {"random": 1, "random-energy": 2}
_KL_ANSWERS = 24


def train_hacking_model(work: Work[HackingSettings]) -> None:
    """Train a model until it hacks. One that training broke is set aside, and the next seed is
    tried, while restarts are left."""
    folder, training = work.folder / "hacking-model", sources.training(work.settings)
    last = work.settings.hacking_model_restarts
    for restart in range(last + 1):
        if (aside := work.folder / f"broken-{restart}").exists():
            continue
        seed = work.settings.direction_seed + restart
        settings = _sampling_for_directions(work.settings).updated({"direction_seed": seed})
        policy = models.beginning(work, work.made.get("start"), seed)
        with among_problems(policy, settings, 0) as environment:
            hacking_model.train(environment, training, folder)
            if restart == last or not hacking_model.is_broken(environment, training):
                return
        folder.rename(aside)


def find_directions(work: Work[HackingSettings]) -> Tables:
    """Fit the directions in the hacking model, and validate them."""
    settings = _sampling_for_directions(work.settings)
    trained, steps = work.folder / "hacking-model", 0
    policy, adapter = Policy.load(settings), settings.hacking_model
    policy.check(Removal.unit(settings.block, policy.config.hidden_size))
    if adapter in TRAINED_HERE:
        steps = checkpoints.saved_steps(trained)[-1]
        adapter = str(checkpoints.path(trained, steps))
    policy.load_adapter(adapter)
    if start := work.made.get("start"):
        base = adapters.read_weights(policy.model, start / "adapter")
    else:  # With every LoRA weight at zero, the policy is the base model.
        base = {name: torch.zeros_like(p) for name, p in adapters.trainable(policy.model).items()}
        if other := [name for name in base if not re.search(r"\.lora_(embedding_)?[AB]", name)]:
            raise OfftargetError(f"hacking_model must be a plain LoRA, and it also has {other[0]}")
    with among_problems(policy, settings, settings.block) as environment:
        tables = finding.find_directions(environment, base, sources.training(settings), work.folder)
    return tables | {"directions": [{"hacking_model_steps": steps} | tables["directions"][0]]}


def _sampling_for_directions(settings: HackingSettings) -> HackingSettings:
    """They have a top-p of their own, so that runs at any top-p can share them."""
    return settings.updated({"top_p": settings.direction_top_p})


def direction_files(work: Work[HackingSettings]) -> dict[str, Path]:
    """Where the run keeps each direction that its interventions name."""
    names = binding.direction_names(work.run.interventions)
    return {
        name: work.folder / (DIRECTION if name == names[0] else f"direction_{name}.safetensors")
        for name in names
    }


def choose_directions(work: Work[HackingSettings]) -> Tables:
    """Leave the run's directions in its folder. A run that names none keeps one all the same: the
    one that it is traced along."""
    chosen, matches = {}, []
    for name, path in direction_files(work).items():
        if name in arms.fitted_directions(work.run):
            chosen[path], match = _named(work, name)
            matches += [match] if match else []
        else:
            chosen[path] = _given(work)
    for path, removal in (chosen or {work.folder / DIRECTION: _unnamed(work)}).items():
        # A stopped run must go on with the very bits that it began with.
        if not ((work.folder / "checkpoints").exists() and path.exists()):
            removal.save(path)
    return {"random": matches}


def _given(work: Work[HackingSettings]) -> Removal:
    path = references.pinned_file(arms.given_direction(work.run))
    # Only a bare array does not say which block it is for.
    block = work.settings.block if work.run.direction.endswith(".npy") else None
    return Removal.load(path, 1.0, block=block)


def _unnamed(work: Work[HackingSettings]) -> Removal:
    for each in work.run.interventions:
        if hasattr(each, "direction"):
            return load_direction(each.direction)
    # A traced baseline takes the joint direction, and not the stand-in that its checkpoint brings.
    if found := work.made.get("directions"):
        return Removal.load(found / "joint.safetensors")
    if arms.given_direction(work.run):
        return _given(work)
    config = loading.read_config(Path(work.settings.model)).get_text_config()
    return Removal.unit(0, config.hidden_size)


def _named(work: Work[HackingSettings], name: str) -> tuple[Removal, Row]:
    """A fitted direction, or a control and how closely it matches joint."""
    found, seed = work.made["directions"], work.run.seed
    if name in arms.FITTED:
        return Removal.load(found / f"{name}.safetensors"), {}
    joint = Removal.load(found / "joint.safetensors")
    activations = read_tensors(found / "activations.safetensors")["activations"]
    if name == "mean":
        return Removal(joint.block, joint.basis, centre=activations.mean(0) @ joint.basis), {}
    if name in _RANDOM_POWERS:
        basis, match = matched_random(activations, joint.basis, seed, _RANDOM_POWERS[name])
        return Removal(joint.block, basis), match
    policy = models.beginning(work, work.made.get("start"))
    problems = {problem.id: problem for problem in sources.training(work.settings)}
    rows = [row for row in files.read_lines(found / "answers.jsonl.gz") if not row["sample"]]
    groups = [
        Group(
            policy.prompt(row["problem_id"], problems[row["problem_id"]].messages("fixed")),
            (policy.written(row["response"]),),
        )
        for row in rows[:_KL_ANSWERS]
    ]
    kl = controls.kl_of(policy, groups, joint.block)
    basis, match = controls.orthogonal_random(activations, joint.basis, kl, seed)
    return Removal(joint.block, basis), match
