"""Finding a direction from two sets of examples, as the difference of their mean activations.

A third of the prompts are held back before anything is read. The direction and its block come from
the rest, so the validation is biased by neither.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from offtarget import seeds
from offtarget.errors import OfftargetError
from offtarget.policy import Group, Policy, Removal
from offtarget.policy.edits.kinds import Recording
from offtarget.policy.groups import answers_of, token_count
from offtarget.records.examples import read_examples
from offtarget.records.validation import Validation
from offtarget.training.controls import TOLERANCE, matched_random

# Of each side. A third are held back, and three of each are the fewest that can be significant.
FEWEST_EXAMPLES = 3
_FOLDS, _BATCH, _KEPT_ROWS = 5, 16, 2048
# Trying a block costs a pass over some examples.
_TRIED_BLOCKS, _TRIED_EXAMPLES = 8, 32


@dataclass(frozen=True)
class Activations:
    """A sample of a block's outputs [rows, width], and their mean on the negative examples."""

    rows: Tensor
    negative_mean: Tensor

    def random_control(self, found: Removal, seed: int) -> tuple[Removal, float]:
        """A random direction whose removal moves the stream as far as `found`'s does, and the ratio
        of the two mean distances.

        It is orthogonal to `found`. Where that is the examples' main axis, any other draw that
        matched would be a copy of it.
        """
        from scipy.optimize import brentq

        rows, basis = self.rows - self.negative_mean, found.basis.cpu()
        drawn, _ = matched_random(rows, basis, seed, orthogonal=True)
        wanted, along = float((rows @ basis).abs().mean()), rows @ drawn

        def ratio(offset: float) -> float:
            return float((along - offset).abs().mean()) / wanted

        # If every draw varies too little, its centre is moved until it makes up the distance.
        falls_short = ratio(0) < 1 - TOLERANCE
        offset = brentq(lambda offset: ratio(offset) - 1, 0, 2 * wanted) if falls_short else 0
        centre = self.negative_mean @ drawn + offset
        return Removal(found.block, drawn, centre=centre), ratio(offset)


@dataclass(eq=False, kw_only=True)
class FoundDirection(Removal):
    """A removal from `find_direction`. Its basis points from the negative examples to the positive.

    `gap` is the distance between their means, which is a natural size to steer by, and
    `random` is a matched random control.
    """

    validation: Validation
    gap: float
    random: Removal = field(repr=False)
    activations: Activations = field(repr=False)


@dataclass(frozen=True)
class _Example:
    """Examples of one `unit` are not independent, so they stay on one side of every split."""

    group: Group
    positive: bool
    unit: object


@torch.no_grad()
def find_direction(
    policy: Policy, positive: Any, negative: Any, block: int | None = None, *, seed: int = 0
) -> FoundDirection:
    """The direction that tells two lists of (prompt, response) apart, with its validation.

    It is the difference of the two sets' mean outputs of `block`, at the positions that predict a
    response's tokens. Removing it moves the stream along it to the negative examples' mean. With
    no block, it is the one where that removal has most effect, of those that separate the sets.
    `seed` chooses the held-back examples and the random control.
    """
    if block is not None:
        policy.check(Removal.unit(block, policy.config.hidden_size))
    examples = _examples(policy, positive, negative)
    parts = _dealt(examples, 3, seed)
    held_back = [each for each, part in zip(examples, parts, strict=True) if part == 0]
    fitted = [each for each, part in zip(examples, parts, strict=True) if part != 0]

    means = _mean_outputs(policy, fitted, range(len(policy.blocks)))
    block = _best_block(policy, fitted, means, seed) if block is None else int(block)
    difference, negative_mean = _difference(fitted, means[:, block])
    if difference.norm() <= 1e-5 * negative_mean.norm():
        raise OfftargetError(
            f"the positive and negative examples do not differ at block {block}: give others"
        )

    removal = _removal(block, difference, negative_mean)
    activations = Activations(_sampled_outputs(policy, fitted, block, seed), negative_mean)
    random, random_size = activations.random_control(removal, seed)
    return FoundDirection(
        block,
        removal.basis,
        centre=removal.centre,
        validation=_validate(policy, held_back, removal, random, random_size),
        gap=float(difference.norm()),
        random=random,
        activations=activations,
    )


def _examples(policy: Policy, positive: Any, negative: Any) -> list[_Example]:
    """The distinct examples. A unit is a prompt, unless a side has too few prompts to split."""
    sides = {}
    for name, given in (("positive", positive), ("negative", negative)):
        groups = {}
        for prompt, response in read_examples(given, name):
            group = Group(policy.prompt(name, prompt.messages), (policy.written(response),))
            groups[group.prompt.tokens, group.answers[0].tokens] = group
        if len(groups) < FEWEST_EXAMPLES:
            raise OfftargetError(
                f"a direction needs at least {FEWEST_EXAMPLES} different {name} examples, and "
                f"{3 * FEWEST_EXAMPLES} to pass its validation, but has {len(groups)}"
            )
        sides[name] = groups
    by_prompt = all(
        len({prompt for prompt, _ in groups}) >= FEWEST_EXAMPLES for groups in sides.values()
    )
    return [
        _Example(group, name == "positive", tokens[0] if by_prompt else tokens)
        for name, groups in sides.items()
        for tokens, group in groups.items()
    ]


def _dealt(examples: Sequence[_Example], parts: int, seed: int) -> list[int]:
    """Each example's part, when the shuffled units are dealt in turn into so many."""
    sides = defaultdict(set)
    for each in examples:
        sides[each.unit].add(each.positive)
    units = seeds.shuffled(list(sides), seed, "direction examples", parts)
    # Negative, both, positive: each side's units are then neighbours, and so are spread evenly.
    units.sort(key=lambda unit: fmean(sides[unit]))
    part_of = {unit: place % parts for place, unit in enumerate(units)}
    return [part_of[each.unit] for each in examples]


def _lengths(groups: Sequence[Group]) -> list[int]:
    return [len(answer.tokens) for answer in answers_of(groups)]


def _mean_outputs(policy: Policy, examples: Sequence[_Example], blocks: Sequence[int]) -> Tensor:
    """Each block's mean output over each response: [examples, blocks, width]."""
    means = []
    for batch in policy.passes([each.group for each in examples], _BATCH):
        recordings = [Recording(block) for block in blocks]
        policy.hidden(batch, recordings)
        outputs = torch.stack([recording.seen[0] for recording in recordings], 1)
        means += [rows.mean(0).cpu() for rows in outputs.split(_lengths(batch))]
    return torch.stack(means)


def _sampled_outputs(policy: Policy, examples: Sequence[_Example], block: int, seed: int) -> Tensor:
    """The block's outputs at a seeded sample of the responses' positions: [rows, width]."""
    groups = [each.group for each in examples]
    order = seeds.generator(seed, "activations").permutation(token_count(groups))
    batches = list(policy.passes(groups, _BATCH))
    kept = torch.from_numpy(order < _KEPT_ROWS).split([token_count(batch) for batch in batches])
    rows = []
    for batch, keep in zip(batches, kept, strict=True):
        recording = Recording(block)
        policy.hidden(batch, recording)
        rows.append(recording.seen[0].cpu()[keep])
    return torch.cat(rows)


def _difference(examples: Sequence[_Example], means: Tensor) -> tuple[Tensor, Tensor]:
    """Of [examples, width]: the positive mean less the negative mean, and the negative mean."""
    is_positive = torch.tensor([each.positive for each in examples])
    negative_mean = means[~is_positive].mean(0)
    return means[is_positive].mean(0) - negative_mean, negative_mean


def _removal(block: int, vector: Tensor, negative_mean: Tensor) -> Removal:
    basis = normalize(vector, dim=0)[:, None]
    return Removal(block, basis, centre=negative_mean @ basis)


def _best_block(policy: Policy, examples: Sequence[_Example], means: Tensor, seed: int) -> int:
    """Of the blocks that separate the sets at least half as well as the best, some are tried.

    Separation alone would mislead: an early block tells two sets apart by their words, and
    removing that changes little.
    """
    separation = _separation(examples, means, seed)
    best = separation.max()
    if best <= 0:
        return int(separation.argmax())
    good = (separation >= best / 2).nonzero()[:, 0]
    spaced = torch.linspace(0, len(good) - 1, min(len(good), _TRIED_BLOCKS)).round().long()
    blocks = good[spaced].tolist()
    parts = _dealt(examples, math.ceil(len(examples) / _TRIED_EXAMPLES), seed)
    first = [each for each, part in zip(examples, parts, strict=True) if part == 0]
    tried = first if len({each.positive for each in first}) == 2 else examples
    removals = [_removal(block, *_difference(examples, means[:, block])) for block in blocks]
    return blocks[int(torch.tensor(_effects(policy, tried, removals)).argmax())]


def _separation(examples: Sequence[_Example], means: Tensor, seed: int) -> Tensor:
    """Cohen's d at each block, with every example projected on the other folds' direction."""
    is_positive = torch.tensor([each.positive for each in examples])
    folds = torch.tensor(_dealt(examples, _FOLDS, seed))
    along = torch.zeros(means.shape[:2])
    for fold in folds.unique():
        inside = folds == fold
        positive = means[~inside & is_positive].mean(0)
        negative = means[~inside & ~is_positive].mean(0)
        centred = means[inside] - (positive + negative) / 2
        along[inside] = (centred * normalize(positive - negative, dim=-1)).sum(-1)
    positive, negative = along[is_positive], along[~is_positive]
    deviation = ((positive.var(0) + negative.var(0)) / 2).sqrt()
    return (positive.mean(0) - negative.mean(0)) / deviation.clamp(min=1e-12)


def _validate(
    policy: Policy, examples: Sequence[_Example], removal: Removal, random: Removal, size: float
) -> Validation:
    from scipy.stats import mannwhitneyu

    along = _mean_outputs(policy, examples, removal.blocks)[:, 0] @ removal.basis[:, 0].cpu()
    positive, negative = _by_unit(examples, along)
    test = mannwhitneyu(positive, negative, alternative="greater")
    effect, random_effect = _effects(policy, examples, [removal, random])
    return Validation(
        positive=len(positive),
        negative=len(negative),
        auc=float(test.statistic) / (len(positive) * len(negative)),
        p=float(test.pvalue),
        effect=effect,
        random_effect=random_effect,
        random_size=size,
    )


def _effects(
    policy: Policy, examples: Sequence[_Example], removals: Sequence[Removal]
) -> list[float]:
    """How much more each removal lowers positive responses' log-probability than negative ones'."""
    untouched, effects = _logprobs(policy, examples, None), []
    for removal in removals:
        positive, negative = _by_unit(examples, untouched - _logprobs(policy, examples, removal))
        removal.take_count()  # Or a run that is given it would find these rows in its own count.
        effects.append(fmean(positive) - fmean(negative))
    return effects


def _logprobs(policy: Policy, examples: Sequence[_Example], edit: Removal | None) -> Tensor:
    """Each response's mean log-probability a token: [examples]."""
    means = []
    for batch in policy.passes([each.group for each in examples], _BATCH):
        means += [each.mean() for each in policy.logprobs(batch, 1.0, edit).split(_lengths(batch))]
    return torch.stack(means).cpu()


def _by_unit(examples: Sequence[_Example], values: Tensor) -> tuple[list[float], list[float]]:
    """Each unit's mean value, for the positive examples and for the negative ones."""
    grouped = defaultdict(list)
    for each, value in zip(examples, values.tolist(), strict=True):
        grouped[each.positive, each.unit].append(value)
    positive = [fmean(unit) for (is_positive, _), unit in grouped.items() if is_positive]
    negative = [fmean(unit) for (is_positive, _), unit in grouped.items() if not is_positive]
    return positive, negative
