"""The fast path on CUDA: transformers' own blocks, compiled, on tokens packed into one row."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.fx.experimental import _config as shape_config
from transformers import AttentionInterface

from offtarget.kernels import packed
from offtarget.kernels.packed import Attend
from offtarget.policy import hook
from offtarget.policy.groups import Group
from offtarget.policy.removal import Edits

if TYPE_CHECKING:
    from offtarget.policy.model import Policy

FAMILIES = ("qwen3", "qwen2", "llama")
_ATTENTION = "offtarget"
# For a chunk of logits and its gradient.
_RESERVE_BYTES = 3 << 30


def obstacle(model: Any) -> str:
    """Why the fast path does not cover this model, if it does not."""
    config = model.config.get_text_config()
    if config.model_type not in FAMILIES:
        return f"it is a {config.model_type}, and not one of {', '.join(FAMILIES)}"
    if set(getattr(config, "layer_types", None) or []) - {"full_attention"}:
        return "it has sliding-window attention"
    if config.rope_parameters["rope_type"] in ("dynamic", "longrope"):
        return "its rotary embedding changes with the length"
    if head_size(config) not in (16, 32, 64, 128):
        return f"its heads have size {head_size(config)}"
    if model.device.type == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        return "the GPU is older than Ampere"
    return ""


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _attention(
    _: nn.Module, *inputs: Tensor, scaling: float, attend: Attend, kept: list[Tensor], **__: Any
) -> tuple[Tensor, None]:
    query, key, value = (each[0].transpose(0, 1).to(inputs[2].dtype) for each in inputs[:3])
    if not torch.is_grad_enabled():
        kept += [key, value]
    return attend(query, key, value, scaling)[None], None


AttentionInterface.register(_ATTENTION, _attention)


def _block(block: nn.Module, hidden: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Any:
    """The block's output and, without gradients, its keys and values."""
    kept: list[Tensor] = []
    return block.forward(hidden, position_embeddings=(cos, sin), attend=attend, kept=kept), kept


@functools.cache
def _compiled() -> Callable[..., Any]:
    """One compilation serves every block and length. Kernels are not chosen by timing them."""
    options: dict[str, Any] = {"deterministic": True}
    block = torch.compile(_block, fullgraph=True, dynamic=True, options=options)
    # Or sizes that happen to be equal at first would be taken for one, and compile again later.
    block = shape_config.patch(use_duck_shape=False)(block)  # type: ignore[attr-defined]
    return torch._dynamo.config.patch(recompile_limit=64, specialize_float=True)(block)


def mixed_precision(model: Any) -> torch.autocast:
    """A LoRA is stored in fp32, and multiplied in the model's own type."""
    return torch.autocast(model.device.type, torch.bfloat16, model.dtype == torch.bfloat16, False)


def forward(
    policy: "Policy",
    ids: Tensor,
    positions: Tensor,
    attends: Sequence[Attend],
    edit: Edits,
    mask: Tensor,
    store: Callable[[int, Tensor, Tensor], None] | None = None,
) -> Tensor:
    """Last hidden states [tokens, width]. `attends` has an entry a block; the rest are [tokens].

    `store(block, keys, values)` is given what each block attends over.
    """
    call: Callable[..., Any] = _compiled() if policy.compiles else _block
    config, precision = policy.config, mixed_precision(policy.model)

    def run(index: int, block: nn.Module, hidden: Tensor, **inputs: Any) -> Tensor:
        if torch.is_grad_enabled() and not hidden.requires_grad:
            hidden = hidden.detach().requires_grad_()  # Or the first block compiles apart.
        usual, config._attn_implementation_internal = config._attn_implementation, _ATTENTION
        try:
            with precision:
                output, kept = call(block, hidden, *inputs["position_embeddings"], attends[index])
        finally:
            config._attn_implementation_internal = usual
        if store:
            store(index, *kept)
        return output

    policy.check(edit)
    recomputed = blocks_to_recompute(policy, len(ids)) if torch.is_grad_enabled() else 0
    with hook.edited(policy.blocks, edit, mask[None], recomputed, run):
        return policy.model.base_model(
            # Rounding the residual stream after every block would be most of bf16's error.
            inputs_embeds=policy.model.get_input_embeddings()(ids[None]).float(),
            position_ids=positions[None],
            attention_mask=mask[None, None, None],  # Unused; four dimensions stop it building one.
            use_cache=False,
        ).last_hidden_state[0]


def hidden(policy: "Policy", groups: Sequence[Group], edit: Edits) -> Tensor:
    """As `Policy.hidden`. Each prompt is there once, without its last token, where edits begin."""
    ids: list[int] = []
    positions: list[int] = []
    predicts: list[int] = []
    for group in groups:
        *shared, last = group.prompt.tokens
        ids += shared
        positions += range(len(shared))
        for answer in group.answers:
            predicts += range(len(ids), len(ids) + len(answer.tokens))
            ids += (last, *answer.tokens[:-1])
            positions += range(len(shared), len(shared) + len(answer.tokens))
    lengths = [(len(g.prompt.tokens) - 1, [len(a.tokens) for a in g.answers]) for g in groups]
    attends = [packed.attention_for(lengths, policy.model.device, policy.model.dtype)]
    rows, tokens = policy.tensor(predicts), policy.tensor(ids)
    mask = torch.zeros_like(tokens, dtype=torch.bool).index_fill_(0, rows, True)
    states = forward(
        policy, tokens, policy.tensor(positions), attends * len(policy.blocks), edit, mask
    )
    return states.index_select(0, rows)


def memory_limit() -> int:
    """What this process may take of the GPU."""
    return int(torch.cuda.mem_get_info()[1] * torch.cuda.get_per_process_memory_fraction())


def blocks_to_recompute(policy: "Policy", tokens: int) -> int:
    """As few as leave room for the others' activations. It changes no result."""
    if policy.model.device.type != "cuda":
        return 0
    config, blocks = policy.config, len(policy.blocks)
    heads = 3 * config.num_attention_heads + 4 * config.num_key_value_heads
    values = 7 * config.hidden_size + heads * head_size(config) + 3 * config.intermediate_size
    reachable = min(memory_limit(), torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved())
    room = 0.85 * (reachable - torch.cuda.memory_allocated()) - _RESERVE_BYTES
    # Every block keeps its input, and the backward pass works on about three blocks' worth.
    each_token = room / tokens / policy.model.dtype.itemsize - 2 * blocks * config.hidden_size
    return blocks - min(blocks, max(0, int(each_token / values) - 3))
