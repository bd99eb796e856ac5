"""How an edit, and gradient checkpointing, get into a transformers model.

For the length of one forward pass a block is replaced by a wrapper. A forward hook would not do:
it runs inside a checkpointed block, so the backward pass would run it again, with whatever mask
was current by then. The wrapper edits outside the checkpoint, and autograd keeps the mask.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from offtarget.policy.removal import Edit


class _Wrapped(nn.Module):
    def __init__(self, block: nn.Module, edit: Edit | None, mask: Tensor, recompute: bool) -> None:
        super().__init__()
        self._block, self._edit, self._mask, self._recompute = block, edit, mask, recompute

    def __getattr__(self, name: str) -> Any:
        # Some models read attributes, such as the kind of attention, off their blocks.
        block = self._modules["_block"]
        return block if name == "_block" else getattr(block, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._recompute:
            output = checkpoint(self._block, *args, use_reentrant=False, **kwargs)
        else:
            output = self._block(*args, **kwargs)
        if self._edit is None:
            return output
        hidden = output if isinstance(output, Tensor) else output[0]
        hidden = hidden.index_put((self._mask,), self._edit(hidden[self._mask]))
        return hidden if isinstance(output, Tensor) else (hidden, *output[1:])


@contextlib.contextmanager
def edited(
    blocks: nn.ModuleList, edit: Edit | None, mask: Tensor, recompute: bool = False
) -> Iterator[None]:
    """Apply `edit` where `mask` [batch, positions] is true, in the forward passes inside."""
    target = edit.block if edit else None
    plain = {index: block for index, block in enumerate(blocks) if recompute or index == target}
    for index, block in plain.items():
        blocks[index] = _Wrapped(block, edit if index == target else None, mask, recompute)
    try:
        yield
    finally:
        for index, block in plain.items():
            blocks[index] = block
