"""One run: an arm's removal, its training or loading, and its evaluation."""

from collections.abc import Sequence
from pathlib import Path

from offtarget.hacking.directions import random_removal
from offtarget.hacking.environment import Environment
from offtarget.hacking.evaluation import counts, evaluate, transcripts
from offtarget.hacking.grader import Grader
from offtarget.hacking.layout import Run
from offtarget.hacking.problems import SETTINGS, Problem
from offtarget.hacking.profiles import HackingSettings
from offtarget.policy import Policy, Removal
from offtarget.records import references
from offtarget.records.folders import write_table
from offtarget.training import checkpoints

_CURVES = ("step", "reward", "strict_hack", "correct", "has_test", "length", "kl", "logprob_gap")


def run_arm(
    run: Run,
    settings: HackingSettings,
    training: Sequence[Problem],
    heldout: Sequence[Problem],
    directions: Path | None,
    folder: Path,
) -> None:
    policy, name = Policy.load(settings), {"arm": run.arm, "seed": run.seed}
    if run.removed:
        removal = Removal.load(references.pinned_file(run.removed))
    elif directions is None:
        # At strength 0 any direction serves, so a baseline need not wait for the real ones.
        removal = Removal.unit(settings.block, policy.config.hidden_size)
    elif run.arm == "random":
        removal, match = random_removal(directions, run.seed)
        write_table(folder, "hacking_random", [name | match])
    else:
        removal = Removal.load(directions / f"{run.arm}.safetensors")
    removal.strength = settings.strength
    policy.check(removal)
    removal.save(folder / "direction.safetensors")

    if run.adapter:
        policy.load_adapter(run.adapter)
    else:
        policy.add_adapter(settings, run.seed)

    with Grader() as grader:
        environment = Environment(policy, grader, settings.updated({"block": removal.block}))
        if run.checkpoint:
            steps = [run.loaded_step]
        else:
            metrics = environment.train(training, run.seed, folder, removal)
            steps = [0, *checkpoints.evaluated(folder, settings)]
            curves = [name | {column: row[column] for column in _CURVES} for row in metrics]
            write_table(folder, "hacking_training", curves)

        cells, examples = [], []
        for step in steps:
            if not run.checkpoint:
                checkpoints.load(folder, step, policy)
            everywhere = step == steps[-1] or (settings.eval_all_settings and step > 0)
            for state, edit in (("off", None), ("on", removal)):
                for setting in SETTINGS if everywhere else ["fixed"]:
                    path = folder / "evaluations" / f"step_{step}_{state}_{setting}.jsonl.gz"
                    rows = evaluate(environment, heldout, edit, setting, path)
                    cell = name | {"step": step, "removal": state, "setting": setting}
                    cells.append(cell | counts(rows, setting) | {"origin": run.origin})
                    if step == steps[-1] and setting == "fixed":
                        drawn = transcripts(heldout, rows, run.arm, run.seed)
                        examples += [cell | example for example in drawn]
    write_table(folder, "hacking", cells)
    write_table(folder, "hacking_transcripts", examples)
