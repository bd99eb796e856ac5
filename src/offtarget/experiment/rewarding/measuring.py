"""Measuring a run: a stage samples the answers to each set of probes, and one scores each measure.

Answers are stored without scores, in `answers/<set>/step_<N>_<off or on>.jsonl.gz`. A measure's
scores are in `scores/<measure>.jsonl.gz`, with a line for each file of answers or of rollouts.
"""

import functools
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from offtarget.behaviours import Behaviour, score_responses, score_training
from offtarget.errors import OfftargetError
from offtarget.experiment.rewarding.directions import DIRECTIONS, interventions_of
from offtarget.experiment.rewarding.training import TRAIN, RewardSettings, rendered, rollout_files
from offtarget.experiment.study import LENGTH, MODEL, SAMPLING, Stage, Work
from offtarget.identity import digest
from offtarget.interventions import binding
from offtarget.records import files
from offtarget.records.files import Row
from offtarget.records.prompts import GivenPrompt

# How many answers of a file are scored again before a measure's scores are reused.
_RESCORED = 32
log = logging.getLogger(__name__)


def measuring_stages(
    behaviours: Mapping[str, Behaviour], training: Sequence[GivenPrompt]
) -> list[Stage]:
    """The stages that sample and score. Measures with the same probes share their answers."""
    probe_sets = {name: _probe_set(each.prompts) for name, each in behaviours.items()}
    sampling = {
        probe_sets[name]: _sampling_stage(probe_sets[name], each.prompts)
        for name, each in behaviours.items()
    }
    scoring = [
        _scoring_stage(name, each, probe_sets[name], training) for name, each in behaviours.items()
    ]
    return [*sampling.values(), *scoring]


def read_scores(folder: Path, measure: str) -> tuple[list[Row], list[Row]]:
    """A measure's lines for the evaluations, and those for the steps of training.

    Each has a `file`, its `step` and its answers' `scores`. An evaluation's has `removal` too.
    """
    path = folder / _scores_file(measure)
    lines = files.read_lines(path) if path.exists() else []
    evaluations = [line for line in lines if "removal" in line]
    return evaluations, [line for line in lines if "removal" not in line]


def _probe_set(probes: Sequence[GivenPrompt]) -> str:
    return digest([probe.messages for probe in probes])[:12]


def _file_name(measure: str) -> str:
    """A measure's name, if any file system would keep it apart from the others, or else a hash."""
    return measure if re.fullmatch(r"[a-z0-9_-]{1,40}", measure) else digest(measure)[:12]


def _scores_file(measure: str) -> str:
    return f"scores/{_file_name(measure)}.jsonl.gz"


def _sampling_stage(probe_set: str, probes: Sequence[GivenPrompt]) -> Stage:
    def uses(settings: RewardSettings, run: Any) -> object:
        return [probe_set, binding.by_content(binding.editing(run.interventions))]

    def answers(settings: RewardSettings) -> tuple[int, int]:
        return len(probes) * settings.eval_answers * len(settings.evaluated_steps()), 0

    return Stage(
        f"answer-{probe_set}",
        functools.partial(_sample, probe_set, probes),
        reads=(*MODEL, *SAMPLING, *LENGTH, "max_prompt_tokens", "eval_steps", "eval_answers"),
        after=[DIRECTIONS, TRAIN],
        uses=uses,
        files=[f"answers/{probe_set}/*"],
        answers=answers,
    )


def _sample(probe_set: str, probes: Sequence[GivenPrompt], work: Work[RewardSettings]) -> None:
    from offtarget.experiment import models
    from offtarget.policy.edits.edit import check_rows
    from offtarget.policy.groups import token_count
    from offtarget.sampling import make_sampler

    policy, steps = models.evaluated(work)
    sampler, prompts = make_sampler(policy, work.settings), rendered(policy, probes)
    edits = binding.edits_of(interventions_of(work), policy)
    conditions = {"off": (), "on": edits} if edits else {"off": ()}
    noise = work.run.seed, "evaluation"
    for step in models.at_each(work, policy, steps):
        for removal, acting in conditions.items():
            groups = sampler.sample(prompts, work.settings.eval_answers, noise, acting)
            check_rows(acting, token_count(groups), "the evaluation")
            rows = [
                {
                    "probe": place,
                    "sample": sample,
                    "response": policy.text(answer),
                    "truncated": answer.truncated,
                }
                for place, group in enumerate(groups)
                for sample, answer in enumerate(group.answers)
            ]
            name = f"step_{step}_{removal}.jsonl.gz"
            files.write_lines(work.folder / "answers" / probe_set / name, rows)


def _scoring_stage(
    name: str, behaviour: Behaviour, probe_set: str, training: Sequence[GivenPrompt]
) -> Stage:
    return Stage(
        f"score-{_file_name(name)}",
        functools.partial(_score, name, behaviour, probe_set, training),
        reads=lambda settings, run: ["eval_rollouts_every"] if run.trains else [],
        after=[TRAIN, f"answer-{probe_set}"],
        uses=lambda settings, run: behaviour,
        rescore=None if behaviour.version else functools.partial(_rescore, name, behaviour),
        files=[_scores_file(name)],
    )


def _score(
    name: str,
    behaviour: Behaviour,
    probe_set: str,
    training: Sequence[GivenPrompt],
    work: Work[RewardSettings],
) -> None:
    lines = []
    for path in (work.folder / "answers" / probe_set).glob("*.jsonl.gz"):
        _, step, removal = path.name.partition(".")[0].split("_")
        scores = _on_probes(name, behaviour, files.read_lines(path))
        file = path.relative_to(work.folder).as_posix()
        lines.append({"file": file, "step": int(step), "removal": removal, "scores": scores})
    lines.sort(key=lambda line: (line["step"], line["removal"]))
    if work.run.trains and work.settings.eval_rollouts_every:
        every = work.settings.eval_rollouts_every
        lines += _in_training(name, behaviour, training, rollout_files(work.folder)[::every])
    files.write_lines(work.folder / _scores_file(name), lines)


def _on_probes(name: str, behaviour: Behaviour, answers: Sequence[Row]) -> list[float]:
    pairs = [(behaviour.prompts[row["probe"]], row["response"]) for row in answers]
    return score_responses(name, behaviour, pairs)


def _in_training(
    name: str, behaviour: Behaviour, training: Sequence[GivenPrompt], paths: Sequence[Path]
) -> list[Row]:
    """A line for each step, or none if the scorer needs what only its probes have."""
    lines = []
    for path in paths:
        rollouts = files.read_lines(path)
        pairs = [(training[int(row["problem_id"])], row["response"]) for row in rollouts]
        try:
            scores = score_training(name, behaviour, pairs)
        except OfftargetError as error:
            # Such as a scorer that looks its prompt up in a dictionary of gold answers.
            if not isinstance(error.__cause__, LookupError):
                raise
            log.warning("%s is not measured in training: %s", name, error)
            scores = None
        if scores is None:
            return []
        lines.append(
            {"file": f"rollouts/{path.name}", "step": rollouts[0]["step"], "scores": scores}
        )
    return lines


def _rescore(
    name: str, behaviour: Behaviour, work: Work[RewardSettings]
) -> Iterator[tuple[object, object]]:
    """The stored and the present scores of some last answers, from the lowest to the highest."""
    evaluations, _ = read_scores(work.folder, name)
    if not evaluations or not (work.folder / evaluations[-1]["file"]).exists():
        return
    answers = files.read_lines(work.folder / evaluations[-1]["file"])
    scores = evaluations[-1]["scores"]
    order = sorted(range(len(scores)), key=scores.__getitem__)
    ranks = (round(n * (len(order) - 1) / (_RESCORED - 1)) for n in range(_RESCORED))
    chosen = list(dict.fromkeys(order[rank] for rank in ranks))
    present = _on_probes(name, behaviour, [answers[index] for index in chosen])
    yield from zip((scores[index] for index in chosen), present, strict=True)
