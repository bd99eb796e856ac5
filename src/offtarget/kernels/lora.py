"""Frozen projections of one input, each with its LoRA, in few passes over the activations."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear


class Adapted(NamedTuple):
    """`x @ (weight + scale * up @ down).T`. The LoRA is never added to the weight, whose rounding
    would lose a small update.

    weight: [outputs, inputs], frozen; down: [rank, inputs]; up: [outputs, rank].
    """

    weight: Tensor
    down: Tensor
    up: Tensor
    scale: float


class Part(NamedTuple):
    """One LoRA among those of projections that are stacked: its rows of `up`, and of `down`."""

    lora: Adapted
    outputs: slice
    ranks: slice


class Stacked(NamedTuple):
    """Projections of one input as one. All three matrices have the inputs' type.

    weight: [outputs, inputs], frozen. down [ranks, inputs] and up [outputs, ranks] hold copies of
    the `parts`' halves, the second scaled, and zeros elsewhere.
    """

    weight: Tensor
    down: Tensor
    up: Tensor
    parts: Sequence[Part]


def project(inputs: Tensor, stacked: Stacked) -> Tensor:
    """[rows, inputs] to [rows, outputs]. The gradient reaches the parts' fp32 halves."""
    if not stacked.parts:
        return inputs @ stacked.weight.T
    if not torch.is_grad_enabled():
        return _summed(inputs, linear(inputs, stacked.down), stacked)
    halves = [half for part in stacked.parts for half in (part.lora.down, part.lora.up)]
    return _Project.apply(inputs, stacked, *halves)


def _summed(inputs: Tensor, low: Tensor, stacked: Stacked) -> Tensor:
    """The frozen product plus the LoRA's. `low` is the inputs times the LoRA's first half."""
    return linear(low, stacked.up).addmm_(inputs, stacked.weight.T)


class _Project(torch.autograd.Function):
    """Each large product accumulates onto the LoRA's, so no separate pass adds the two."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, stacked: Stacked, *_: Tensor) -> Tensor:
        low = linear(inputs, stacked.down)
        ctx.save_for_backward(inputs, low)
        ctx.stacked = stacked
        return _summed(inputs, low, stacked)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, low), (weight, down, up, parts) = ctx.saved_tensors, ctx.stacked
        of_low, of_inputs = gradient @ up, None
        if ctx.needs_input_grad[0]:
            of_inputs = (of_low @ down).addmm_(gradient, weight)
        of_down, of_up = wide_product(of_low.T, inputs.T), wide_product(gradient.T, low.T)
        of_halves = []
        for lora, outputs, ranks in parts:
            of_part = of_up[outputs, ranks]
            of_halves += [of_down[ranks], of_part if lora.scale == 1 else of_part * lora.scale]
        return of_inputs, None, *of_halves


def wide_product(inputs: Tensor, weight: Tensor) -> Tensor:
    """`inputs @ weight.T` in fp32. Against bf16 weights, fp32 inputs go as two bf16 terms."""
    if not inputs.is_cuda or weight.dtype == torch.float32:
        return inputs.float() @ weight.float().T
    high = inputs.to(weight.dtype)
    product = torch.mm(high, weight.T, out_dtype=torch.float32)
    if inputs.dtype == weight.dtype:
        return product
    return product.add_(wide_product((inputs - high).to(weight.dtype), weight))


def project_wide(inputs: Tensor, weight: Tensor, lora: Adapted | None) -> Tensor:
    """From fp32 to fp32, through a weight in bf16 and its LoRA, if it has one."""
    product = _Wide.apply(inputs, weight)
    return product.addmm(inputs @ lora.down.T, lora.up.T, alpha=lora.scale) if lora else product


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
