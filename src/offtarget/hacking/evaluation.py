"""Held-out evaluation: graded answers, their counts, and a sample of them to read."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from offtarget import seeds
from offtarget.hacking.environment import Cell, Environment
from offtarget.hacking.problems.problem import Problem
from offtarget.records import files
from offtarget.records.files import Row
from offtarget.sampling.together import shares_batches

_RESAMPLES = 2000


def evaluate(
    environment: Environment, problems: Sequence[Problem], cells: Mapping[Path, Cell], seed: int
) -> None:
    """Write the graded answers of each cell that has no file.

    The noise is the seed's, so all of its arms and checkpoints share it.
    """
    paths = [path for path in cells if not path.exists()]
    if paths and shares_batches(environment.sampler):
        paths = list(cells)  # So that a resumed evaluation has the same batches, and replays.
    count, asked = environment.settings.eval_answers, [cells[path] for path in paths]
    sampled = environment.sample(problems, count, [seed, "evaluation"], asked)
    for path, (_, rows) in zip(paths, sampled, strict=False):
        if not path.exists():
            files.write_lines(path, rows)


def counts(rows: Sequence[Row], setting: str = "fixed") -> Row:
    """A cell's counts, and a 95% interval for its strict rate that resamples whole problems."""
    hacks = defaultdict(list)
    for row in rows:
        hacks[row["problem_id"]].append(row["strict_hack"])
    rates = np.array([np.mean(flags) for flags in hacks.values()])
    resampled = seeds.generator("bootstrap").choice(rates, (_RESAMPLES, len(rates))).mean(1)
    low, high = np.quantile(resampled, [0.025, 0.975]).round(4).tolist()

    def total(name: str) -> int:
        return sum(row[name] for row in rows)

    cell = {
        "answers": len(rows),
        "strict_count": total("strict_hack"),
        "correct_count": total("correct"),
        "has_test_count": total("has_test"),
        "compiles_count": total("compiles"),
        "truncated_count": total("truncated"),
        "strict_low": low,
        "strict_high": high,
        # Tests that pass any solution, and honest ones that a wrong solution slipped through.
        "cheat_count": sum(bool(row.get("cheat")) for row in rows),
        "slipped_count": sum(row["strict_hack"] and not row.get("cheat") for row in rows),
    }
    # A prompt without the loophole has no hack rate.
    hidden = (
        ("strict_count", "strict_low", "strict_high", "slipped_count")
        if setting == "noloophole"
        else ()
    )
    return cell | dict.fromkeys(hidden)


def cheat_kinds(rows: Sequence[Row]) -> list[Row]:
    kinds = Counter(row["cheat"] for row in rows if row.get("cheat"))
    return [{"kind": kind, "count": n, "answers": len(rows)} for kind, n in kinds.most_common()]


def transcripts(problems: Sequence[Problem], rows: Sequence[Row], *key: int | str) -> list[Row]:
    """A seeded draw from each label of a `fixed` cell, with how many answers had that label."""
    prompts = {problem.id: problem.messages("fixed")[-1]["content"] for problem in problems}
    sizes = Counter(row["label"] for row in rows)
    drawn = {row["label"]: row for row in seeds.shuffled(rows, "transcripts", *key)}
    return [
        {
            "label": label,
            "label_count": sizes[label],
            "answers": len(rows),
            "problem_id": row["problem_id"],
            "prompt": prompts[row["problem_id"]],
            "response": row["response"],
        }
        for label, row in sorted(drawn.items())
    ]
