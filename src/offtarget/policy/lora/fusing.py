"""From Tinker's layout to an exact adapter that stock PEFT and vLLM read.

The three A matrices of q, k and v are stacked and their B matrices go on a block diagonal, which
triples the rank. Every other LoRA is padded with zeros to that rank, and alpha is tripled too. One
rank and one alpha then describe the whole adapter, so a reader that ignores `rank_pattern` and
`alpha_pattern`, as vLLM does, still gets the scale right.
"""

from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor
from torch.nn.functional import pad

import offtarget.policy.loading as loading
from offtarget.errors import OfftargetError
from offtarget.policy.lora import adapters, multimodal, tinker
from offtarget.policy.tensors import write_tensors
from offtarget.records import references


def fuse(adapter: str, out: Path, base: str, text_base: Path | None = None) -> None:
    """Write the fused adapter to `out`, and the text-only base model to `text_base` if asked.

    The adapter's names are those of the model that it is for: `text_base`, or else `base`.
    """
    for folder in filter(None, (out, text_base)):
        if folder.exists() and (folder.is_file() or any(folder.iterdir())):
            raise OfftargetError(f"{folder} is not empty: choose a new folder")
    if text_base and text_base.resolve() == out.resolve():
        raise OfftargetError("the adapter and the text-only base each need a folder of their own")
    source = references.adapter_folder(adapter)
    base_folder = references.config_folder(base)
    model: Any = loading.without_weights(base_folder)
    tensors, config = adapters.inject_from(model, source), model.peft_config["default"]
    if not tinker.is_split(model):
        raise OfftargetError(f"{source} is not in Tinker's layout: stock PEFT loads it as it is")
    if config.rank_pattern or config.alpha_pattern or config.use_rslora or config.use_dora:
        raise OfftargetError(f"{source} is no plain LoRA with one rank and alpha, as Tinker's are")

    fused = _fused(tensors, model, config.r)
    if text_base:
        text_model, tokenizer = loading.read_model(references.model_folder(base), "auto")
        text_model.save_pretrained(text_base, save_original_format=False)
        tokenizer.save_pretrained(text_base)
    elif multimodal.has_text_part(loading.read_config(base_folder)):
        fused = multimodal.with_whole_names(fused)
    write_uniform(fused, Fraction(config.lora_alpha) / config.r, out, str(text_base or base))


def served(model: Any) -> dict[str, Tensor]:
    """The model's current adapter in PEFT's layout, with each LoRA's scale folded into its B."""
    configs = getattr(model, "peft_config", {}).values()
    if any(adapters.changes_base(config.to_dict()) for config in configs):
        raise OfftargetError(
            "the adapter's init_lora_weights changes the base weights, which vLLM reads as they "
            "are on the disk: set sampler=torch"
        )
    tensors = {}
    for name, tensor in adapters.stored(model).items():
        name = name.replace(tinker.TINKER_HEAD, tinker.HEAD)
        module, _, part = name.removeprefix(adapters.PREFIX).partition(".lora_")
        layer = model.get_submodule(module) if part in ("A.weight", "B.weight") else None
        if not isinstance(layer, LoraLinear) or layer.lora_variant:
            raise OfftargetError(f"{name} is no part of a plain LoRA: set sampler=torch")
        scale = layer.scaling["default"] if part == "B.weight" else 1
        tensors[name] = (tensor.detach() * scale).cpu()
    return _fused(tensors, model, largest_rank(tensors)) if tinker.is_split(model) else tensors


def largest_rank(tensors: Mapping[str, Tensor]) -> int:
    return max((len(t) for name, t in tensors.items() if ".lora_A." in name), default=0)


def write_uniform(
    tensors: Mapping[str, Tensor], scale: Fraction | int, out: Path, base: str | None = None
) -> None:
    """Write an adapter whose LoRAs are all padded to one rank."""
    rank = largest_rank(tensors)
    write_tensors(out / adapters.WEIGHTS, {k: _padded(k, v, rank) for k, v in tensors.items()})
    alpha: Any = scale * rank
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=base,
        r=rank,
        lora_alpha=int(alpha) if alpha == int(alpha) else float(alpha),  # type: ignore[arg-type]
        target_modules=sorted({name.split(".")[-3] for name in tensors}),
    )
    adapters.write_config(config, out)


def _fused(tensors: dict[str, Tensor], model: Any, rank: int) -> dict[str, Tensor]:
    """One LoRA for each fused projection, in place of its three, and PEFT's name for the head."""
    fused = {name.replace(tinker.TINKER_HEAD, tinker.HEAD): t for name, t in tensors.items()}
    mixers = {name.rsplit(".", 3)[0] for name in fused if name.split(".")[-3] in tinker.PARTS}
    dtype = next(iter(fused.values())).dtype
    for mixer in sorted(mixers):
        downs, ups = [], []
        for part in (f"{mixer}.{part}" for part in tinker.PARTS):
            # A part that has no LoRA gets one of zeros.
            rows, columns = model.get_submodule(part.removeprefix(adapters.PREFIX)).weight.shape
            downs.append(
                fused.pop(f"{part}.lora_A.weight", torch.zeros(rank, columns, dtype=dtype))
            )
            ups.append(fused.pop(f"{part}.lora_B.weight", torch.zeros(rows, rank, dtype=dtype)))
        fused[f"{mixer}.{tinker.FUSED}.lora_A.weight"] = torch.cat(downs)
        fused[f"{mixer}.{tinker.FUSED}.lora_B.weight"] = torch.block_diag(*ups)
    return fused


def _padded(name: str, tensor: Tensor, rank: int) -> Tensor:
    """A is [rank, inputs] and B is [outputs, rank]."""
    if ".lora_A." in name:
        return pad(tensor, (0, 0, 0, rank - tensor.shape[0]))
    return pad(tensor, (0, rank - tensor.shape[1]))
