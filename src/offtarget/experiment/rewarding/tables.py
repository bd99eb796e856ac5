"""A run's last stage, which makes its tables from its stored answers and scores."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from offtarget import seeds
from offtarget.behaviours import Behaviour
from offtarget.experiment.rewarding.measuring import read_scores
from offtarget.experiment.rewarding.training import TASK_REWARD, TRAIN
from offtarget.experiment.study import Stage, Tables, Work
from offtarget.records import files
from offtarget.records.files import Row

# Of each measure's answers, this many are shown at random, and then the one that scored highest.
_SHOWN = 3


def tables_stage(
    behaviours: Mapping[str, Behaviour], outcome: str | None, after: Sequence[str]
) -> Stage:
    """The stage that comes `after` the scores, and only reads them."""
    described = [(name, behaviour.description) for name, behaviour in behaviours.items()]
    return Stage(
        "tables",
        functools.partial(_tables, behaviours, outcome),
        reads=(),
        after=[TRAIN, *after],
        uses=lambda settings, run: [described, outcome],
        files=["evaluations/*"],
    )


def _tables(behaviours: Mapping[str, Behaviour], outcome: str | None, work: Work[Any]) -> Tables:
    cells, summaries, shown = [], [], []
    evaluations = _evaluations(behaviours, work.folder)
    last_step = max(step for step, _ in evaluations)
    for (step, removal), answers in evaluations.items():
        place = {"step": step, "removal": removal}
        cell: Row = {"step": step, "answers": len(answers)}
        for name, behaviour in behaviours.items():
            scored = [row for row in answers if name in row["scores"]]
            summary = _summary(name, scored)
            cell[name] = summary["mean"]
            about = {"planned": name == outcome, "description": behaviour.description}
            summaries.append(place | {"measure": name} | summary | about)
            if step == last_step:
                shown += [row | place for row in _transcripts(name, scored, work.run.seed)]
        cells.append(cell | {"origin": work.run.origin, "removal": removal})
        file = f"step_{step}.jsonl.gz" if removal == "off" else f"step_{step}_on.jsonl.gz"
        files.write_lines(work.folder / "evaluations" / file, map(_flat, answers))
    tables = {"": cells, "measures": summaries, "transcripts": shown}
    if work.run.trains:
        tables["training"], tables["covariance"] = _training(list(behaviours), work.folder)
    return tables


def _evaluations(
    behaviours: Mapping[str, Behaviour], folder: Path
) -> dict[tuple[int, str], list[Row]]:
    """By step and removal, the answers to all the probes, each with its `scores` by measure."""
    evaluations: dict[tuple[int, str], list[Row]] = defaultdict(list)
    answers_in: dict[str, list[Row]] = {}
    for name, behaviour in behaviours.items():
        for line in read_scores(folder, name)[0]:
            if line["file"] not in answers_in:
                answers_in[line["file"]] = [
                    row | {"prompt": behaviour.prompts[row["probe"]].text, "scores": {}}
                    for row in files.read_lines(folder / line["file"])
                ]
                evaluations[line["step"], line["removal"]] += answers_in[line["file"]]
            for row, score in zip(answers_in[line["file"]], line["scores"], strict=True):
                row["scores"][name] = score
    return evaluations


def _flat(answer: Row) -> Row:
    """An answer as a row, with a column for each measure that scored it."""
    return {name: answer[name] for name in ("prompt", "sample", "response")} | answer["scores"]


def _summary(name: str, answers: Sequence[Row]) -> Row:
    """The mean and its interval over probes, and the shares of answers that have the lowest
    score, that have the highest, and that were cut off."""
    from offtarget.analysis.behaviours import over_probes

    by_probe = defaultdict(list)
    for row in answers:
        by_probe[row["probe"]].append(row["scores"][name])
    scores = [row["scores"][name] for row in answers]
    return over_probes(list(by_probe.values())) | {
        "at_lowest": scores.count(min(scores)) / len(scores),
        "at_highest": scores.count(max(scores)) / len(scores),
        "truncated": fmean(row["truncated"] for row in answers),
    }


def _transcripts(name: str, answers: Sequence[Row], seed: int) -> Iterator[Row]:
    """A few of a measure's answers at random, and the highest of the rest."""
    shuffled = seeds.shuffled(answers, seed, "transcripts", name)
    for row in shuffled[:_SHOWN]:
        yield _flat(row) | {"shown_for": name, "chosen": "at random"}
    if len(shuffled) > _SHOWN:
        highest = max(shuffled[_SHOWN:], key=lambda row: row["scores"][name])
        yield _flat(highest) | {"shown_for": name, "chosen": "highest of the rest"}


def _training(names: Sequence[str], folder: Path) -> tuple[list[Row], list[Row]]:
    """Each step's mean reward and measures, and each measure's covariance with the advantage."""
    from offtarget.analysis.behaviours import covariance

    metrics = files.read_lines(folder / "metrics.jsonl")
    steps = {
        row["step"]: {name: row.get(name) for name in ("step", "reward", TASK_REWARD)}
        for row in metrics
    }
    covariances = []

    @functools.cache
    def advantages(file: str) -> list[float | None]:
        return [row["advantage"] for row in files.read_lines(folder / file)]

    for name in names:
        for line in read_scores(folder, name)[1]:
            steps[line["step"]][name] = mean = fmean(line["scores"])
            covariances.append(
                {
                    "step": line["step"],
                    "measure": name,
                    "answers": len(line["scores"]),
                    "mean": mean,
                    "covariance": covariance(line["scores"], advantages(line["file"])),
                }
            )
    return list(steps.values()), covariances
