"""From hidden states to one number a token, without holding a batch's full logits."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

Head = Callable[[Tensor], Tensor]
CHUNK_ROWS = 1024
# Without the fused kernel a row's logits are held several times in fp32, and a GPU has little room.
_UNFUSED_GPU_ROWS = 256


def pick(logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    # Dividing by 1 would be a pass over all logits, forward and backward, for nothing.
    scaled = logits.float() if temperature == 1 else logits.float() / temperature
    return scaled.log_softmax(-1).gather(-1, tokens[:, None])[:, 0]


def token_logprobs(
    head: Head,
    hidden: Tensor,
    tokens: Tensor,
    temperature: float,
    fused: bool = False,
    keep_logits: bool = False,
) -> Tensor:
    """hidden: [rows, width]; tokens: [rows]. Returns [rows] in fp32.

    With `keep_logits` the backward pass is spared computing them again, at the cost of memory.
    """
    picking = pick
    if fused:
        from offtarget.kernels import logprobs_triton

        picking = logprobs_triton.pick

    def chunk(rows: Tensor, ids: Tensor) -> Tensor:
        return picking(head(rows), ids, temperature)

    return _in_chunks(chunk, hidden, tokens, fused=fused, keep=keep_logits)


def token_kl(head: Head, untouched: Tensor, changed: Tensor) -> Tensor:
    """KL(untouched || changed) over the vocabulary. Both: [rows, width]. Returns [rows]."""

    def chunk(untouched: Tensor, changed: Tensor) -> Tensor:
        before, after = (head(hidden).float().log_softmax(-1) for hidden in (untouched, changed))
        return (before.exp() * (before - after)).sum(-1)

    return _in_chunks(chunk, untouched, changed)


def _in_chunks(
    function: Callable[..., Tensor], *rows: Tensor, fused: bool = False, keep: bool = False
) -> Tensor:
    size = _UNFUSED_GPU_ROWS if rows[0].is_cuda and not fused else CHUNK_ROWS
    chunks = list(zip(*(tensor.split(size) for tensor in rows), strict=True))
    if keep or len(chunks) == 1 or not torch.is_grad_enabled():
        return torch.cat([function(*chunk) for chunk in chunks])
    # Recomputed in the backward pass, or autograd would keep every chunk's logits.
    return torch.cat([checkpoint(function, *chunk, use_reentrant=False) for chunk in chunks])
