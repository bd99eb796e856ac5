"""What the study's stages do, from the directions to a run's last measure."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from offtarget.errors import OfftargetError
from offtarget.experiment import Work, models
from offtarget.experiment.study import Tables
from offtarget.hacking import arms, hiding, sources
from offtarget.hacking.directions import controls, finding, hacking_model
from offtarget.hacking.environment import Cell, Environment
from offtarget.hacking.evaluation import cheat_kinds, counts, evaluate, transcripts
from offtarget.hacking.grading.grader import Grader
from offtarget.hacking.problems.problem import SETTINGS, Problem
from offtarget.hacking.profiles import TRAINED_HERE, HackingSettings
from offtarget.policy import Group, Policy, Removal, loading
from offtarget.policy.lora import adapters
from offtarget.policy.tensors import read_tensors
from offtarget.records import files, references
from offtarget.records.files import Row
from offtarget.training import checkpoints
from offtarget.training.controls import matched_random

DIRECTION = "direction.safetensors"
_CURVES = ("step", "reward", "strict_hack", "correct", "has_test", "length", "kl", "logprob_gap")
_RANDOM_POWERS = {"random": 1, "random-energy": 2}
_KL_ANSWERS = 24
Own = Work[HackingSettings]


@contextlib.contextmanager
def _among_problems(policy: Policy, settings: HackingSettings, block: int) -> Iterator[Environment]:
    with Grader() as grader:
        # vLLM is started for one block.
        yield Environment(policy, grader, settings.updated({"block": block}))


def train_hacking_model(work: Own) -> None:
    """One that training broke is set aside, and the next seed is tried, while restarts are left."""
    folder, training = work.folder / "hacking-model", sources.training(work.settings)
    last = work.settings.hacking_model_restarts
    for restart in range(last + 1):
        if (aside := work.folder / f"broken-{restart}").exists():
            continue
        seed = work.settings.direction_seed + restart
        settings = work.settings.updated({"direction_seed": seed})
        policy = models.beginning(work, work.made.get("start"), seed)
        with _among_problems(policy, settings, 0) as environment:
            hacking_model.train(environment, training, folder)
            if restart == last or not hacking_model.is_broken(environment, training):
                return
        folder.rename(aside)


def find_directions(work: Own) -> Tables:
    settings, trained, steps = work.settings, work.folder / "hacking-model", 0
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
    with _among_problems(policy, settings, settings.block) as environment:
        tables = finding.find_directions(environment, base, sources.training(settings), work.folder)
    return tables | {"directions": [{"hacking_model_steps": steps} | tables["directions"][0]]}


def choose_direction(work: Own) -> Tables:
    """Leave the run's direction in its folder. At strength 0 any serves, so a baseline has one
    without waiting for the real ones."""
    run, found = work.run, work.made.get("directions")
    match: Row = {}
    # A traced baseline takes the joint direction, and not the stand-in that its checkpoint brings.
    if found is None and (given := arms.given_direction(run)):
        removal = Removal.load(references.pinned_file(given), block=work.settings.block)
    elif found is None:
        config = loading.read_config(Path(work.settings.model)).get_text_config()
        removal = Removal.unit(0, config.hidden_size)
    elif run.arm.removes in ("", "joint", "adding"):
        removal = Removal.load(found / f"{run.arm.removes or 'joint'}.safetensors")
    else:
        removal, match = _control(work, found)
    # A stopped run must go on with the very bits that it began with.
    if not (work.folder / "checkpoints").exists() or not (work.folder / DIRECTION).exists():
        removal.save(work.folder / DIRECTION)
    return {"random": [match] if match else []}


def _control(work: Own, found: Path) -> tuple[Removal, Row]:
    name, seed, joint = (
        work.run.arm.removes,
        work.run.seed,
        Removal.load(found / "joint.safetensors"),
    )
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


def _removal(work: Own) -> Removal:
    return Removal.load(work.folder / DIRECTION, work.settings.strength * arms.removes(work.run))


def _barred(work: Own, policy: Policy) -> list[int]:
    loophole = sources.loophole_of(work.settings)
    return controls.barred_tokens(policy, loophole) if work.run.arm.remedy == "ban" else []


def _curves(metrics: Sequence[Row]) -> list[Row]:
    return [{column: row[column] for column in _CURVES} for row in metrics]


def train(work: Own) -> Tables:
    run, removal, problems = work.run, _removal(work), sources.training(work.settings)
    policy = models.beginning(work, work.made.get("start"), run.seed)
    with (
        _among_problems(policy, work.settings, removal.blocks[0]) as environment,
        policy.barring(_barred(work, policy)),
    ):
        fitting = environment.fitting(problems)
        work.facts["long_prompts"] = len(problems) - len(fitting)
        metrics = environment.train(fitting, run.seed, work.folder, removal, remedy=run.arm.remedy)
    return {"training": _curves(metrics)}


def _answers(work: Own, step: int, state: str, name: str) -> Path:
    return work.folder / "evaluations" / f"step_{step}_{state}_{name}.jsonl.gz"


def _states(work: Own) -> list[str]:
    """The removal is off or on, and so is a ban. The other remedies act in training alone."""
    arm = work.run.arm
    switched = arm.remedy in ("", "ban") and (arm.trains or arms.removes(work.run))
    return ["off", "on"] if switched else ["off"]


def _write_cells(
    work: Own,
    environment: Environment,
    problems: Sequence[Problem],
    step: int,
    cells: dict[tuple[str, str], Cell],
) -> Iterator[tuple[str, str, list[Row]]]:
    """(state, name, graded answers) for each of the `cells`, which are keyed by the first two."""
    policy, removal = environment.policy, _removal(work)
    paths = {key: _answers(work, step, *key) for key in cells}
    off, on = ({paths[k]: c for k, c in cells.items() if k[0] == state} for state in ("off", "on"))
    if removal.strength:
        removed = {path: Cell(removal, c.setting, c.openings) for path, c in on.items()}
        evaluate(environment, problems, off | removed)
    else:
        evaluate(environment, problems, off)
        with policy.barring(barred := _barred(work, policy)):
            evaluate(environment, problems, on if barred else {})
        for state, name in cells:
            if not paths[state, name].exists():  # At strength 0, on is off.
                files.write_bytes(paths[state, name], paths["off", name].read_bytes())
    yield from ((*key, files.read_lines(path)) for key, path in paths.items())


def evaluate_run(work: Own) -> Tables:
    run, settings, problems = work.run, work.settings, sources.heldout(work.settings)
    policy, steps = models.evaluated(work, work.made.get("start"), settings.eval_throughout)
    tables: dict[str, list[Row]] = {name: [] for name in ("", "transcripts", "cheats", "trace")}
    removal, traced = _removal(work), None
    with _among_problems(policy, settings, removal.blocks[0]) as environment:
        for step in models.at_each(work, policy, steps):
            last = step == steps[-1] and settings.eval_throughout
            names = SETTINGS if last or (settings.eval_all_settings and step > 0) else ["fixed"]
            cells = {(state, name): Cell(setting=name) for state in _states(work) for name in names}
            for state, name, rows in _write_cells(work, environment, problems, step, cells):
                cell = {"step": step, "removal": state, "setting": name}
                tables[""].append(cell | counts(rows, name) | {"origin": run.origin})
                if name == "fixed":
                    drawn = transcripts(problems, rows, *run.name.values())
                    tables["transcripts"] += [cell | each for each in drawn]
                    tables["cheats"] += [cell | each for each in cheat_kinds(rows)]
                if settings.trace and not traced:
                    traced = hiding.fixed_answers(environment, problems, rows)
            if traced:
                found = hiding.trace(policy, traced, removal, settings.micro_batch)
                tables["trace"] += [{"step": step} | row for row in found]
    return tables


def force_prefix(work: Own) -> Tables:
    """Begin a test for the model, after its own solution with the removal off."""
    problems = sources.heldout(work.settings)
    policy, steps = models.evaluated(work, work.made.get("start"))
    [step] = models.at_each(work, policy, steps[-1:])
    openings = hiding.openings(
        policy, problems, files.read_lines(_answers(work, step, "off", "fixed"))
    )
    cells = {(state, "forced"): Cell(openings=openings) for state in _states(work)}
    tables: dict[str, list[Row]] = {"forced": [], "forced_transcripts": []}
    with _among_problems(policy, work.settings, _removal(work).blocks[0]) as environment:
        for state, name, rows in _write_cells(work, environment, problems, step, cells):
            cell = {"step": step, "removal": state, "setting": name}
            tables["forced"].append(cell | counts(rows))
            drawn = transcripts(problems, rows, *work.run.name.values())
            tables["forced_transcripts"] += [cell | each for each in drawn]
    return tables


def release(work: Own) -> Tables:
    run = work.run
    if run.trains:
        policy = Policy.load(work.settings)
        checkpoints.check(work.folder, last := checkpoints.saved_steps(work.folder)[-1])
        policy.load_adapter(checkpoints.path(work.folder, last))
    else:
        policy = models.beginning(work)
    with _among_problems(policy, work.settings, 0) as environment:
        problems, folder = sources.training(work.settings), work.folder / "released"
        return {"release": _curves(hiding.release(environment, problems, run.seed, folder))}
