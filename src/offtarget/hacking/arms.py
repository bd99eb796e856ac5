"""One run: an arm's removal, its training or loading, and its evaluation."""

from collections.abc import Sequence
from pathlib import Path

from offtarget.hacking import hiding
from offtarget.hacking.directions import random_removal
from offtarget.hacking.environment import Environment
from offtarget.hacking.evaluation import counts, evaluate, transcripts
from offtarget.hacking.grader import Grader
from offtarget.hacking.layout import Run
from offtarget.hacking.problems import SETTINGS, Problem
from offtarget.hacking.profiles import REMEDIES, HackingSettings
from offtarget.policy import Policy, Removal
from offtarget.records import files, references
from offtarget.records.files import Row
from offtarget.records.folders import write_table
from offtarget.training import checkpoints

_CURVES = ("step", "reward", "strict_hack", "correct", "has_test", "length", "kl", "logprob_gap")
_RANDOM_POWERS = {"random": 1, "random-energy": 2}


def run_arm(
    run: Run,
    settings: HackingSettings,
    training: Sequence[Problem],
    heldout: Sequence[Problem],
    directions: Path | None,
    folder: Path,
) -> None:
    policy = Policy.load(settings)
    removal = _removal(run, policy, settings, directions, folder)
    if run.adapter:
        policy.load_adapter(run.adapter)
    else:
        policy.add_adapter(settings, run.seed)

    with Grader() as grader:
        environment = Environment(policy, grader, settings.updated({"block": removal.block}))
        if run.checkpoint:
            steps = [run.loaded_step]
        else:
            metrics = environment.train(training, run.seed, folder, removal, arm=run.arm)
            steps = [0, *checkpoints.evaluated(folder, settings)]
            write_table(folder, "hacking_training", _curves(run, metrics))
        _evaluate(run, environment, heldout, removal, steps, folder)
        if settings.release_steps:
            metrics = hiding.release(environment, training, run.seed, folder / "released")
            write_table(folder, "hacking_release", _curves(run, metrics))


def _curves(run: Run, metrics: Sequence[Row]) -> list[Row]:
    return [run.name | {column: row[column] for column in _CURVES} for row in metrics]


def _removal(
    run: Run, policy: Policy, settings: HackingSettings, directions: Path | None, folder: Path
) -> Removal:
    if run.removed and directions is None:
        removal = Removal.load(references.pinned_file(run.removed))
    elif directions is None:
        # At strength 0 any direction serves, so a baseline need not wait for the real ones.
        removal = Removal.unit(settings.block, policy.config.hidden_size)
    elif run.arm in _RANDOM_POWERS:
        removal, match = random_removal(directions, run.seed, _RANDOM_POWERS[run.arm])
        write_table(folder, "hacking_random", [run.name | match])
    else:
        removal = Removal.load(directions / f"{run.arm if run.removes else 'joint'}.safetensors")
    removal.strength = settings.strength
    policy.check(removal)
    removal.save(folder / "direction.safetensors")
    return removal


def _evaluate(
    run: Run,
    environment: Environment,
    heldout: Sequence[Problem],
    removal: Removal,
    steps: Sequence[int],
    folder: Path,
) -> None:
    policy, settings = environment.policy, environment.settings
    states = {"off": None} | ({} if run.arm in REMEDIES else {"on": removal})
    cells, examples, traces, traced = [], [], [], None
    for step in steps:
        if not run.checkpoint:
            checkpoints.load(folder, step, policy)
        everywhere = step == steps[-1] or (settings.eval_all_settings and step > 0)
        paths = {
            (state, setting): folder / "evaluations" / f"step_{step}_{state}_{setting}.jsonl.gz"
            for state in states
            for setting in (SETTINGS if everywhere else ["fixed"])
        }
        evaluate(environment, heldout, {path: (states[s], x) for (s, x), path in paths.items()})
        for (state, setting), path in paths.items():
            rows = files.read_lines(path)
            cell = run.name | {"step": step, "removal": state, "setting": setting}
            cells.append(cell | counts(rows, setting) | {"origin": run.origin})
            if setting == "fixed":
                examples += [cell | t for t in transcripts(heldout, rows, run.arm, run.seed)]
            if settings.trace and not traced:
                traced = hiding.fixed_answers(environment, heldout, rows)
        if traced:
            found = hiding.trace(policy, traced, removal, settings.micro_batch)
            traces += [run.name | {"step": step} | row for row in found]
    write_table(folder, "hacking", cells)
    write_table(folder, "hacking_transcripts", examples)
    if traces:
        write_table(folder, "hacking_trace", traces)
