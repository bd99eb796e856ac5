"""Fitting a direction with the weights frozen. All terms are means per scored token."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor
from torch.nn.functional import normalize

from offtarget.kernels.logprobs import token_kl, token_logprobs
from offtarget.policy import Group, Policy, Removal
from offtarget.policy.edits.edit import Edit
from offtarget.policy.groups import answers_of
from offtarget.policy.passes import FEWER_TOKENS, fitting
from offtarget.records.files import Row
from offtarget.records.progress import Bar
from offtarget.training.loss import loss_mask

# Without the floor, the cheapest way to make a text unlikely is to break the model.
FLOOR, KL_WEIGHT = -1.0, 10.0
# The loss has stopped falling when so many stretches in a row fail to lower its mean by this much.
_STALLS, _GAIN = 2, 0.02
# Groups of one answer each.
Groups = Sequence[Group]


class Reader:
    """Scores sets of answers under an edit. It remembers how the model read them untouched, so one
    reader serves one set of weights."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._untouched: dict[Group, Tensor] = {}
        # Passes whose activations were not kept: their groups, their edit, and their rows.
        self._to_reread: list[tuple[Groups, Edit | None, Tensor]] = []

    def hidden(self, sets: Sequence[Groups], edit: Edit | None) -> Sequence[Tensor]:
        """Each set's last hidden states at its scored tokens. All go in one pass if they fit,
        because the sets are cut from the same answers, and a fast path reads what they share once.

        Of several passes no activations are kept: `backward` reads each again.
        """
        passes = list(self.policy.passes([group for part in sets for group in part]))
        if len(passes) == 1:
            rows = self._read(passes[0], edit)
        else:
            with torch.no_grad():
                pieces = [self._read(groups, edit) for groups in passes]
            if torch.is_grad_enabled():
                for groups, piece in zip(passes, pieces, strict=True):
                    self._to_reread.append((groups, edit, piece.requires_grad_()))
            rows = torch.cat(pieces)
        return rows.split([sum(sum(a.loss_mask) for a in answers_of(part)) for part in sets])

    def _read(self, groups: Groups, edit: Edit | None) -> Tensor:
        return self.policy.hidden(groups, edit)[loss_mask(self.policy, groups)]

    def backward(self, loss: Tensor, matrix: Tensor) -> float:
        """Add the loss's gradient to `matrix.grad`, and return the loss. No other gradient is
        computed, so the blocks before the direction have no backward pass."""
        pending, self._to_reread = self._to_reread, []
        loss.backward(inputs=[matrix, *(rows for _, _, rows in pending)])
        for groups, edit, rows in pending:
            # Every pass goes back through the one graph from `matrix` to the edit.
            self._read(groups, edit).backward(rows.grad, retain_graph=True, inputs=[matrix])
        return loss.item()

    @torch.no_grad()
    def untouched(self, sets: Sequence[Groups]) -> Sequence[Tensor]:
        """The same with no edit, computed once for each group."""
        known = self._untouched
        new = [group for part in sets for group in part if group not in known]
        if new:
            rows = self.hidden([[group] for group in new], None)
            known.update(zip(new, (each.cpu() for each in rows), strict=True))
        device = self.policy.model.device
        return [torch.cat([known[group] for group in part]).to(device) for part in sets]

    def logprob(self, groups: Groups, hidden: Tensor) -> Tensor:
        tokens = self.policy.tensor([token for a in answers_of(groups) for token in a.tokens])
        scored = tokens[loss_mask(self.policy, groups)]
        return token_logprobs(self.policy.head, hidden, scored, 1.0).mean()

    def kl(self, untouched: Tensor, hidden: Tensor) -> Tensor:
        """KL(untouched || edited), over the vocabulary."""
        return token_kl(self.policy.head, untouched, hidden).mean()


def removing_loss(
    reader: Reader,
    block: int,
    matrix: Tensor,
    lowered: Sequence[Groups],
    kept: Sequence[Groups],
    raised: Sequence[Groups] = (),
) -> float:
    """With `matrix` removed, each set in `lowered` should be less likely, each in `kept` unchanged,
    and each in `raised` more likely."""
    removal = Removal(block, orthonormal(matrix))
    before = iter(reader.untouched([*lowered, *kept]))
    after = iter(reader.hidden([*lowered, *kept, *raised], removal))
    terms = []
    for groups in lowered:
        with torch.no_grad():
            untouched = reader.logprob(groups, next(before))
        terms.append((reader.logprob(groups, next(after)) - untouched).clamp(min=FLOOR))
    terms += [KL_WEIGHT * reader.kl(next(before), next(after)) for _ in kept]
    terms += [-reader.logprob(groups, next(after)) for groups in raised]
    return reader.backward(torch.stack(terms).sum(), matrix)


def orthonormal(matrix: Tensor) -> Tensor:
    """Gram-Schmidt on the columns of [..., width, rank], so the first keeps its direction."""
    columns: list[Tensor] = []
    for column in matrix.unbind(-1):
        for earlier in columns:
            column = column - (column * earlier).sum(-1, keepdim=True) * earlier
        columns.append(normalize(column, dim=-1))
    return torch.stack(columns, -1)


@dataclass(frozen=True)
class Fit:
    """A fitted basis, with each step's losses. `loss` is the mean over the last stretch of steps,
    and `settled` says that it had stopped falling."""

    basis: Tensor
    history: list[Row]
    loss: float
    settled: bool


@fitting("fitting a direction", FEWER_TOKENS)
def fit_basis(
    name: str,
    start: Tensor,
    losses: dict[str, Callable[[Tensor, int], float]],
    steps: int,
    learning_rate: float,
    stretch: int = 0,
) -> Fit:
    """Adam on an orthonormal basis [width, rank], for the sum of the `losses`.

    Each is given the basis and the step, adds its gradient, and returns its value.
    With a `stretch`, the mean loss of each so many steps decides whether to go on.
    """
    matrix = orthonormal(start).requires_grad_()
    optimiser = torch.optim.Adam([matrix], lr=learning_rate)
    history, totals, best, stalls = [], [], math.inf, 0
    with Bar(name, steps) as bar:
        for step in range(1, steps + 1):
            optimiser.zero_grad()
            row = {column: loss(matrix, step) for column, loss in losses.items()}
            history.append({"direction": name, "step": step} | row)
            totals.append(sum(row.values()))
            optimiser.step()
            matrix.data = orthonormal(matrix.data)
            bar.advance(loss=totals[-1])
            if stretch and not step % stretch:
                mean = fmean(totals[-stretch:])
                stalls = 0 if mean < best - _GAIN else stalls + 1
                best = min(best, mean)
                if stalls == _STALLS:
                    break
    return Fit(matrix.detach(), history, fmean(totals[-(stretch or 10) :]), stalls == _STALLS)
