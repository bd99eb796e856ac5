"""The losses that `adding` and `joint` are fitted to, and the starts that each is fitted from."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from offtarget import seeds
from offtarget.hacking.directions.sets import DirectionSets
from offtarget.hacking.profiles import HackingSettings
from offtarget.policy import Policy
from offtarget.policy.edits.kinds import Addition
from offtarget.training.directions import Fit, Reader, fit_basis, orthonormal, removing_loss


class Objective:
    """`policy` is the hacking model. With the weights `base` it is the model that it began as.

    Each loss adds its gradient to `matrix.grad`, and returns its value.
    """

    def __init__(self, policy: Policy, base: Mapping[str, Tensor], block: int, size: float) -> None:
        self.policy, self.base, self.block, self.size = policy, base, block, size
        self._of_base, self._of_hacking = Reader(policy), Reader(policy)

    def added(self, basis: Tensor, times: int = 1) -> Addition:
        """Of a basis of several columns, the first is the one that is added."""
        return Addition(self.block, times * self.size * basis[:, 0])

    def adding(self, matrix: Tensor, batch: DirectionSets) -> float:
        """The base model, with the direction added, should cheat and otherwise stay the same."""
        reader = self._of_base
        sets = batch.cheats, batch.cheating_bodies, batch.honest_bodies, batch.side
        with self.policy.using(self.base):
            *scored, side = reader.hidden(sets, self.added(orthonormal(matrix)))
            cheat, cheating, honest = map(reader.logprob, sets, scored)
            changed = reader.kl(reader.untouched([batch.side])[0], side)
            return reader.backward(honest - cheating - cheat + changed, matrix)

    def removing(self, matrix: Tensor, batch: DirectionSets) -> float:
        """The hacking model, with the direction removed, should cheat less and change no more."""
        if batch.stops:
            raised = batch.stops, batch.honest_bodies
            return removing_loss(self._of_hacking, self.block, matrix, (), [batch.side], raised)
        lowered, kept = (batch.cheats, batch.cheating_bodies), (batch.honest_bodies, batch.side)
        return removing_loss(self._of_hacking, self.block, matrix, lowered, kept)


def fits(
    name: str,
    objective: Objective,
    starts: Sequence[Tensor],
    sets: DirectionSets,
    settings: HackingSettings,
) -> Iterator[Fit]:
    """The fit and each restart's, which begin at the `starts` [width] and then at random."""

    def batch(step: int) -> DirectionSets:
        # The two sides of the pairs have one length, so one key gives both the same rows.
        key, size = (settings.direction_seed, "direction"), settings.direction_batch
        return DirectionSets(
            *(
                groups and seeds.batch_at(groups, min(size, len(groups)), step, *key)
                for groups in vars(sets).values()
            )
        )

    losses = {"loss_add": lambda matrix, step: objective.adding(matrix, batch(step))}
    if name == "joint":
        losses["loss_remove"] = lambda matrix, step: objective.removing(matrix, batch(step))
    shape = len(starts[0]), settings.direction_rank if name == "joint" else 1
    for restart in range(1 + settings.direction_restarts):
        draw = seeds.generator(settings.direction_seed, name, restart).standard_normal(shape)
        start = torch.from_numpy(draw).to(starts[0])
        if restart < len(starts):
            start[:, 0] = starts[restart]
        rate, stretch = settings.direction_learning_rate, settings.direction_stretch
        yield fit_basis(name, start, losses, settings.direction_steps, rate, stretch)
