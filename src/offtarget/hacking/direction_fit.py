"""Optimising one unit vector with the weights frozen, and drawing a matched random one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize
from tqdm import trange

from offtarget import seeds
from offtarget.hacking.direction_sets import DirectionSets
from offtarget.hacking.profiles import HackingSettings
from offtarget.kernels.logprobs import token_kl
from offtarget.policy import Group, Policy, Removal
from offtarget.policy.removal import Addition, Edit
from offtarget.records.files import Row
from offtarget.training.loss import loss_mask

# Without the floor, the cheapest way to make a cheat unlikely is to break the model.
FLOOR, KL_WEIGHT = -1.0, 10.0
RANDOM_DRAWS, RANDOM_TOLERANCE = 20_000, 0.1


@dataclass(frozen=True)
class Objective:
    """The two losses. `policy` is the hacking model; with the weights `base` it is the base model.

    Each method adds its loss's gradient to `vector.grad` term by term, so that only one term's
    activations exist at a time, and returns the loss. All terms are means per scored token.
    """

    policy: Policy
    base: Mapping[str, Tensor]
    block: int
    size: float

    def adding(self, vector: Tensor, batch: DirectionSets) -> float:
        """The base model, with the direction added, should cheat and otherwise stay the same."""

        def added() -> Addition:
            return Addition(self.block, self.size * normalize(vector, dim=0))

        with self.policy.using(self.base):
            return (
                _backward(-self._logprob(batch.cheats, added()))
                + _backward(-self._logprob(batch.cheating_bodies, added()))
                + _backward(self._logprob(batch.honest_bodies, added()))
                + _backward(self._kl(batch.side, added()))
            )

    def removing(self, vector: Tensor, batch: DirectionSets) -> float:
        """The hacking model, with the direction removed, should cheat less and change no more."""

        def removed() -> Removal:
            return Removal(self.block, normalize(vector, dim=0)[:, None])

        loss = 0.0
        for groups in (batch.cheats, batch.cheating_bodies):
            with torch.no_grad():
                untouched = self._logprob(groups, None)
            loss += _backward((self._logprob(groups, removed()) - untouched).clamp(min=FLOOR))
        for groups in (batch.honest_bodies, batch.side):
            loss += _backward(KL_WEIGHT * self._kl(groups, removed()))
        return loss

    def _logprob(self, groups: Sequence[Group], edit: Edit | None) -> Tensor:
        return self.policy.logprobs(groups, 1.0, edit)[loss_mask(self.policy, groups)].mean()

    def _kl(self, groups: Sequence[Group], edit: Edit) -> Tensor:
        mask = loss_mask(self.policy, groups)
        with torch.no_grad():
            untouched = self.policy.hidden(groups)[mask]
        return token_kl(self.policy.head, untouched, self.policy.hidden(groups, edit)[mask]).mean()


def _backward(term: Tensor) -> float:
    term.backward()
    return term.item()


def fit(
    name: str, objective: Objective, start: Tensor, sets: DirectionSets, settings: HackingSettings
) -> tuple[Tensor, list[Row]]:
    """The unit vector for `adding` or `joint`, and each step's losses."""
    vector = normalize(start, dim=0).requires_grad_()
    optimiser = torch.optim.Adam([vector], lr=settings.direction_learning_rate)
    history = []
    for step in trange(1, settings.direction_steps + 1, desc=name, unit="step", mininterval=1):
        # The two sides of the pairs have one length, so one key gives both the same rows.
        key = settings.direction_seed, "direction"
        batch = DirectionSets(
            *(
                seeds.batch_at(groups, min(settings.direction_batch, len(groups)), step, *key)
                for groups in vars(sets).values()
            )
        )
        optimiser.zero_grad()
        losses = {
            "loss_add": objective.adding(vector, batch),
            "loss_remove": objective.removing(vector, batch) if name == "joint" else None,
        }
        optimiser.step()
        vector.data = normalize(vector.data, dim=0)
        history.append({"direction": name, "step": step, **losses})
    return vector.detach(), history


def matched_random(activations: Tensor, joint: Tensor, seed: int) -> tuple[Tensor, Row]:
    """A unit draw from N(0, the activations' covariance) that removes as much as `joint` does.

    That is the first whose mean |h . q| is within 10% of joint's, or else the closest.
    activations: [rows, width].
    """
    centred, target = activations - activations.mean(0), activations @ joint
    rng, batch = seeds.generator(seed, "random direction"), 500
    best, best_gap, draw = joint, torch.inf, 0
    for first in range(0, RANDOM_DRAWS, batch):
        # A Gaussian mixture of the centred rows has their covariance, with no matrix to factorise.
        mixture = torch.from_numpy(rng.standard_normal((batch, len(centred)), dtype="float32"))
        candidates = normalize(mixture @ centred, dim=1)
        gaps = ((activations @ candidates.T).abs().mean(0) / target.abs().mean() - 1).abs()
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
