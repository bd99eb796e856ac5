"""The weights as sampling on a CPU multiplies them.

A decoding step has few rows, so it waits for the weights to be read from memory. Most models are
published in 16 bits. Theirs are stored so, with no loss, and multiplied and summed in fp32.
"""

import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from offtarget.policy.fast.blocks import adapted
from offtarget.policy.fast.cpu import product

# Scaled to below 2**15, a weight of 16 bits is exact in fp16, or within its smallest step.
_LARGEST_EXPONENT, _SMALLEST_STEP = 15, 2.0**-24


class _Packed:
    """Some layers' base weights as one matrix, laid out as its library of products reads it."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self.fingerprint = _fingerprint(layers)
        weight = torch.cat([layer.weight for layer in layers])
        scale = 2.0 ** (_LARGEST_EXPONENT - math.frexp(weight.abs().max())[1])
        scaled = weight * scale
        has_fbgemm = torch.backends.quantized.engine in ("x86", "fbgemm")
        self.narrow = has_fbgemm and bool((scaled.half() - scaled).abs().max() <= _SMALLEST_STEP)
        if self.narrow:
            self.matrix, self.scale = torch.ops.quantized.linear_prepack_fp16(scaled), scale
        else:
            self.matrix, self.scale = torch.ops.mkldnn._reorder_linear_weight(weight, 64), 1.0

    def __call__(self, hidden: Tensor) -> Tensor:
        """The product, `scale` times too large."""
        if self.narrow:
            return torch.ops.quantized.linear_dynamic_fp16(hidden, self.matrix)
        return product(hidden, self.matrix)


def _fingerprint(layers: Sequence[Any]) -> Tensor:
    """It is read off the values, since a change through `.data` leaves no other trace."""
    probe = torch.arange(layers[0].weight.shape[1]).cos()
    return torch.cat([layer.weight @ probe for layer in layers])


def _packed(layers: Sequence[Any]) -> _Packed:
    """Packing takes longer than a small step, so it is done again only if a weight has changed."""
    first = getattr(layers[0], "base_layer", layers[0])
    if first not in _KEPT or not _KEPT[first].fingerprint.equal(_fingerprint(layers)):
        _KEPT[first] = _Packed(layers)
    return _KEPT[first]


_KEPT: weakref.WeakKeyDictionary[Any, _Packed] = weakref.WeakKeyDictionary()


class _Joined:
    """Layers that share an input, with their LoRAs side by side: down [ranks, inputs] and
    up [outputs, ranks]."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self.packed, self.widths = _packed(layers), [len(layer.weight) for layer in layers]
        self.biases = [layer.bias for layer in layers]
        downs, ups = [], []
        for layer in layers:
            lora = adapted(layer)
            downs.append(lora.down if lora else layer.weight[:0])
            ups.append(lora.up * lora.scale if lora else layer.weight[:, :0])
        self.down, self.up = torch.cat(downs), torch.block_diag(*ups)

    def __call__(self, hidden: Tensor) -> list[Tensor]:
        out = self.packed(hidden)
        out.addmm_(linear(hidden, self.down), self.up.T, beta=1 / self.packed.scale)
        parts = zip(out.split(self.widths, 1), self.biases, strict=True)
        return [part if bias is None else part + bias for part, bias in parts]


class Frozen:
    """`cpu.project` without gradients, on the weights as they are when first used."""

    def __init__(self) -> None:
        self._joined: dict[Any, _Joined] = {}

    def __call__(self, layers: Sequence[Any], hidden: Tensor) -> list[Tensor]:
        if layers[0] not in self._joined:
            self._joined[layers[0]] = _Joined(layers)
        return self._joined[layers[0]](hidden)
