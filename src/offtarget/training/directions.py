"""Fitting one unit vector with the weights frozen. All terms are means per scored token."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize
from tqdm import trange

from offtarget.kernels.logprobs import token_kl
from offtarget.policy import Group, Policy, Removal
from offtarget.policy.removal import Edit
from offtarget.records.files import Row
from offtarget.training.loss import loss_mask

# Without the floor, the cheapest way to make a text unlikely is to break the model.
FLOOR, KL_WEIGHT = -1.0, 10.0
Groups = Sequence[Group]


def mean_logprob(policy: Policy, groups: Groups, edit: Edit | None) -> Tensor:
    return policy.logprobs(groups, 1.0, edit)[loss_mask(policy, groups)].mean()


def mean_kl(policy: Policy, groups: Groups, edit: Edit) -> Tensor:
    """KL(untouched || edited), over the vocabulary."""
    mask = loss_mask(policy, groups)
    with torch.no_grad():
        untouched = policy.hidden(groups)[mask]
    return token_kl(policy.head, untouched, policy.hidden(groups, edit)[mask]).mean()


def backward(term: Tensor) -> float:
    """Term by term, so that only one term's activations exist at a time."""
    term.backward()
    return term.item()


def removing_loss(
    policy: Policy, block: int, vector: Tensor, lowered: Sequence[Groups], kept: Sequence[Groups]
) -> float:
    """With the direction removed, each set in `lowered` should be less likely and `kept` unchanged.

    Adds the gradient to `vector.grad`.
    """

    def removed() -> Removal:
        return Removal(block, normalize(vector, dim=0)[:, None])

    loss = 0.0
    for groups in lowered:
        with torch.no_grad():
            untouched = mean_logprob(policy, groups, None)
        loss += backward((mean_logprob(policy, groups, removed()) - untouched).clamp(min=FLOOR))
    for groups in kept:
        loss += backward(KL_WEIGHT * mean_kl(policy, groups, removed()))
    return loss


def fit_unit(
    name: str, start: Tensor, losses: Callable[[Tensor, int], Row], steps: int, learning_rate: float
) -> tuple[Tensor, list[Row]]:
    """Adam on the sphere. `losses(vector, step)` accumulates a gradient and returns what to log."""
    vector = normalize(start, dim=0).requires_grad_()
    optimiser = torch.optim.Adam([vector], lr=learning_rate)
    history = []
    for step in trange(1, steps + 1, desc=name, unit="step", mininterval=1):
        optimiser.zero_grad()
        history.append({"direction": name, "step": step, **losses(vector, step)})
        optimiser.step()
        vector.data = normalize(vector.data, dim=0)
    return vector.detach(), history
