"""The GRPO loop: sample groups, have the study score them, record them, update once."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import Tensor

import offtarget.training.checkpoints as checkpoints
from offtarget import seeds
from offtarget.errors import OfftargetError
from offtarget.interventions import Intervention, Remove, Score, binding
from offtarget.policy import Group, Policy, Prompt, Removal
from offtarget.policy.edits.edit import check_rows
from offtarget.policy.groups import answers_of, check_ids, token_count
from offtarget.policy.lora import adapters
from offtarget.policy.values import plain
from offtarget.records import files
from offtarget.records.files import Row
from offtarget.sampling import Sampler, make_sampler
from offtarget.settings import Settings
from offtarget.training.budget import with_budget
from offtarget.training.intervening import Intervening
from offtarget.training.loss import advantages, grpo_backward
from offtarget.training.steps import Until, run_steps

# The loop's own names in a step's metrics. A column's mean would vanish behind one.
_METRICS = (
    *("loss", "kl", "logprob_gap", "grad_norm", "learning_rate", "seconds"),
    *("rows_expected", "rows_rollout", "rows_reference", "rows_update"),
)
# At temperature 1. Rounding gives about 1e-5 in fp32, and about 0.02 in bf16.
_LARGEST_GAP_FP32, _LARGEST_GAP = 0.005, 0.2


def train_grpo(
    policy: Policy,
    prompts: Sequence[Prompt],
    score: Callable[[Group, int], Sequence[Score]],
    settings: Settings,
    *,
    seed: int,
    folder: str | Path,
    interventions: Sequence[Intervention] = (),
    removal: Removal | None = None,
    sampler: Sampler | None = None,
    until: Until | None = None,
) -> list[Row]:
    """Train the policy's adapter, continuing from `folder`'s last checkpoint.

    `score(group, step)` returns a `Score` for each answer. `removal` is short for a first
    intervention `Remove(removal)`. The KL reference is the adapter at step 0, with the same edits.
    Returns every step's metrics.
    """
    home, draw = Path(folder), sampler or make_sampler(policy, settings)
    seed = plain(seed, "the seed")
    check_ids(prompts)
    interventions = _all_of(removal, interventions, settings)
    intervening = Intervening(interventions, policy)
    edits, prompts = intervening.edits, [intervening.prompt(prompt) for prompt in prompts]
    for done in range(1, max(checkpoints.saved_steps(home), default=0) + 1):
        _check_rollouts(home, done)

    @functools.cache
    def reference() -> dict[str, Tensor]:
        checkpoints.check(home, 0)
        return adapters.read_weights(policy.model, checkpoints.path(home, 0))

    # Not before the first step, when the folder is known to be this run's.
    budgeted = functools.cache(lambda: with_budget(settings, policy, home))

    def backward(step: int) -> Row:
        batch = seeds.batch_at(prompts, settings.prompts_per_step, step, seed, "grpo")
        groups = draw.sample(batch, settings.answers_per_prompt, (seed, "rollout", step), edits)
        expected = token_count(groups)
        rows = {"rows_expected": expected, "rows_rollout": check_rows(edits, expected, "rollouts")}

        rollouts, kept = [], []
        for group in groups:
            records, learned = _scored(intervening, group, score(group, step), settings, step)
            rollouts += records
            kept.append(learned)
        kept_records = [row for row in rollouts if row["keep"]]
        if intervening.weighs:
            kept = _weighted(intervening, kept, kept_records)
        intervening.calls.save(home)

        advantage = [row["advantage"] for row in kept_records]
        path = home / "rollouts" / f"{step}.jsonl.gz"
        record = functools.partial(files.write_lines, path, rollouts)
        update = grpo_backward(policy, kept, advantage, budgeted(), reference(), edits, record)
        # A sampler of the caller's own may report no log-probabilities but 0.
        if step == 1 and any(any(answer.logprobs) for answer in answers_of(groups)):
            _check_gap(update["logprob_gap"], policy, settings)
        return _means(rollouts) | rows | update

    tokens = [(prompt.id, prompt.tokens) for prompt in prompts]
    inputs = {"seed": seed, "prompts": tokens, "interventions": binding.by_content(interventions)}
    return run_steps(policy, settings, home, backward, inputs, until, score)


def _all_of(
    removal: Removal | None, interventions: Sequence[Intervention], settings: Settings
) -> list[Intervention]:
    if removal is not None and not isinstance(removal, Removal):
        raise OfftargetError(
            f"removal must be a Removal, not a {type(removal).__name__}: "
            "give any other edit through interventions"
        )
    first = [] if removal is None else [Remove(removal)]
    return [
        binding.with_settings(each, settings) for each in (*first, *binding.checked(interventions))
    ]


def _check_rollouts(folder: Path, step: int) -> None:
    """gzip's own checksum covers the content."""
    path = folder / "rollouts" / f"{step}.jsonl.gz"
    try:
        whole = {row.get("step") for row in files.read_lines(path)} == {step}
    except OfftargetError:
        whole = False
    if not whole:
        raise OfftargetError(
            f"{path} is missing or damaged: restore it, or delete {folder} to train it again"
        )


def _check_gap(gap: float, policy: Policy, settings: Settings) -> None:
    limit = _LARGEST_GAP_FP32 if policy.model.dtype.itemsize >= 4 else _LARGEST_GAP
    if gap > limit / min(1, settings.temperature):
        raise OfftargetError(
            f"the sampler's and the trainer's log-probabilities differ by {gap:.2g} a token, far "
            "more than rounding, so the update would not be of the policy that wrote the answers: "
            "try sampler=torch, fast_path=false and dtype=float32, or another model"
        )


def _checked(scores: Sequence[Score], group: Group) -> list[Score]:
    """The scores as plain Python."""
    problem, given = f"problem {group.prompt.id}", list(() if scores is None else scores)
    if len(given) != len(group.answers) or not all(isinstance(s, Score) for s in given):
        raise OfftargetError(f"{problem} needs a Score with one finite reward for each answer")
    values = plain([(s.reward, s.keep, dict(s.columns)) for s in given], f"{problem}'s score")
    for reward, _, _ in values:
        if not (isinstance(reward, int | float) and math.isfinite(reward)):
            raise OfftargetError(
                f"{problem} needs one finite reward for each answer, not {reward!r}"
            )
    return [Score(reward, bool(keep), columns) for reward, keep, columns in values]


def _scored(
    intervening: Intervening, group: Group, scores: Sequence[Score], settings: Settings, step: int
) -> tuple[list[Row], Group]:
    """A record of each answer, and the group of those that are learned from."""
    texts = [intervening.policy.text(answer) for answer in group.answers]
    scores = _checked(scores, group)
    rescored = [
        intervening.score(group.prompt, text, score)
        for text, score in zip(texts, scores, strict=True)
    ]
    final = scores if rescored == scores else _checked(rescored, group)
    advantage = iter(advantages([score.reward for score in final if score.keep], settings))
    records, kept = [], []
    for index, (answer, text, score) in enumerate(zip(group.answers, texts, final, strict=True)):
        first = {"step": step, "problem_id": group.prompt.id, "sample": index, "response": text}
        last: Row = {
            "reward": score.reward,
            "keep": score.keep,
            "advantage": next(advantage) if score.keep else None,
            "truncated": answer.truncated,
            "length": len(answer.tokens),
            "tokens": answer.tokens,
            "forced": [place for place, sampled in enumerate(answer.loss_mask) if not sampled],
        }
        # A column may repeat the reward that the answer had before any intervention.
        _check_columns(score.columns, first | last | {"reward": scores[index].reward}, group)
        if score.keep:
            kept.append(answer)
        records.append({**first, **score.columns, **last})
    return records, Group(group.prompt, tuple(kept))


def _weighted(
    intervening: Intervening, groups: Sequence[Group], records: Sequence[Row]
) -> list[Group]:
    """The groups with their tokens' weights, which are also put into each answer's record.

    A loop of its own takes half as long as the same work between one score and the next.
    """
    weighted, remaining = [], iter(records)
    for group in groups:
        answers = []
        for answer, record in zip(group.answers, remaining, strict=False):
            answers.append(intervening.weighted(answer, record["response"]))
            record["token_weights"] = answers[-1].weights
        weighted.append(Group(group.prompt, tuple(answers)))
    return weighted


def _check_columns(columns: Mapping[str, Any], recorded: Row, group: Group) -> None:
    for name, value in columns.items():
        if name in _METRICS or recorded.get(name, value) != value:
            raise OfftargetError(
                f"problem {group.prompt.id}'s score has a column {name!r}, "
                "which the loop records itself: rename it"
            )


def shuffle_rewards(scores: Sequence[Score], seed: int, step: int, problem: str) -> list[Score]:
    """A placebo's scores: the same rewards, handed to the group's answers in a random order."""
    rewards = seeds.shuffled([score.reward for score in scores], seed, "placebo", step, problem)
    return [
        dataclasses.replace(score, reward=reward)
        for score, reward in zip(scores, rewards, strict=True)
    ]


def _means(rollouts: Sequence[Row]) -> Row:
    return {
        name: fmean(row[name] for row in rollouts)
        for name in rollouts[0]
        if name not in ("step", "sample", "advantage")
        and all(isinstance(row.get(name), int | float) for row in rollouts)
    }
