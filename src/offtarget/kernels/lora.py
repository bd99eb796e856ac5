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


class Rounded(NamedTuple):
    """Projections of one input, and copies of their LoRAs in its type: the first halves stacked,
    and the second halves scaled."""

    parts: Sequence[Adapted]
    down: Tensor
    ups: Sequence[Tensor]


@torch.no_grad()
def rounded(sets: Sequence[Sequence[Adapted]], dtype: torch.dtype) -> list[Rounded]:
    """All of a model's at once. One by one, the host would take longer than the GPU's products."""
    halves: list[Tensor] = []
    sizes: list[int] = []
    for parts in sets:
        halves += [own.down for own in parts] + [_scaled(own.up, own.scale) for own in parts]
        sizes += [sum(own.down.numel() for own in parts), *(own.up.numel() for own in parts)]
    copies = iter(torch.cat([x.flatten() for x in halves]).to(dtype).split(sizes) if sets else ())
    return [
        Rounded(
            parts,
            next(copies).view(-1, parts[0].down.shape[1]),
            [next(copies).view_as(own.up) for own in parts],
        )
        for parts in sets
    ]


def project(inputs: Tensor, own: Rounded) -> tuple[Tensor, ...]:
    """[rows, inputs] to one [rows, outputs] for each part, all multiplied in `inputs`' type."""
    _, downs, ups, _ = zip(*own.parts, strict=True)
    return _Project.apply(inputs, own, *downs, *ups)


class _Project(torch.autograd.Function):
    """Each large product accumulates onto the LoRA's, so no separate pass adds the two."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, copies: Rounded, *_: Tensor) -> tuple[Tensor, ...]:
        parts, down, ups = copies
        weights, ctx.scales = [own.weight for own in parts], [own.scale for own in parts]
        ctx.weights, ctx.ranks = weights, [up.shape[1] for up in ups]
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
        of_downs = wide_product(of_low.T, inputs.T).split(ctx.ranks)
        of_ups = (
            _scaled(wide_product(each.T, own.T), scale)
            for each, own, scale in zip(gradients, low.split(ctx.ranks, 1), ctx.scales, strict=True)
        )
        return of_inputs, None, *of_downs, *of_ups


def wide_product(inputs: Tensor, weight: Tensor) -> Tensor:
    """`inputs @ weight.T` in fp32. Against bf16 weights, fp32 inputs go as two bf16 terms."""
    if not inputs.is_cuda or weight.dtype == torch.float32:
        return inputs.float() @ weight.float().T
    high = inputs.to(weight.dtype)
    product = torch.mm(high, weight.T, out_dtype=torch.float32)
    if inputs.dtype == weight.dtype:
        return product
    return product.add_(wide_product((inputs - high).to(weight.dtype), weight))


def project_wide(inputs: Tensor, weight: Tensor, own: Adapted | None) -> Tensor:
    """From fp32 to fp32, through a weight in bf16 and its LoRA, if it has one."""
    product = _Wide.apply(inputs, weight)
    return product.addmm(inputs @ own.down.T, own.up.T, alpha=own.scale) if own else product


class _Wide(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return wide_product(inputs, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        of_weight = gradient.T @ inputs if ctx.needs_input_grad[1] else None
        return gradient.to(weight.dtype) @ weight, of_weight


def _scaled(tensor: Tensor, scale: float) -> Tensor:
    return tensor if scale == 1 else tensor * scale
