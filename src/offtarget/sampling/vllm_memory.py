"""How much of a GPU vLLM gets, beside the trainer's copy of the model."""

import math
from typing import Any, NamedTuple

from offtarget.policy.fast.blocks import head_size

# What vLLM takes by default, on a card where that is enough.
USUAL_SHARE = 0.35
# For its activations, its graphs and the adapter. An estimate.
_WORKING_BYTES = 2 << 30
# Its cache should hold this many of the longest texts. Answers that do not fit wait their turn.
_TEXTS = 4


class Card(NamedTuple):
    """A GPU's memory in bytes, before vLLM starts."""

    free: int
    total: int


def needed_bytes(model: Any, length: int) -> int:
    """For vLLM's copy of the weights, its work, and a cache for a few texts of `length` tokens."""
    config = model.config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    per_token = 2 * config.num_hidden_layers * heads * head_size(config) * model.dtype.itemsize
    weights = sum(each.nbytes for each in model.parameters() if not each.requires_grad)
    return weights + _WORKING_BYTES + _TEXTS * length * per_token


def default_share(needed: int, card: Card) -> float:
    """The usual share of the card, or more if the model needs more."""
    return max(USUAL_SHARE, _share(needed, card))


def advice(share: float, needed: int, card: Card) -> str:
    """What to do when vLLM could not start in `share` of the card's memory."""
    least, most = _share(needed, card), math.floor(100 * card.free / card.total) / 100
    fault = (
        f"vLLM does not fit in vllm_memory={share:g} of the GPU's {card.total / 2**30:.0f} GiB. "
        f"It needs about {least:g}, and {most:g} is free"
    )
    if least > most:
        return f"{fault}: set sampler=torch, which holds the model only once"
    if share > most:
        return f"{fault}: lower vllm_memory, or set sampler=torch"
    return f"{fault}: raise vllm_memory, or set sampler=torch"


def _share(needed: int, card: Card) -> float:
    return math.ceil(100 * needed / card.total) / 100
