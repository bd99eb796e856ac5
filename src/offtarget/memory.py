"""How much of a GPU's memory a model and its passes take, from its configuration alone.

Nothing here imports torch, so a build can plan with it. All figures are estimates.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from offtarget.settings import Settings

GIB = 1 << 30
# What a process takes beside torch's tensors: the CUDA context, kernels and graphs.
CONTEXT_BYTES = GIB
# For a chunk of logits with its gradient, or for reading prompts.
RESERVE_BYTES = 5 * GIB // 2
# A longer pass is no faster. A shorter one than `_FEW_TOKENS` loses more than recomputing does.
MOST_TOKENS, _FEW_TOKENS = 16_384, 8_192
_TOKENS_STEP = 512
# A trained value in fp32, its gradient, two moments, the KL reference, and copies to multiply.
TRAINED_BYTES = 6 * 4
# The backward pass holds about this many blocks' activations beyond those that were kept.
_WORKING_BLOCKS = 3
# Stock transformers and PEFT keep about this many times the fast path's activations.
PLAIN_FACTOR = 3
# What the plain path's sampler holds of its cache, and of a row of logits in fp32.
_CACHE_COPIES, _LOGIT_COPIES = 1.5, 10
_TYPICAL_PROMPT_TOKENS = 512
_WIDEST_REPLAYED = 1024


@dataclass(frozen=True)
class Shape:
    """A model's sizes, in values and not in bytes.

    `activations` is what one block keeps of one token for the backward pass, `cached` what all
    blocks keep of one token while sampling, and `state` an answer's recurrent state.
    """

    blocks: int
    width: int
    inner: int
    vocabulary: int
    weights: int
    activations: int
    cached: int
    state: int

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Shape":
        """`config` is a model's `config.json`. A size that it lacks gets the usual proportion."""
        config = config.get("text_config") or config

        def size(*names: str, default: int = 0) -> int:
            given = (config[name] for name in names if isinstance(config.get(name), int))
            return next(given, 0) or default

        blocks = size("num_hidden_layers", "n_layer", "num_layers", default=1)
        width = size("hidden_size", "n_embd", "d_model", default=1)
        inner = size("intermediate_size", "n_inner", "ffn_dim", default=4 * width)
        heads, vocabulary = size("num_attention_heads", "n_head", default=1), size("vocab_size")
        head_size = size("head_dim", default=width // heads)
        queries, keys = heads * head_size, size("num_key_value_heads", default=heads) * head_size
        recurrent = list(config.get("layer_types") or []).count("linear_attention")
        state_keys = size("linear_num_key_heads") * size("linear_key_head_dim")
        state_values = size("linear_num_value_heads") * size("linear_value_head_dim")
        experts = size("num_experts", "num_local_experts") * size(
            "moe_intermediate_size", default=inner
        )
        mixers = (blocks - recurrent) * 2 * (queries + keys)
        mixers += recurrent * (2 * state_keys + 3 * state_values)
        tables = 1 if config.get("tie_word_embeddings", True) else 2
        return cls(
            blocks,
            width,
            inner,
            vocabulary,
            weights=width * (mixers + blocks * 3 * (experts or inner) + tables * vocabulary),
            activations=6 * width
            + 3 * inner
            + max(3 * queries + 4 * keys, 4 * state_keys + 6 * state_values),
            cached=(blocks - recurrent) * 2 * keys,
            state=recurrent * state_values * size("linear_key_head_dim"),
        )

    @property
    def is_replayed(self) -> bool:
        """Whether its passes on a GPU wait for the host, and so are worth capturing as graphs."""
        return self.width <= _WIDEST_REPLAYED and not self.state

    def token_values(self, recomputed: int = 0, factor: int = 1) -> int:
        """What a pass with gradients holds for each token, if so many blocks are recomputed.

        A recomputed block keeps only its input: the stream in fp32, and a change to it.
        """
        kept = self.blocks - recomputed + _WORKING_BLOCKS
        return kept * factor * self.activations + recomputed * 3 * self.width


def fast_pass_tokens(shape: Shape, value_bytes: int, free: float) -> int:
    """The tokens of a pass on the fast path, which recomputes as many blocks as it must."""
    all_kept = free / value_bytes / (shape.token_values() + shape.vocabulary)
    all_recomputed = free / value_bytes / shape.token_values(shape.blocks)
    return _rounded(max(all_kept, min(_FEW_TOKENS, all_recomputed)))


def plain_pass_tokens(shape: Shape, value_bytes: int, free: float, recomputes: bool) -> int:
    """The tokens of a pass on the plain path, which recomputes every block or none."""
    values = shape.token_values(shape.blocks if recomputes else 0, PLAIN_FACTOR)
    return _rounded(free / value_bytes / values)


def plain_row_bytes(shape: Shape, value_bytes: int, prompt: int, answer: int) -> int:
    """What one answer takes while the plain path samples it.

    Its cache is copied as it grows, which leaves gaps. Its prompt may be read for it alone.
    """
    values = _CACHE_COPIES * (prompt + answer) * shape.cached + prompt * shape.activations
    return int(values * value_bytes + 4 * (2 * shape.state + _LOGIT_COPIES * shape.vocabulary))


def _rounded(tokens: float) -> int:
    return int(min(MOST_TOKENS, max(1, tokens // _TOKENS_STEP) * _TOKENS_STEP))


def run_bytes(config: Mapping[str, Any], settings: Settings) -> int:
    """What one run takes of a GPU that has room to spare. On a smaller one it makes do with less.

    `config` is the model's `config.json`. Prompts are taken to have at most 512 tokens.
    """
    shape, value_bytes = Shape.of(config), 2 if settings.dtype == "bfloat16" else 4
    prompt, answer = (
        min(settings.max_prompt_tokens, _TYPICAL_PROMPT_TOKENS),
        settings.max_answer_tokens,
    )

    def tokens_of(answers: int) -> int:
        return answers * answer + math.ceil(answers / settings.answers_per_prompt) * prompt

    scored = min(settings.micro_batch, settings.prompts_per_step * settings.answers_per_prompt)
    tokens = min(tokens_of(scored), settings.pass_tokens or MOST_TOKENS)
    factor = 1 if settings.fast_path else PLAIN_FACTOR
    update = tokens * (shape.token_values(0, factor) + shape.vocabulary) * value_bytes
    cache = tokens_of(settings.sample_batch) * shape.cached * value_bytes
    cache += settings.sample_batch * shape.state * 4
    lora = settings.lora_rank * shape.blocks * (11 * shape.width + 3 * shape.inner)
    held = shape.weights * value_bytes + lora * TRAINED_BYTES
    working = update + cache if shape.is_replayed else max(update, cache)
    return CONTEXT_BYTES + RESERVE_BYTES + held + working
