"""A model's weights as the GPU's fast path multiplies them, in sampling and in the update alike."""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor

import offtarget.policy.passes as passes
from offtarget.kernels import lora
from offtarget.kernels.lora import Part, Stacked
from offtarget.kernels.products import TILE, Product
from offtarget.policy.fast import blocks


class Joined:
    """Projections of one input as one matrix, with their LoRAs' first halves as further rows.

    The model's frozen weights become views of that matrix, so it takes no more memory.
    """

    @torch.no_grad()
    def __init__(self, modules: Sequence[Any]) -> None:
        self.modules, first = modules, modules[0].weight
        self.bounds = (0, *accumulate(len(module.weight) for module in modules))
        self.loras = [blocks.adapted(module) for module in modules]
        longest = max([TILE, *(len(each.down) for each in self.loras if each)])
        rank, outputs = 1 << (longest - 1).bit_length(), self.bounds[-1]
        padded = -(-outputs // TILE) * TILE
        self.matrix = first.new_zeros(padded + rank * len(modules), first.shape[1])
        biased = any(module.bias is not None for module in modules)
        self.bias = first.new_zeros(outputs, dtype=torch.float32) if biased else None
        parts = []
        for index, (module, adapted) in enumerate(zip(modules, self.loras, strict=True)):
            rows = slice(self.bounds[index], self.bounds[index + 1])
            self.matrix[rows] = module.weight
            if not module.weight.requires_grad:
                module.weight.data = self.matrix[rows]
            if self.bias is not None and module.bias is not None:
                self.bias[rows] = module.bias
            if adapted:
                parts.append(
                    Part(adapted, rows, slice(index * rank, index * rank + len(adapted.down)))
                )
        up = first.new_zeros(outputs, rank * len(modules))
        self.stacked = Stacked(self.matrix[:outputs], self.matrix[padded:], up, parts)

    def product(self, inputs: Tensor, squares: Tensor | None = None) -> Product:
        """For a decoding step. The sums stay in fp32 until the LoRA has been added to them."""
        raw = lora.wide_product(inputs, self.matrix)
        return Product(raw, self.stacked.up, self.bias, squares, self.bounds)

    def project_apart(self, inputs: Tensor) -> Tensor:
        """Module by module and in fp32. Here the base weights get a gradient too."""
        outputs = []
        for module, adapted in zip(self.modules, self.loras, strict=True):
            output = lora.project_wide(inputs.float(), module.weight, adapted)
            outputs.append(output if module.bias is None else output + module.bias)
        return torch.cat(outputs, 1).to(inputs.dtype)


class _Ups:
    """The second halves of sets of projections that are laid out alike, as one tensor
    [sets, outputs, ranks]. One copy then fills a part of all of them."""

    def __init__(self, sets: Sequence[Joined]) -> None:
        self.tensor = torch.stack([each.stacked.up for each in sets])
        for each, up in zip(sets, self.tensor, strict=True):
            each.stacked = each.stacked._replace(up=up)
        self.parts = list(zip(*(each.stacked.parts for each in sets), strict=True))

    @staticmethod
    def kind(joined: Joined) -> str:
        places = [(part.outputs, part.ranks, part.lora.scale) for part in joined.stacked.parts]
        return repr((joined.stacked.up.shape, joined.stacked.up.dtype, places))

    def fill(self) -> None:
        for alike in self.parts:
            (*_, scale), outputs, ranks = alike[0]
            ups = torch.stack([part.lora.up for part in alike])
            self.tensor[:, outputs, ranks] = ups if scale == 1 else ups * scale


class Layout:
    """It is kept from pass to pass, because reading a model takes longer than a small pass does.

    `joined` has each block's four sets of projections. `trains_base` says whether anything but
    a LoRA is trained.
    """

    def __init__(self, model: Any) -> None:
        self.blocks, self.rotary = blocks.read(model), blocks.Rotary(model)
        self.gain = blocks.gain(model.base_model.norm, model.config.get_text_config())
        self.joined = [list(map(Joined, block.projections)) for block in self.blocks]
        self.shape, self.held_bytes = passes.shape_of(model), passes.held_bytes(model)
        self._base = [each for name, each in model.named_parameters() if ".lora_" not in name]
        self.trains_base = any(each.requires_grad for each in self._base)
        self._scalings = [each.scaling for each in model.modules() if blocks.adapted(each)]
        # PEFT gives a model a new one with each adapter.
        self._adapter = getattr(model, "peft_config", None)
        self._state = self._read_state()

        kinds = defaultdict(list)
        for each in chain(*self.joined):
            kinds[_Ups.kind(each)].append(each)
        self._ups = [_Ups(alike) for alike in kinds.values()]
        self._stacks = [each.stacked for each in chain(*self.joined)]
        pairs = [(stack, part) for stack in self._stacks for part in stack.parts]
        self._loras = [part.lora for _, part in pairs]
        self._downs = [stack.down[part.ranks] for stack, part in pairs]
        self._flat = [half.view(-1) for stack in self._stacks for half in (stack.down, stack.up)]

    @classmethod
    def of(cls, model: Any) -> "Layout":
        """With the adapter as it is now. It is made anew if any other weight may differ."""
        layout = _KEPT.get(model)
        if not (layout and layout._matches(model)):
            if layout:
                _KEPT.pop(model)._release()
            with torch.inference_mode(False):  # A later pass may need gradients.
                layout = cls(model)
            if not layout.trains_base:
                _KEPT[model] = layout
        layout._copy_loras()
        return layout

    def _matches(self, model: Any) -> bool:
        same_adapter = self._adapter is getattr(model, "peft_config", None)
        return same_adapter and self._state == self._read_state()

    def _release(self) -> None:
        """A sampler may still hold this layout, and the card would then hold the weights twice."""
        self.joined, self._stacks, self._downs, self._ups, self._flat = [], [], [], [], []

    def _read_state(self) -> object:
        weights = [(each.data_ptr(), each._version, each.requires_grad) for each in self._base]
        return weights, [each["default"] for each in self._scalings]

    @torch.no_grad()
    def _copy_loras(self) -> None:
        if self._loras:
            torch._foreach_copy_(self._downs, [each.down for each in self._loras])
        for each in self._ups:
            each.fill()

    def stacks(self) -> list[list[Stacked]]:
        """Each block's projections for one pass.

        With gradients on it gets LoRAs of its own, since another pass may load other weights
        before its backward pass.
        """
        stacks = self._stacks
        if torch.is_grad_enabled():
            copies = iter(torch.cat(self._flat).split([len(each) for each in self._flat]))
            stacks = [
                Stacked(weight, next(copies).view_as(down), next(copies).view_as(up), parts)
                for weight, down, up, parts in stacks
            ]
        sets = len(self.joined[0])
        return [stacks[start : start + sets] for start in range(0, len(stacks), sets)]


_KEPT: weakref.WeakKeyDictionary[Any, Layout] = weakref.WeakKeyDictionary()
