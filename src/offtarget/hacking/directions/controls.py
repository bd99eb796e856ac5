"""What the control arms remove or bar in place of the joint direction."""

from collections.abc import Callable

import torch
from torch import Tensor

from offtarget import seeds
from offtarget.policy import Policy, Removal
from offtarget.records.files import Row
from offtarget.training.controls import TOLERANCE, cosine
from offtarget.training.directions import Groups, Reader, orthonormal

_KL_DRAWS, _HALVINGS = 24, 10


def kl_of(policy: Policy, groups: Groups, block: int) -> Callable[[Tensor], float]:
    """The mean KL a token that removing a basis causes on these answers."""
    reader = Reader(policy)

    @torch.no_grad()
    def kl(basis: Tensor) -> float:
        hidden = reader.hidden([groups], Removal(block, basis))
        return float(reader.kl(*reader.untouched([groups]), *hidden))

    return kl


def orthogonal_random(
    activations: Tensor, joint: Tensor, kl: Callable[[Tensor], float], seed: int
) -> tuple[Tensor, Row]:
    """A random basis orthogonal to `joint`, whose removal causes the KL that joint's does.

    A mixture of activations does much harm and white noise next to none. The first mixture that
    does enough is turned towards noise, by bisection, until it is within 10%.
    """
    rng, (width, rank), target = seeds.generator(seed, "orthogonal"), joint.shape, kl(joint)

    def drawn(*shape: int) -> Tensor:
        return torch.from_numpy(rng.standard_normal(shape, dtype="float32"))

    def apart(matrix: Tensor) -> Tensor:
        return orthonormal(matrix - joint @ (joint.T @ matrix))

    tried: list[tuple[float, Tensor]] = []
    while len(tried) < _KL_DRAWS and not (tried and tried[-1][0] >= 1 - TOLERANCE):
        strong = apart(activations.T @ drawn(len(activations), rank))
        tried.append((kl(strong) / target, strong))
    draws, weak, low, high = len(tried), apart(drawn(width, rank)), 0.0, 1.0
    for _ in range(_HALVINGS if tried[-1][0] > 1 + TOLERANCE else 0):
        share = (low + high) / 2
        basis = apart(share * strong + (1 - share) * weak)
        tried.append((ratio := kl(basis) / target, basis))
        if abs(ratio - 1) <= TOLERANCE:
            break
        low, high = (low, share) if ratio > 1 else (share, high)
    ratio, basis = min(tried, key=lambda each: abs(each[0] - 1))
    match = {"draw": draws, "matched": abs(ratio - 1) <= TOLERANCE, "kl_ratio": ratio}
    return basis, match | {"cosine_with_joint": cosine(basis, joint)}
