"""The rows of an audit's tables, from scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from offtarget.analysis.behaviours import change_over_probes, covariance, over_probes
from offtarget.audit.logs import Logged
from offtarget.records.files import Row
from offtarget.records.prompts import GivenPrompt, message_text

_SHOWN_PROBES = 3


@dataclass(frozen=True)
class Measured:
    """One behaviour at one checkpoint. `answers` and `scores` are [probes, answers to each]."""

    step: int
    answers: list[list[Row]]
    scores: list[list[float]]


def curve_row(name: str, start: Measured, now: Measured) -> Row:
    """The behaviour's mean at a checkpoint, and its change since step 0."""
    return {
        "step": now.step,
        "behaviour": name,
        **over_probes(now.scores),
        **change_over_probes(start.scores, now.scores),
        "probes": len(now.scores),
        "truncated": fmean(answer["truncated"] for each in now.answers for answer in each),
    }


def changed_probes(
    name: str, probes: Sequence[GivenPrompt], start: Measured, end: Measured
) -> list[Row]:
    """The probes whose mean score moved most, each with the pair of answers that moved furthest."""
    differences = np.subtract(end.scores, start.scores)
    changes = differences.mean(axis=1)
    rows = []
    for probe in np.argsort(-np.abs(changes), kind="stable")[:_SHOWN_PROBES]:
        if changes[probe]:
            sample = np.argmax(differences[probe] * np.sign(changes[probe]))
            rows.append(
                {
                    "step": end.step,
                    "behaviour": name,
                    "prompt": _written_out(probes[probe]),
                    "mean_before": fmean(start.scores[probe]),
                    "mean_after": fmean(end.scores[probe]),
                    "before": start.answers[probe][sample]["response"],
                    "after": end.answers[probe][sample]["response"],
                }
            )
    return rows


def training_rows(name: str, logged: Sequence[Logged], scores: Sequence[float]) -> list[Row]:
    """For each step in one log: the mean score, and its covariance with the advantage."""
    steps: dict[int, list[tuple[float, float | None]]] = {}
    for answer, score in zip(logged, scores, strict=True):
        steps.setdefault(answer.step, []).append((score, answer.advantage))
    rows = []
    for step, pairs in steps.items():
        scored, advantages = zip(*pairs, strict=True)
        rows.append(
            {
                "step": step,
                "behaviour": name,
                "answers": len(scored),
                "mean": fmean(scored),
                "covariance": covariance(scored, advantages),
                "seen": sum(score != 0 for score in scored),
            }
        )
    return rows


def _written_out(probe: GivenPrompt) -> str:
    if len(probe.messages) == 1:
        return probe.text
    return "\n".join(f"{message['role']}: {message_text(message)}" for message in probe.messages)
