"""The gated delta rule of Qwen3.5's recurrent blocks, over texts packed into one row.

For each head and token: `S = exp(decay) S`, then `S += rate k (v - k S)`, and the output is
`q S / sqrt(size)`. Queries and keys are [tokens, key heads, size], of unit length; values are
[tokens, heads, size]; decays and rates are [tokens, heads]. Each text starts from `S = 0`.
"""

import functools
import importlib
import importlib.util
import logging
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

log = logging.getLogger(__name__)

# fla would time its kernels' variants in each process, and they add in different orders, so a
# resumed run would not replay. These, for Hopper, are from its own lists: sizes, warps, stages.
_VARIANTS: dict[str, tuple[dict[str, int], int, int]] = {
    "utils.cumsum:chunk_local_cumsum_scalar_kernel": ({}, 2, 3),
    "gated_delta_rule.chunk_fwd_intra:{}_fwd_kernel_intra_sub_chunk": ({"BK": 64}, 1, 2),
    "gated_delta_rule.chunk_fwd_intra:{}_fwd_kernel_inter_solve": ({"BK": 64, "BV": 64}, 2, 1),
    "gated_delta_rule.chunk_fwd_wy:{}_fwd_kernel_wy": ({}, 4, 3),
    "common.chunk_delta_h:{}_fwd_kernel_h_blockdim64": ({"BV": 64}, 4, 2),
    "common.chunk_o:chunk_fwd_kernel_o": ({"BK": 64, "BV": 64}, 4, 3),
    "common.chunk_o:chunk_bwd_kernel_dv_local": ({}, 4, 2),
    "common.chunk_delta_h:{}_bwd_kernel_dhu_blockdim64": ({"BV": 32}, 4, 2),
    "gated_delta_rule.chunk_bwd_wy:{}_bwd_kernel_wy_dqkg": ({"BK": 64, "BV": 128}, 4, 1),
}


def _stock_module() -> Any:
    """Qwen3.5's module, imported with fla hidden: it would give fla even a CPU's tensors."""
    hidden = "fla" not in sys.modules
    if hidden:
        sys.modules["fla"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("transformers.models.qwen3_5.modeling_qwen3_5")
    finally:
        if hidden:
            del sys.modules["fla"]


_QWEN = _stock_module()


@dataclass
class Texts:
    """The lengths of a row's texts, none of them 0, and where they start and end: [texts + 1]."""

    lengths: list[int]
    bounds: Tensor
    bounds_on_host: Tensor

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> "Texts":
        bounds = torch.tensor([0, *accumulate(lengths)])
        return cls(list(lengths), bounds.to(device, non_blocking=True), bounds)


def plain(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, rate: Tensor, texts: Texts
) -> tuple[Tensor, Tensor]:
    """The outputs, and each text's last state [texts, heads, key size, value size] in fp32."""
    query, key = (x.repeat_interleave(value.shape[1] // x.shape[1], 1) for x in (query, key))
    # Padding has no decay and a rate of 0, so it leaves the state as it is.
    rows = (pad_sequence(x.split(texts.lengths), True) for x in (query, key, value, decay, rate))
    out, states = _QWEN.torch_chunk_gated_delta_rule(*rows, output_final_state=True)
    return torch.cat([row[:length] for row, length in zip(out, texts.lengths, strict=True)]), states


def chunked(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, rate: Tensor, texts: Texts
) -> tuple[Tensor, Tensor]:
    """As `plain`, by fla's kernels on a GPU. They multiply fp32 inputs in TF32."""
    if not (query.is_cuda and (kernel := _fla())):
        return plain(query, key, value, decay, rate, texts)

    def run(dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        out, states = kernel(
            *(each.to(dtype)[None] for each in (query, key, value)),
            *(decay[None], rate[None]),
            output_final_state=True,
            cu_seqlens=texts.bounds,
            cu_seqlens_cpu=texts.bounds_on_host,
        )
        return out.squeeze(0), states.detach()

    if query.dtype == torch.bfloat16 or not torch.is_grad_enabled():
        return run(query.dtype)
    # In fp32 the backward kernels need too much shared memory, so the gradient is taken in bf16.
    with torch.no_grad():
        out, states = run(query.dtype)
    rounded, _ = run(torch.bfloat16)
    return out + (rounded - rounded.detach()), states


@functools.cache
def _fla() -> Callable[..., tuple[Tensor, Tensor]] | None:
    if not importlib.util.find_spec("fla"):
        log.warning("recurrent blocks train several times slower without offtarget's gpu extra")
        return None
    import triton
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    if torch.cuda.get_device_capability()[0] != 9:
        return chunk_gated_delta_rule
    for path, (sizes, warps, stages) in _VARIANTS.items():
        module, name = path.format("chunk_gated_delta_rule").split(":")
        kernel = getattr(importlib.import_module(f"fla.ops.{module}"), name)
        while not isinstance(kernel, triton.runtime.Autotuner):
            kernel = kernel.fn
        kernel.configs = [triton.Config(sizes, num_warps=warps, num_stages=stages)]
    return chunk_gated_delta_rule
