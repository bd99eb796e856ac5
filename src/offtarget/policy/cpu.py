"""The fast path on a CPU: Llama's block on a flat list of tokens, with no padding and no repeats.

Nearly all of the time is then in matrix products. The reference is transformers' own model.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm, silu

from offtarget.kernels.logprobs import token_logprobs
from offtarget.policy.groups import Group, answers_of
from offtarget.policy.removal import Edits, edits_at
from offtarget.policy.tree import Tree

if TYPE_CHECKING:
    from offtarget.policy.model import Policy

FAMILIES = ("qwen3", "qwen2", "llama")
# A narrower model spends its time in Python, and not in products.
NARROWEST = 256
# Applies a layer and its LoRA to [tokens, width].
Project = Callable[[Any, Tensor], Tensor]
# Takes a block's number, queries, keys and values [tokens, heads, size], and the scale.
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]


def covers(model: Any) -> bool:
    """Whether this path computes what the model, with the adapter that it has now, does."""
    config = model.config.get_text_config()
    if config.model_type not in FAMILIES or config.hidden_size < NARROWEST:
        return False
    layers = [each for each in model.modules() if hasattr(each, "base_layer")]
    return (
        (model.device.type, model.dtype, config.hidden_act) == ("cpu", torch.float32, "silu")
        and torch.backends.mkldnn.is_available()
        and not set(getattr(config, "layer_types", None) or []) - {"full_attention"}
        and config.rope_parameters["rope_type"] not in ("dynamic", "longrope")
        and not any(hasattr(each, "modules_to_save") for each in model.modules())
        and all(
            type(each) is LoraLinear and not (each.lora_variant or any(each.lora_bias.values()))
            for each in layers
        )
    )


def _lora(layer: Any) -> tuple[Tensor, Tensor, float]:
    return layer.lora_A.default.weight, layer.lora_B.default.weight, layer.scaling["default"]


def project(layer: Any, hidden: Tensor) -> Tensor:
    """As PEFT's layer, but the LoRA's product is summed into the base's as it is made."""
    out = linear(hidden, layer.weight, layer.bias)
    if not isinstance(layer, LoraLinear):
        return out
    down, up, scale = _lora(layer)
    return out.addmm_(linear(hidden, down), up.T, alpha=scale)


class Folded:
    """`project` without gradients, on copies of the weights as they are when first used.

    A copy has the LoRA added, in fp32, and is laid out as oneDNN reads it. For the few rows of a
    decoding step, laying it out each time would take as long as the product.
    """

    def __init__(self) -> None:
        self._weights: dict[nn.Module, Tensor] = {}

    def __call__(self, layer: Any, hidden: Tensor) -> Tensor:
        if layer not in self._weights:
            weight = layer.weight
            if isinstance(layer, LoraLinear):
                down, up, scale = _lora(layer)
                weight = torch.addmm(weight, up, down, alpha=scale)
            self._weights[layer] = torch.ops.mkldnn._reorder_linear_weight(weight, 64)
        weight = self._weights[layer]
        return torch.ops.mkldnn._linear_pointwise(hidden, weight, layer.bias, "none", [], "")


def _normed(norm: Any, hidden: Tensor) -> Tensor:
    return rms_norm(hidden, norm.weight.shape, norm.weight, norm.variance_epsilon)


def forward(
    policy: "Policy",
    tokens: Tensor,
    positions: Tensor,
    attend: Attend,
    project: Project,
    change: Callable[[int, Tensor], Tensor] = lambda _, hidden: hidden,
) -> Tensor:
    """Last hidden states [tokens, width]. `change(block, hidden)` acts on each block's output."""
    decoder = policy.model.base_model
    hidden = decoder.embed_tokens(tokens)
    cos, sin = (each[0, :, None] for each in decoder.rotary_emb(hidden, positions[None]))
    half = cos.shape[-1] // 2
    sin = torch.cat([-sin[..., :half], sin[..., half:]], -1)

    def heads(own: Any, name: str, normed: Tensor) -> Tensor:
        out = project(getattr(own, f"{name}_proj"), normed).unflatten(1, (-1, own.head_dim))
        if name == "v":
            return out
        out = _normed(norm, out) if (norm := getattr(own, f"{name}_norm", None)) else out
        return torch.addcmul(out * cos, out.roll(half, -1), sin)

    block: Any
    for index, block in enumerate(policy.blocks):
        own, mlp, normed = block.self_attn, block.mlp, _normed(block.input_layernorm, hidden)
        query, key, value = (heads(own, name, normed) for name in "qkv")
        attended = attend(index, query, key, value, own.scaling).flatten(1)
        hidden = hidden + project(own.o_proj, attended)
        normed = _normed(block.post_attention_layernorm, hidden)
        gated = silu(project(mlp.gate_proj, normed)) * project(mlp.up_proj, normed)
        hidden = change(index, hidden + project(mlp.down_proj, gated))
    return _normed(decoder.norm, hidden)


def edited(edit: Edits, nodes: Tensor, rows: Tensor, block: int, hidden: Tensor) -> Tensor:
    """Edit `hidden[nodes]`. An edit counts and records, so it is shown a row for each answer
    token: `rows` gives their places in `nodes`."""
    for each in edits_at(edit, block):
        order = torch.arange(len(rows))
        first = order[: len(nodes)].scatter_reduce(0, rows, order, "amin", include_self=False)
        hidden = hidden.index_put((nodes,), each(hidden.index_select(0, nodes[rows]), block)[first])
    return hidden


def predicting(policy: "Policy", groups: Sequence[Group], edit: Edits) -> tuple[Tensor, Tensor]:
    """The distinct last hidden states that predict answer tokens, and which one each token has."""
    tree = Tree(
        [
            (group.prompt.tokens[:-1], group.prompt.tokens[-1:] + answer.tokens[:-1])
            for group in groups
            for answer in group.answers
        ]
    )
    policy.check(edit)
    change = functools.partial(edited, edit, tree.predicting, tree.rows)
    hidden = forward(
        policy, tree.tokens, tree.positions, lambda _, *own: tree.attend(*own), project, change
    )
    return hidden.index_select(0, tree.predicting), tree.rows


def logprobs(policy: "Policy", groups: Sequence[Group], temperature: float, edit: Edits) -> Tensor:
    """As `Policy.logprobs`. The head is applied once for each distinct step of an answer."""
    hidden, rows = predicting(policy, groups, edit)
    tokens = torch.tensor([token for answer in answers_of(groups) for token in answer.tokens])
    (nodes, following), places = torch.stack([rows, tokens]).unique(dim=1, return_inverse=True)

    def head(rows: Tensor) -> Tensor:
        return policy.bar(project(policy.model.get_output_embeddings(), rows))

    scores = token_logprobs(head, hidden.index_select(0, nodes), following, temperature)
    return scores.index_select(0, places)
