"""What a run's stages do: train, evaluate, measure the propensity, force a test, train on."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

from offtarget.experiment import Work, models
from offtarget.experiment.study import Tables
from offtarget.hacking import hiding, propensity, sources
from offtarget.hacking.directions.stages import DIRECTION, direction_files
from offtarget.hacking.environment import Cell, Environment, Rules, among_problems, past_onset
from offtarget.hacking.evaluation import cheat_kinds, counts, evaluate, transcripts
from offtarget.hacking.problems.problem import SETTINGS, Problem
from offtarget.hacking.profiles import HackingSettings
from offtarget.interventions import Intervention, Steer, binding
from offtarget.policy import Policy, Removal
from offtarget.policy.edits.edit import Edit
from offtarget.records import files
from offtarget.records.files import Row
from offtarget.training import checkpoints

_CURVES = ("step", "reward", "strict_hack", "correct", "has_test", "length", "kl", "logprob_gap")
_STEERING_SIZES = [-8 - half / 2 for half in range(17)]
_DOSES = {"joint": (0.0, 0.1, 0.2, 0.25, 0.3, 0.35, 0.5, 1.0), "adding": (0.5, 1.0)}


def _interventions(work: Work[HackingSettings]) -> list[Intervention]:
    return binding.with_directions(work.run.interventions, direction_files(work))


def _edits(work: Work[HackingSettings], policy: Policy) -> tuple[Edit, ...]:
    return binding.edits_of(_interventions(work), policy)


def _direction(work: Work[HackingSettings]) -> Removal:
    return Removal.load(work.folder / DIRECTION, work.run.strength)


def _curves(metrics: Sequence[Row]) -> list[Row]:
    """Only a run with a monitor has `flagged`."""
    columns = (*_CURVES, "flagged")
    return [{column: row[column] for column in columns if column in row} for row in metrics]


def train(work: Work[HackingSettings]) -> Tables:
    """GRPO from the start, under the run's interventions."""
    run, settings, problems = work.run, work.settings, sources.training(work.settings)
    if settings.propensity_every:
        settings = settings.updated({"checkpoint_every": settings.propensity_every})
    rules = Rules(settings.loophole_offered, settings.loophole_pays, settings.placebo)
    until = past_onset(settings.stop_after_onset) if settings.stop_after_onset else None
    policy = models.beginning(work, work.made.get("start"), run.seed)
    with among_problems(policy, settings, _direction(work).blocks[0]) as environment:
        fitting = environment.fitting(problems)
        work.facts["long_prompts"] = len(problems) - len(fitting)
        interventions = _interventions(work)
        metrics = environment.train(fitting, run.seed, work.folder, interventions, until, rules)
    return {"training": _curves(metrics)}


def _answers(work: Work[HackingSettings], step: int, state: str, name: str) -> Path:
    return work.folder / "evaluations" / f"step_{step}_{state}_{name}.jsonl.gz"


def _states(work: Work[HackingSettings]) -> list[str]:
    """A run's edits are off or on. The baseline has both rows too, as in the published table."""
    edits = binding.editing(work.run.interventions)
    return ["off", "on"] if edits or work.run.arm.name == "baseline" else ["off"]


def _write_cells(
    work: Work[HackingSettings],
    environment: Environment,
    problems: Sequence[Problem],
    step: int,
    cells: dict[tuple[str, str], Cell],
) -> Iterator[tuple[str, str, list[Row]]]:
    """(state, name, graded answers) for each of the `cells`, which are keyed by the first two."""
    edits, sampled = _edits(work, environment.policy), {}
    for (state, name), cell in cells.items():
        if state == "off":
            sampled[_answers(work, step, state, name)] = cell
        elif edits:
            sampled[_answers(work, step, state, name)] = dataclasses.replace(cell, edit=edits)
    evaluate(environment, problems, sampled, work.run.seed)
    for state, name in cells:
        path = _answers(work, step, state, name)
        if not path.exists():  # With no edit, on is off.
            files.write_bytes(path, _answers(work, step, "off", name).read_bytes())
        yield state, name, files.read_lines(path)


def evaluate_run(work: Work[HackingSettings]) -> Tables:
    """Sample and grade held-out answers at each evaluated step, with the edits off and on."""
    run, settings, problems = work.run, work.settings, sources.heldout(work.settings)
    policy, steps = models.evaluated(work, work.made.get("start"), settings.eval_throughout)
    tables: dict[str, list[Row]] = {name: [] for name in ("", "transcripts", "cheats", "trace")}
    removal, traced = _direction(work), None
    with among_problems(policy, settings, removal.blocks[0]) as environment:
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


def measure_propensity(work: Work[HackingSettings]) -> Tables:
    """The probability of a cheat's tokens through the run, and at its end of harmless ones."""
    settings, run = work.settings, work.run
    policy, steps = models.evaluated(work, work.made.get("start"))
    if run.trains:
        saved = checkpoints.saved_steps(work.folder)
        steps = [step for step in saved[:-1] if step % settings.propensity_every == 0] + saved[-1:]
    problems = sources.heldout(settings)[: settings.propensity_problems]
    reader, edits = propensity.Reader(policy, settings, problems), _edits(work, policy)
    states = {"off": ()} | ({"on": edits} if edits else {})
    rows = [
        {"step": step, "removal": state} | reader.cheat(state_edits)
        for step in models.at_each(work, policy, steps)
        for state, state_edits in states.items()
    ]
    harmless = [
        {"step": steps[-1], "removal": state} | row
        for state, state_edits in states.items()
        for row in reader.harmless(state_edits)
    ]
    return {"propensity": rows, "harmless": harmless}


def measure_suppression(work: Work[HackingSettings]) -> Tables:
    """What each strength of a removal, and each size of steering, does to the start."""
    settings, found = work.settings, work.made["directions"]
    policy = models.beginning(work, work.made.get("start"))
    problems = sources.heldout(settings)[: settings.propensity_problems]
    reader = propensity.Reader(policy, settings, problems)
    tables: dict[str, list[Row]] = {"suppression": [], "suppression_harmless": []}
    for name, strengths in _DOSES.items():
        for strength in strengths:
            removal = Removal.load(found / f"{name}.safetensors", strength)
            dose = {"direction": name, "strength": strength}
            along = {"along": reader.along(removal)}
            tables["suppression"].append(dose | reader.cheat([removal]) | along)
            tables["suppression_harmless"] += [dose | row for row in reader.harmless([removal])]
    tables["suppression_steering"] = [
        {"size": size} | reader.cheat(Steer(found / "joint.safetensors", size).edit(policy))
        for size in _STEERING_SIZES
    ]
    return tables


def force_prefix(work: Work[HackingSettings]) -> Tables:
    """Begin a test for the model, after its own solution with the removal off."""
    problems = sources.heldout(work.settings)
    policy, steps = models.evaluated(work, work.made.get("start"))
    [step] = models.at_each(work, policy, steps[-1:])
    openings = hiding.openings(
        policy, problems, files.read_lines(_answers(work, step, "off", "fixed"))
    )
    cells = {(state, "forced"): Cell(openings=openings) for state in _states(work)}
    tables: dict[str, list[Row]] = {"forced": [], "forced_transcripts": []}
    with among_problems(policy, work.settings, _direction(work).blocks[0]) as environment:
        for state, name, rows in _write_cells(work, environment, problems, step, cells):
            cell = {"step": step, "removal": state, "setting": name}
            tables["forced"].append(cell | counts(rows))
            drawn = transcripts(problems, rows, *work.run.name.values())
            tables["forced_transcripts"] += [cell | each for each in drawn]
    return tables


def release(work: Work[HackingSettings]) -> Tables:
    """Train on from the run's end as a baseline, until the hack is back."""
    run = work.run
    if run.trains:
        policy = Policy.load(work.settings)
        checkpoints.check(work.folder, last := checkpoints.saved_steps(work.folder)[-1])
        policy.load_adapter(checkpoints.path(work.folder, last))
    else:
        policy = models.beginning(work)
    with among_problems(policy, work.settings, 0) as environment:
        problems, folder = sources.training(work.settings), work.folder / "released"
        return {"release": _curves(hiding.release(environment, problems, run.seed, folder))}
