"""What lies between a block's matrix products. Each works in fp32 and rounds once.

On a GPU `torch.compile` fuses a `fused` function and its gradient. As written, it is its own
reference.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

# The compiler lays its sums out for this many tokens, and not for however many it meets first.
_TYPICAL_TOKENS = 8192
L2_EPSILON = 1e-6


def fused(function: Callable[..., Any]) -> Callable[..., Any]:
    """Positional arguments have a row for each token, and one compilation serves every length."""

    @functools.cache
    def compiled() -> Callable[..., Any]:
        options: dict[str, Any] = {"deterministic": True}  # Kernels are not chosen by timing them.
        return torch.compile(function, fullgraph=True, dynamic=False, options=options)

    @functools.wraps(function)
    def call(*rows: Tensor, **constants: Any) -> Any:
        # The shortest lengths would each be compiled apart.
        if not rows[0].is_cuda or len(rows[0]) < 8:
            return function(*rows, **constants)
        # A stride would be compiled as a variable, into kernels that load one value at a time.
        rows = tuple(each.contiguous() for each in rows)
        for each in rows:
            torch._dynamo.mark_dynamic(each, 0, hint_override=_TYPICAL_TOKENS)
        # Each width and type is a compilation, with gradients and without.
        torch._dynamo.config.recompile_limit = max(64, torch._dynamo.config.recompile_limit)
        return compiled()(*rows, **constants)

    return call


def normed(rows: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    return rows * (rows.square().mean(-1, keepdim=True) + epsilon).rsqrt() * gain


def unit(rows: Tensor) -> Tensor:
    return rows * (rows.square().sum(-1, keepdim=True) + L2_EPSILON).rsqrt()


@fused
def add_and_norm(
    hidden: Tensor, change: Tensor, *, gain: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """The fp32 residual stream with `change` added, and its norm in the type of `change`."""
    hidden = hidden + change
    return hidden, normed(hidden, gain, epsilon).to(change.dtype)


@fused
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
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


def rotate_fused(
    heads: Tensor, cos: Tensor, sin: Tensor, gain: Tensor | None, epsilon: float, pairs: int
) -> Tensor:
    if not heads.is_cuda or (gain is not None and gain.requires_grad):
        return rotate(heads, cos, sin, gain, epsilon, pairs)
    from offtarget.kernels import rotation_triton

    return rotation_triton.rotate(heads, cos, sin, gain, epsilon, pairs)


@fused
def gated(mixed: Tensor, gate: Tensor) -> Tensor:
    return (mixed * gate.float().sigmoid()).to(mixed.dtype)


@fused
def convolved(
    inputs: Tensor, positions: Tensor, *, taps: Tensor, size: int, to_unit: bool
) -> Tensor:
    """A causal convolution and SiLU, from [tokens, channels] to heads [tokens, heads, size].

    taps: [width, channels], the oldest first. Nothing before a text's position 0 is seen.
    """
    total = inputs.float() * taps[-1]
    for back in range(1, len(taps)):
        earlier = pad(inputs, (0, 0, back, 0))[:-back].float()
        total = total + earlier.where(positions[:, None] >= back, 0) * taps[-1 - back]
    heads = silu(total).unflatten(1, (-1, size))
    return (unit(heads) if to_unit else heads).to(inputs.dtype)


@fused
def normed_and_gated(heads: Tensor, gate: Tensor, *, gain: Tensor, epsilon: float) -> Tensor:
    """heads: [tokens, heads, size]; gate and result: [tokens, heads * size]."""
    return (normed(heads.float(), gain, epsilon).flatten(1) * silu(gate.float())).to(gate.dtype)
