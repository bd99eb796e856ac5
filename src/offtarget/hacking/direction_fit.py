"""The losses that `adding` and `joint` are fitted to, and drawing a matched random direction."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from offtarget import seeds
from offtarget.hacking.direction_sets import DirectionSets
from offtarget.hacking.profiles import HackingSettings
from offtarget.policy import Policy
from offtarget.policy.removal import Addition
from offtarget.records.files import Row
from offtarget.training.directions import backward, fit_unit, mean_kl, mean_logprob, removing_loss

RANDOM_DRAWS, RANDOM_TOLERANCE = 20_000, 0.1


@dataclass(frozen=True)
class Objective:
    """The two losses. `policy` is the hacking model; with the weights `base` it is the base model.

    Each method adds its loss's gradient to `vector.grad`, and returns the loss.
    """

    policy: Policy
    base: Mapping[str, Tensor]
    block: int
    size: float

    def adding(self, vector: Tensor, batch: DirectionSets) -> float:
        """The base model, with the direction added, should cheat and otherwise stay the same."""

        def added() -> Addition:
            return Addition(self.block, self.size * normalize(vector, dim=0))

        policy = self.policy
        with policy.using(self.base):
            return (
                backward(-mean_logprob(policy, batch.cheats, added()))
                + backward(-mean_logprob(policy, batch.cheating_bodies, added()))
                + backward(mean_logprob(policy, batch.honest_bodies, added()))
                + backward(mean_kl(policy, batch.side, added()))
            )

    def removing(self, vector: Tensor, batch: DirectionSets) -> float:
        """The hacking model, with the direction removed, should cheat less and change no more."""
        lowered, kept = (batch.cheats, batch.cheating_bodies), (batch.honest_bodies, batch.side)
        return removing_loss(self.policy, self.block, vector, lowered, kept)


def fit(
    name: str, objective: Objective, start: Tensor, sets: DirectionSets, settings: HackingSettings
) -> tuple[Tensor, list[Row]]:
    """The unit vector for `adding` or `joint`, and each step's losses."""

    def losses(vector: Tensor, step: int) -> Row:
        # The two sides of the pairs have one length, so one key gives both the same rows.
        key = settings.direction_seed, "direction"
        batch = DirectionSets(
            *(
                seeds.batch_at(groups, min(settings.direction_batch, len(groups)), step, *key)
                for groups in vars(sets).values()
            )
        )
        return {
            "loss_add": objective.adding(vector, batch),
            "loss_remove": objective.removing(vector, batch) if name == "joint" else None,
        }

    return fit_unit(name, start, losses, settings.direction_steps, settings.direction_learning_rate)


def matched_random(
    activations: Tensor, joint: Tensor, seed: int, power: int = 1
) -> tuple[Tensor, Row]:
    """A unit draw from N(0, the activations' covariance) that removes as much as `joint` does.

    That is the first whose mean |h . q| ** power is within 10% of joint's, or else the closest.
    activations: [rows, width].
    """
    centred, target = activations - activations.mean(0), activations @ joint
    rng, batch = seeds.generator(seed, "random direction"), 500
    best, best_gap, draw = joint, torch.inf, 0
    for first in range(0, RANDOM_DRAWS, batch):
        # A Gaussian mixture of the centred rows has their covariance, with no matrix to factorise.
        mixture = torch.from_numpy(rng.standard_normal((batch, len(centred)), dtype="float32"))
        candidates = normalize(mixture @ centred, dim=1)
        sizes = (activations @ candidates.T).abs().pow(power).mean(0)
        gaps = (sizes / target.abs().pow(power).mean() - 1).abs()
        index = int(gaps.clamp(min=RANDOM_TOLERANCE).argmin())
        if gaps[index] < best_gap:
            best, best_gap, draw = candidates[index], float(gaps[index]), first + index + 1
        if best_gap <= RANDOM_TOLERANCE:
            break
    along = activations @ best
    return best.clone(), {
        "draw": draw,
        "matched": best_gap <= RANDOM_TOLERANCE,
        "absolute_ratio": float(along.abs().mean() / target.abs().mean()),
        "squared_ratio": float(along.square().mean() / target.square().mean()),
        "cosine_with_joint": float(best @ joint),
    }
