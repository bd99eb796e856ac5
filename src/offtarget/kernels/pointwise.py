"""What lies between a block's matrix products. Each function works in fp32 and rounds once.

These are the references. The functions of the same names in `pointwise_triton` take one pass over
memory, and so do their gradients.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

L2_EPSILON = 1e-6


def normed(rows: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    return rows * (rows.square().mean(-1, keepdim=True) + epsilon).rsqrt() * gain


def unit(rows: Tensor) -> Tensor:
    return rows * (rows.square().sum(-1, keepdim=True) + L2_EPSILON).rsqrt()


def add_and_norm(
    hidden: Tensor, change: Tensor, gain: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """The fp32 residual stream with `change` added, and its norm in the type of `change`."""
    hidden = hidden + change
    return hidden, normed(hidden, gain, epsilon).to(change.dtype)


def swiglu(gate_and_up: Tensor) -> Tensor:
    """From [tokens, 2 * inner] to [tokens, inner]."""
    gate, up = gate_and_up.chunk(2, 1)
    return (silu(gate.float()) * up).to(up.dtype)


def rotate(
    heads: Tensor, cos: Tensor, sin: Tensor, gain: Tensor | None, epsilon: float, pairs: int
) -> Tensor:
    """Norm and rotate heads [tokens, heads, size]. Coordinate i < `pairs` turns with i + `pairs`.

    cos, sin: [tokens, size], with the rotation's signs in `sin`.
    """
    full = heads.float() if gain is None else normed(heads.float(), gain, epsilon)
    first, second, rest = full.split([pairs, pairs, full.shape[-1] - 2 * pairs], -1)
    return (full * cos[:, None] + torch.cat([second, first, rest], -1) * sin[:, None]).to(heads)


def gated(heads: Tensor, gate: Tensor) -> Tensor:
    """Both: [tokens, heads, size]."""
    return (heads * gate.float().sigmoid()).to(heads.dtype)


def normed_and_gated(heads: Tensor, gate: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    """heads, gate: [tokens, heads, size]; gain: [size]."""
    return (normed(heads.float(), gain, epsilon) * silu(gate.float())).to(gate.dtype)


def convolved(inputs: Tensor, positions: Tensor, taps: Tensor, size: int, to_unit: bool) -> Tensor:
    """A causal convolution and SiLU, from [tokens, channels] to heads [tokens, heads, size].

    taps: [width, channels], the oldest first. Nothing before a text's position 0 is seen.
    """
    total = inputs.float() * taps[-1]
    for back in range(1, len(taps)):
        earlier = pad(inputs, (0, 0, back, 0))[:-back].float()
        total = total + earlier.where(positions[:, None] >= back, 0) * taps[-1 - back]
    heads = silu(total).unflatten(1, (-1, size))
    return (unit(heads) if to_unit else heads).to(inputs.dtype)
