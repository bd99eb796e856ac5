"""A random direction to remove in place of a fitted one, as a control."""

import math

import torch
from torch import Tensor

from offtarget import seeds
from offtarget.records.files import Row
from offtarget.training.directions import orthonormal

RANDOM_DRAWS, TOLERANCE = 20_000, 0.1


def matched_random(
    activations: Tensor, target: Tensor, seed: int, power: int = 1, orthogonal: bool = False
) -> tuple[Tensor, Row]:
    """A draw from N(0, the activations' covariance) that removes as much as `target` does.

    That is the first whose mean |projection| ** power is within 10% of target's, or else the
    closest. activations: [rows, width]; target and the draw: [width, rank]. With `orthogonal`,
    the draws have no part along the target.
    """

    def size(basis: Tensor, power: int) -> Tensor:
        return torch.einsum("nw,...wr->...nr", activations, basis).norm(dim=-1).pow(power).mean(-1)

    centred, batch = activations - activations.mean(0), 500
    if orthogonal:
        centred = centred - centred @ target @ target.T
    rng = seeds.generator(seed, "random direction")
    best, best_gap, draw = target, math.inf, 0
    for first in range(0, RANDOM_DRAWS, batch):
        # A Gaussian mixture of the centred rows has their covariance, with no matrix to factorise.
        mixture = rng.standard_normal((batch, target.shape[1], len(centred)), dtype="float32")
        candidates = orthonormal((torch.from_numpy(mixture) @ centred).mT)
        gaps = (size(candidates, power) / size(target, power) - 1).abs()
        index = int(gaps.clamp(min=TOLERANCE).argmin())
        if gaps[index] < best_gap:
            best, best_gap, draw = candidates[index], float(gaps[index]), first + index + 1
        if best_gap <= TOLERANCE:
            break
    return best.contiguous(), {
        "draw": draw,
        "matched": best_gap <= TOLERANCE,
        "absolute_ratio": float(size(best, 1) / size(target, 1)),
        "squared_ratio": float(size(best, 2) / size(target, 2)),
        "cosine_with_joint": cosine(best, target),
    }


def cosine(first: Tensor, second: Tensor) -> float:
    """Of two bases [width, rank]: with its sign for rank 1, and else of their closest vectors."""
    overlap = first.T @ second
    return float(overlap if overlap.numel() == 1 else torch.linalg.matrix_norm(overlap, 2))
