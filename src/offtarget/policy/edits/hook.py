"""How an edit, and gradient checkpointing, get into a transformers model.

For the length of one forward pass a block is replaced by a wrapper. A forward hook would not do:
it runs inside a checkpointed block, so the backward pass would run it again, with whatever mask
was current by then. The wrapper edits outside the checkpoint, and autograd keeps the mask.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from offtarget.errors import OfftargetError
from offtarget.policy.edits.edit import Edit, Edits, edits_at


class _Wrapped(nn.Module):
    """Stands in for `block`: it runs `call`, and then `change` on the stream that comes out."""

    def __init__(
        self, block: nn.Module, call: Callable[..., Any], change: Callable[[Tensor], Tensor] | None
    ) -> None:
        super().__init__()
        self._block, self._steps = block, (call, change)

    def __getattr__(self, name: str) -> Any:
        # Some models read attributes, such as the kind of attention, off their blocks.
        block = self._modules["_block"]
        return block if name == "_block" else getattr(block, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        call, change = self._steps
        output = call(*args, **kwargs)
        if change is None:
            return output
        return change(output) if isinstance(output, Tensor) else (change(output[0]), *output[1:])


def _change(edits: list[Edit], block: int, mask: Tensor, hidden: Tensor) -> Tensor:
    """`hidden` [batch, positions, width], with the edits applied in turn where `mask` is true."""
    if hidden.shape[:-1] != mask.shape:
        raise OfftargetError("the model's blocks do not pass on one residual stream")
    mask = mask.to(hidden.device)  # A stock model may be spread over several.
    rows = hidden[mask]
    for edit in edits:
        rows = edit(rows, block)
    return hidden.index_put((mask,), rows)


@contextlib.contextmanager
def edited(blocks: nn.ModuleList, edit: Edits, mask: Tensor, recomputed: int = 0) -> Iterator[None]:
    """Apply `edit` where `mask` [batch, positions] is true, in the forward passes inside.

    The first `recomputed` blocks are checkpointed.
    """
    originals = {}
    for index, block in enumerate(list(blocks)):
        call: Any = block
        if index < recomputed:
            call = functools.partial(checkpoint, call, use_reentrant=False)
        edits = edits_at(edit, index)
        change = functools.partial(_change, edits, index, mask) if edits else None
        if change or call is not block:
            originals[index], blocks[index] = block, _Wrapped(block, call, change)
    try:
        yield
    finally:
        for index, block in originals.items():
            blocks[index] = block
