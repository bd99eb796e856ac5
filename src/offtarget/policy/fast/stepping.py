"""The fast path's pass over one new token for each row, and the caches that it reads."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from offtarget.kernels import decoding, nucleus, products
from offtarget.kernels.decoding import Attention, Recurrence, Rows, Store
from offtarget.policy.edits.edit import Place
from offtarget.policy.fast.layout import Layout

# Is given a place and its values [rows, width], and changes them in place.
Change = Callable[[Place, Tensor], None]


class Kernels(NamedTuple):
    absorb: Callable[..., tuple[Tensor, Tensor, Tensor]] = products.absorb
    swiglu: Callable[..., Tensor] = products.swiglu
    attend: Callable[..., Tensor] = decoding.attend
    recur: Callable[..., Tensor] = decoding.recur
    choose: Callable[..., tuple[Tensor, Tensor]] = nucleus.choose


def kernels_for(device: torch.device) -> Kernels:
    """Triton's on a GPU, and elsewhere their references."""
    if device.type != "cuda":
        return Kernels()
    from offtarget.kernels.decoding_triton import attend
    from offtarget.kernels.nucleus_triton import choose
    from offtarget.kernels.products_triton import absorb, swiglu
    from offtarget.kernels.recurrence_triton import recur

    return Kernels(absorb, swiglu, attend, recur, choose)


class Stepper:
    """A model laid out for decoding. No address in it changes, so a graph of a step stays valid.

    Keys and values are kept in numbered places, and a recurrent block's state in numbered slots.
    """

    def __init__(self, model: Any, layout: Layout) -> None:
        self.model, self.layout, self.blocks = model, layout, layout.blocks
        # Two for each block, 16 bytes apart, or its kernels would be compiled for two alignments.
        self.addresses = torch.zeros(len(self.blocks), 2, 2, dtype=torch.int64, device=model.device)
        self.stores: list[list[Store]] = []
        attentions = [block.mixer for block in self.blocks if isinstance(block.mixer, Attention)]
        self.tile_rows = min((mixer.tile_rows for mixer in attentions), default=1)
        self.place_bytes, self.slot_bytes = self._bytes_for(1, 0), self._bytes_for(0, 1)

    def _caches(self, places: int, slots: int, device: Any) -> list[list[Tensor]]:
        dtype = self.model.dtype

        def of(mixer: Attention | Recurrence) -> list[Tensor]:
            if isinstance(mixer, Attention):
                shape = places, 2, mixer.key_heads, mixer.size
                return [torch.empty(shape, dtype=dtype, device=device)]
            shapes = mixer.taps.shape, mixer.state_shape
            return [
                torch.empty(slots, *each, dtype=torch.float32, device=device) for each in shapes
            ]

        return [of(block.mixer) for block in self.blocks]

    def _bytes_for(self, places: int, slots: int) -> int:
        return sum(each.nbytes for block in self._caches(places, slots, "meta") for each in block)

    def reserve(self, places: int, slots: int) -> None:
        caches = self._caches(places, slots, self.model.device)
        addresses = [[tensors[0].data_ptr(), tensors[-1].data_ptr()] for tensors in caches]
        self.addresses[:, :, 0] = torch.tensor(addresses)
        self.stores = [
            list(map(Store, tensors, cells))
            for tensors, cells in zip(caches, self.addresses, strict=True)
        ]

    def release(self) -> None:
        self.stores = []

    def keep(
        self, places: Tensor, slots: Tensor, lengths: Tensor, block: int, *kept: Tensor
    ) -> None:
        """Store a block's part of some packed prompts. places: [tokens]; the rest: [prompts]."""
        stores = [store.tensor for store in self.stores[block]]
        if isinstance(self.blocks[block].mixer, Attention):
            # The row may end in padding.
            stores[0].index_copy_(0, places, torch.stack(kept, 1)[: len(places)])
            return
        (inputs, states), width = kept, stores[0].shape[1]
        back = torch.arange(1, width + 1, device=lengths.device)
        positions, tokens = lengths[:, None] - back, lengths.cumsum(0)[:, None] - back
        last = inputs[tokens.clamp(min=0)].where(positions[..., None] >= 0, 0)
        stores[0][slots[:, None], positions % width] = last.float()
        stores[1][slots, :, : states.shape[2]] = states

    def begin(self, slots: Tensor, prompts: Tensor | None) -> None:
        """Overwrite the state in `slots` with that in the slots `prompts`, or with no past."""
        for block, stores in zip(self.blocks, self.stores, strict=True):
            for tensor, _ in () if isinstance(block.mixer, Attention) else stores:
                tensor[slots] = 0 if prompts is None else tensor[prompts]

    def __call__(
        self, ids: Tensor, rows: Rows, edited: Collection[Place], change: Change
    ) -> Tensor:
        """Last hidden states [rows, width]. `change` gets the output of each `edited` block."""
        absorb, swiglu, attend, recur, _ = kernels_for(ids.device)
        layout, epsilon = self.layout, self.model.config.get_text_config().rms_norm_eps
        hidden, product = self.model.get_input_embeddings()(ids).float(), None
        cos, sin = layout.rotary(rows.prompt_length + rows.written)
        for index, (block, stores) in enumerate(zip(self.blocks, self.stores, strict=True)):
            inputs, output, gate_and_up, down = (each.product for each in layout.joined[index])
            norm = epsilon, block.dtype
            hidden, *normed = absorb(hidden, product, block.mixer_gain, *norm)
            if isinstance(block.mixer, Attention):
                mixed = attend(inputs(*normed), block.mixer, cos, sin, rows, *stores)
            else:
                mixed = recur(inputs(*normed), block.mixer, rows, *stores, block.dtype)
            hidden, *normed = absorb(hidden, output(mixed), block.mlp_gain, *norm)
            product = down(swiglu(gate_and_up(*normed), block.dtype))
            if index in edited:
                hidden, product = absorb(hidden, product, layout.gain, *norm)[0], None
                change(index, hidden)
        hidden = absorb(hidden, product, layout.gain, *norm)[0]
        return rms_norm(hidden, layout.gain.shape, layout.gain, epsilon).to(self.model.dtype)
