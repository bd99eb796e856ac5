"""What the fast paths read off a transformers model: each block's projections and constants."""

from typing import Any, NamedTuple

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn
from torch.nn.functional import pad

from offtarget.kernels.decoding import Attention, Recurrence
from offtarget.kernels.lora import Adapted
from offtarget.policy.lora import tinker

RECURRENT = "qwen3_5_text"
FAMILIES = ("qwen3", "qwen2", "llama", RECURRENT)


class Block(NamedTuple):
    """`inputs` are q, k and v, and in a recurrent block also the gate, the rate and the decay.

    Outside Tinker's layout a recurrent block's q, k and v are one projection. `dtype` is the
    type of the activations between its products.
    """

    mixer_gain: Tensor
    inputs: tuple[nn.Module, ...]
    mixer: Attention | Recurrence
    output: tuple[nn.Module]
    mlp_gain: Tensor
    gate_and_up: tuple[nn.Module, ...]
    down: tuple[nn.Module]
    dtype: torch.dtype

    @property
    def projections(self) -> list[tuple[nn.Module, ...]]:
        """In the order of their use, in sets that share an input."""
        return [self.inputs, self.output, self.gate_and_up, self.down]


def obstacle(part: Any) -> str:
    """Why a model, or its decoder alone, is not Llama's block with a plain LoRA, if it is not."""
    config = part.config.get_text_config()
    if config.model_type not in FAMILIES:
        return f"it is a {config.model_type}, and not one of {', '.join(FAMILIES)}"
    if set(getattr(config, "layer_types", None) or []) - {"full_attention", "linear_attention"}:
        return "it has sliding-window attention"
    if config.hidden_act != "silu":
        return f"its activation is {config.hidden_act}"
    for name, module in part.named_modules():
        if hasattr(module, "adapter_layer_names") and is_variant(module):
            return f"its adapter is not a plain LoRA at {name}"
    return ""


def is_variant(layer: Any) -> bool:
    """Whether one of PEFT's layers is anything but a plain LoRA on a linear layer."""
    return bool(
        type(layer) is not LoraLinear or layer.lora_variant or any(layer.lora_bias.values())
    )


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def gain(norm: Any, config: Any) -> Tensor:
    """Qwen3.5 stores a gain less 1."""
    return norm.weight.float() + 1 if config.model_type == RECURRENT else norm.weight.float()


def read(model: Any) -> list[Block]:
    config, usual = model.config.get_text_config(), model.dtype
    blocks: list[Block] = []
    pairs = len(model.base_model.rotary_emb.inv_freq)
    for block in model.base_model.layers:
        recurrent = getattr(block, "linear_attn", None)
        if recurrent:
            mixing = _recurrence(recurrent, config)
        else:
            mixing = _attention(block.self_attn, config, pairs)
        # Most of Qwen3.5's rounding error is its first block's, which the later ones magnify.
        dtype = torch.float32 if recurrent and not blocks else usual
        blocks.append(
            Block(
                gain(block.input_layernorm, config),
                *mixing,
                gain(block.post_attention_layernorm, config),
                (block.mlp.gate_proj, block.mlp.up_proj),
                (block.mlp.down_proj,),
                dtype,
            )
        )
    return blocks


def _attention(layer: Any, config: Any, pairs: int) -> tuple[tuple, Attention | Recurrence, Any]:
    normed = hasattr(layer, "q_norm")
    mixer = Attention(
        heads=config.num_attention_heads,
        key_heads=config.num_key_value_heads,
        size=head_size(config),
        pairs=pairs,
        gated=config.model_type == RECURRENT,
        epsilon=config.rms_norm_eps,
        query_gain=gain(layer.q_norm, config) if normed else None,
        key_gain=gain(layer.k_norm, config) if normed else None,
    )
    return (layer.q_proj, layer.k_proj, layer.v_proj), mixer, (layer.o_proj,)


def _recurrence(layer: Any, config: Any) -> tuple[tuple, Attention | Recurrence, Any]:
    channels = tinker.PARTS if hasattr(layer, tinker.PARTS[0]) else [tinker.FUSED]
    names = *channels, "in_proj_z", "in_proj_b", "in_proj_a"
    mixer = Recurrence(
        heads=config.linear_num_value_heads,
        key_heads=config.linear_num_key_heads,
        size=config.linear_value_head_dim,
        key_size=config.linear_key_head_dim,
        epsilon=config.rms_norm_eps,
        taps=layer.conv1d.weight[:, 0].T.float().contiguous(),
        gain=layer.norm.weight.float(),
        steepness=layer.A_log.float().exp(),
        offset=layer.dt_bias.float(),
    )
    return tuple(getattr(layer, name) for name in names), mixer, (layer.out_proj,)


def adapted(module: Any) -> Adapted | None:
    """A projection's weight and LoRA, if it has one."""
    if not isinstance(module, LoraLinear):
        return None
    down, up = (half["default"].weight for half in (module.lora_A, module.lora_B))
    return Adapted(module.weight, down, up, module.scaling["default"])  # type: ignore[arg-type]


class Rotary:
    """The tables that `pointwise.rotate` takes. On text, Qwen3.5's three axes are one."""

    def __init__(self, model: Any) -> None:
        rotary, size = model.base_model.rotary_emb, head_size(model.config.get_text_config())
        speeds = torch.cat([-rotary.inv_freq, rotary.inv_freq]).float()
        self.speeds = pad(speeds, (0, size - len(speeds)))
        self.scales = torch.where(self.speeds == 0, 1.0, float(rotary.attention_scaling))

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        angles = positions[:, None] * self.speeds
        return angles.cos() * self.scales, angles.sin() * self.scales
