"""The fast path's pass over one new token for each row, and the caches that it reads."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from offtarget.kernels import decoding, nucleus, products
from offtarget.kernels.decoding import Attention, Rows, Store
from offtarget.kernels.lora import wide_product
from offtarget.kernels.products import TILE, Product
from offtarget.policy.edits.edit import Edits, edits_at
from offtarget.policy.fast import blocks


class Joined:
    """Projections of one input as one matrix, with their LoRAs' first halves as further rows.

    The model's frozen weights become views of that matrix, so it takes no more memory.
    """

    def __init__(self, modules: Sequence[Any]) -> None:
        self.modules, first = modules, modules[0].weight
        self.bounds = (0, *accumulate(len(module.weight) for module in modules))
        ranks = [len(own.down) for module in modules if (own := blocks.adapted(module))]
        rank, outputs = 1 << (max([TILE, *ranks]) - 1).bit_length(), self.bounds[-1]
        padded = -(-outputs // TILE) * TILE
        self.matrix = first.new_zeros(padded + rank * len(modules), first.shape[1])
        self.up, self.downs = first.new_zeros(outputs, rank), self.matrix[padded:].split(rank)
        self.bias = None
        for module, start in zip(modules, self.bounds, strict=False):
            rows = slice(start, start + len(module.weight))
            self.matrix[rows] = module.weight
            if not module.weight.requires_grad:
                module.weight.data = self.matrix[rows]
            if module.bias is not None:
                self.bias = first.new_zeros(outputs).float() if self.bias is None else self.bias
                self.bias[rows] = module.bias

    def refresh(self) -> None:
        """Copy the LoRAs as they are now."""
        for module, down, start in zip(self.modules, self.downs, self.bounds, strict=False):
            if own := blocks.adapted(module):
                down[: len(own.down)] = own.down
                self.up[start : start + len(own.up), : len(own.down)] = own.up * own.scale

    def __call__(self, inputs: Tensor, squares: Tensor | None = None) -> Product:
        # The sums stay in fp32 until the LoRA has been added to them.
        return Product(wide_product(inputs, self.matrix), self.up, self.bias, squares, self.bounds)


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

    def __init__(self, model: Any) -> None:
        self.model, self.config = model, model.config.get_text_config()
        self.blocks, self.rotary = blocks.read(model), blocks.Rotary(model)
        self.gain = blocks.gain(model.base_model.norm, self.config)
        self.joined = [list(map(Joined, own.projections)) for own in self.blocks]
        # Two for each block, 16 bytes apart, or its kernels would be compiled for two alignments.
        self.addresses = torch.zeros(len(self.blocks), 2, 2, dtype=torch.int64, device=model.device)
        self.stores: list[list[Store]] = []

    def refresh(self) -> None:
        for block in self.joined:
            for each in block:
                each.refresh()

    @property
    def tile_rows(self) -> int:
        mixers = (block.mixer for block in self.blocks)
        return min((own.tile_rows for own in mixers if isinstance(own, Attention)), default=1)

    def _caches(self, places: int, slots: int, device: Any) -> list[list[Tensor]]:
        def empty(*shape: int, dtype: torch.dtype = self.model.dtype) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=device)

        return [
            [empty(places, 2, own.key_heads, own.size)]
            if isinstance(own := block.mixer, Attention)
            else [
                empty(slots, *own.taps.shape, dtype=torch.float32),
                empty(slots, own.heads, own.key_size, own.size, dtype=torch.float32),
            ]
            for block in self.blocks
        ]

    def bytes_for(self, places: int, slots: int) -> int:
        return sum(each.nbytes for block in self._caches(places, slots, "meta") for each in block)

    def reserve(self, places: int, slots: int) -> None:
        caches = self._caches(places, slots, self.model.device)
        addresses = [[own[0].data_ptr(), own[-1].data_ptr()] for own in caches]
        self.addresses[:, :, 0] = torch.tensor(addresses)
        self.stores = [
            list(map(Store, own, cells)) for own, cells in zip(caches, self.addresses, strict=True)
        ]

    def release(self) -> None:
        self.stores = []

    def keep(
        self, places: Tensor, slots: Tensor, lengths: Tensor, block: int, *kept: Tensor
    ) -> None:
        """Store a block's part of some packed prompts. places: [tokens]; the rest: [prompts]."""
        stores = [store.tensor for store in self.stores[block]]
        if isinstance(self.blocks[block].mixer, Attention):
            stores[0][places] = torch.stack(kept, 1)
            return
        (inputs, states), width = kept, stores[0].shape[1]
        back = torch.arange(1, width + 1, device=lengths.device)
        positions, tokens = lengths[:, None] - back, lengths.cumsum(0)[:, None] - back
        last = inputs[tokens.clamp(min=0)].where(positions[..., None] >= 0, 0)
        stores[0][slots[:, None], positions % width], stores[1][slots] = last.float(), states

    def begin(self, slots: Tensor, prompts: Tensor | None) -> None:
        """Overwrite the state in `slots` with that in the slots `prompts`, or with no past."""
        for block, stores in zip(self.blocks, self.stores, strict=True):
            for tensor, _ in () if isinstance(block.mixer, Attention) else stores:
                tensor[slots] = 0 if prompts is None else tensor[prompts]

    def __call__(self, ids: Tensor, rows: Rows, edit: Edits, mask: Tensor) -> Tensor:
        """Last hidden states [rows, width], edited where `mask` is true."""
        absorb, swiglu, attend, recur, _ = kernels_for(ids.device)
        epsilon = self.config.rms_norm_eps
        hidden, product = self.model.get_input_embeddings()(ids).float(), None
        cos, sin = self.rotary(rows.prompt_length + rows.written)
        for index, (block, stores) in enumerate(zip(self.blocks, self.stores, strict=True)):
            inputs, output, gate_and_up, down = self.joined[index]
            norm = epsilon, block.dtype
            hidden, *normed = absorb(hidden, product, block.mixer_gain, *norm)
            if isinstance(block.mixer, Attention):
                mixed = attend(inputs(*normed), block.mixer, cos, sin, rows, *stores)
            else:
                mixed = recur(inputs(*normed), block.mixer, rows, *stores, block.dtype)
            hidden, *normed = absorb(hidden, output(mixed), block.mlp_gain, *norm)
            product = down(swiglu(gate_and_up(*normed), block.dtype))
            for each in edits_at(edit, index):
                whole = absorb(hidden, product, self.gain, *norm)[0]
                hidden, product = each.masked(whole, mask, index), None
        hidden = absorb(hidden, product, self.gain, *norm)[0]
        return rms_norm(hidden, self.gain.shape, self.gain, epsilon).to(self.model.dtype)
