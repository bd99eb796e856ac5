"""Frozen projections of one input, each with its LoRA, in few passes over the activations."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Adapted(NamedTuple):
    """`x @ (weight + scale * up @ down).T`. The LoRA is never added to the weight, whose rounding
    would lose a small update.

    weight: [outputs, inputs], frozen; down: [rank, inputs]; up: [outputs, rank].
    """

    weight: Tensor
    down: Tensor
    up: Tensor
    scale: float


def project(inputs: Tensor, parts: Sequence[Adapted]) -> tuple[Tensor, ...]:
    """[rows, inputs] to one [rows, outputs] for each part, all multiplied in `inputs`' type."""
    weights, downs, ups, scales = zip(*parts, strict=True)
    return _Project.apply(inputs, weights, scales, *downs, *ups)


class _Project(torch.autograd.Function):
    """Each large product accumulates onto the LoRA's, so no separate pass adds the two."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weights: Sequence[Tensor], scales: Sequence[float], *lora: Tensor
    ) -> tuple[Tensor, ...]:
        downs, ups = lora[: len(weights)], lora[len(weights) :]
        ctx.weights, ctx.scales, ctx.ranks = weights, scales, [len(each) for each in downs]
        down = torch.cat(downs).to(inputs.dtype)
        ups = tuple(_scaled(up, s).to(inputs.dtype) for up, s in zip(ups, scales, strict=True))
        low = inputs @ down.T
        ctx.save_for_backward(inputs, low, down, *ups)
        return tuple(
            (own @ up.T).addmm_(inputs, weight.T)
            for own, up, weight in zip(low.split(ctx.ranks, 1), ups, weights, strict=True)
        )

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs, low, down, *ups = ctx.saved_tensors
        of_low = torch.cat([each @ up for each, up in zip(gradients, ups, strict=True)], 1)
        of_inputs = of_low @ down
        for gradient, weight in zip(gradients, ctx.weights, strict=True):
            of_inputs.addmm_(gradient, weight)
        of_ups = (
            _scaled((each.T @ own).float(), scale)
            for each, own, scale in zip(gradients, low.split(ctx.ranks, 1), ctx.scales, strict=True)
        )
        return of_inputs, None, None, *(of_low.T @ inputs).float().split(ctx.ranks), *of_ups


def _scaled(tensor: Tensor, scale: float) -> Tensor:
    return tensor if scale == 1 else tensor * scale
