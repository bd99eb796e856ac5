"""The fast path on a CPU: Llama's block on a flat list of tokens, with no padding and no repeats.

Nearly all of the time is then in matrix products. The reference is transformers' own model.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, silu

from offtarget.kernels.logprobs import Head, token_logprobs
from offtarget.policy.edits.edit import Edits, edits_at
from offtarget.policy.fast.blocks import adapted, obstacle
from offtarget.policy.fast.tree import Tree
from offtarget.policy.groups import Group, answers_of

FAMILIES = ("qwen3", "qwen2", "llama")
# A narrower model spends its time in Python, and not in products.
NARROWEST = 256
# Applies each of some layers, with its LoRA, to one input [tokens, width].
Project = Callable[[Sequence[Any], Tensor], list[Tensor]]
# Takes a block's number, queries, keys and values [tokens, heads, size], and the scale.
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]


def covers(model: Any) -> bool:
    """Whether this path computes what the model, with the adapter that it has now, does."""
    config = model.config.get_text_config()
    return (
        config.model_type in FAMILIES
        and config.hidden_size >= NARROWEST
        and (model.device.type, model.dtype) == ("cpu", torch.float32)
        and torch.backends.mkldnn.is_available()
        and not obstacle(model)
    )


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear`, by oneDNN. PyTorch's own calls MKL, which leaves AVX-512 unused on AMD's CPUs."""
    return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")


class _FrozenLinear(torch.autograd.Function):
    """A layer whose own weights take no gradient."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(weight)
        return product(hidden, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return product(gradient, context.saved_tensors[0].T), None, None


def project(layers: Sequence[Any], hidden: Tensor) -> list[Tensor]:
    """As PEFT's layers, but a LoRA's product is summed into the base's as it is made."""
    outputs = []
    for layer in layers:
        trained = any(
            each is not None and each.requires_grad for each in (layer.weight, layer.bias)
        )
        base = linear if trained else _FrozenLinear.apply
        out, lora = base(hidden, layer.weight, layer.bias), adapted(layer)
        if lora:
            out.addmm_(linear(hidden, lora.down), lora.up.T, alpha=lora.scale)
        outputs.append(out)
    return outputs


def _normed(norm: Any, hidden: Tensor) -> Tensor:
    return rms_norm(hidden, norm.weight.shape, norm.weight, norm.variance_epsilon)


def forward(
    model: Any,
    tokens: Tensor,
    positions: Tensor,
    attend: Attend,
    project: Project,
    change: Callable[[int, Tensor], Tensor] = lambda _, hidden: hidden,
) -> Tensor:
    """Last hidden states [tokens, width]. `change(block, hidden)` acts on each block's output."""
    decoder = model.base_model
    hidden = decoder.embed_tokens(tokens)
    cos, sin = (each[0, :, None] for each in decoder.rotary_emb(hidden, positions[None]))
    half = cos.shape[-1] // 2
    sin = torch.cat([-sin[..., :half], sin[..., half:]], -1)

    def rotated(heads: Tensor, norm: Any) -> Tensor:
        if norm:
            heads = _normed(norm, heads)
        return torch.addcmul(heads * cos, heads.roll(half, -1), sin)

    for index, block in enumerate(decoder.layers):
        attention, mlp = block.self_attn, block.mlp
        inputs = attention.q_proj, attention.k_proj, attention.v_proj
        projected = project(inputs, _normed(block.input_layernorm, hidden))
        query, key, value = (each.view(len(each), -1, attention.head_dim) for each in projected)
        query = rotated(query, getattr(attention, "q_norm", None))
        key = rotated(key, getattr(attention, "k_norm", None))
        attended = attend(index, query, key, value, attention.scaling).flatten(1)
        hidden = hidden + project([attention.o_proj], attended)[0]
        normed = _normed(block.post_attention_layernorm, hidden)
        gate, up = project([mlp.gate_proj, mlp.up_proj], normed)
        hidden = change(index, hidden + project([mlp.down_proj], silu(gate) * up)[0])
    return _normed(decoder.norm, hidden)


def edited(edit: Edits, nodes: Tensor, rows: Tensor, block: int, hidden: Tensor) -> Tensor:
    """Edit `hidden[nodes]`. An edit counts and records, so it is shown a row for each answer
    token: `rows` gives their places in `nodes`."""
    for each in edits_at(edit, block):
        order = torch.arange(len(rows))
        first = order[: len(nodes)].scatter_reduce(0, rows, order, "amin", include_self=False)
        hidden = hidden.index_put((nodes,), each(hidden.index_select(0, nodes[rows]), block)[first])
    return hidden


def predicting(model: Any, groups: Sequence[Group], edit: Edits) -> tuple[Tensor, Tensor]:
    """The distinct last hidden states that predict answer tokens, and which one each token has."""
    tree = Tree(
        [
            (group.prompt.tokens[:-1], group.prompt.tokens[-1:] + answer.tokens[:-1])
            for group in groups
            for answer in group.answers
        ]
    )
    change = functools.partial(edited, edit, tree.predicting, tree.rows)
    hidden = forward(
        model, tree.tokens, tree.positions, lambda _, *heads: tree.attend(*heads), project, change
    )
    return hidden.index_select(0, tree.predicting), tree.rows


def logprobs(
    model: Any, groups: Sequence[Group], temperature: float, edit: Edits, finish: Head
) -> Tensor:
    """As `Policy.logprobs`. The head is applied once for each distinct step of an answer.

    `finish` takes the output layer's logits to those that are scored.
    """
    hidden, rows = predicting(model, groups, edit)
    tokens = torch.tensor([token for answer in answers_of(groups) for token in answer.tokens])
    (nodes, following), places = torch.stack([rows, tokens]).unique(dim=1, return_inverse=True)

    def head(rows: Tensor) -> Tensor:
        return finish(project([model.get_output_embeddings()], rows)[0])

    scores = token_logprobs(head, hidden.index_select(0, nodes), following, temperature)
    return scores.index_select(0, places)
