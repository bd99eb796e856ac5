"""A removal on a stock transformers or PEFT model, for use outside this library's own loops."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from offtarget.errors import OfftargetError
from offtarget.policy.edits.edit import LOGITS, Edits, check_fit, edits_at, twins
from offtarget.policy.edits.hook import edited
from offtarget.policy.structure import find_blocks

_IGNORED_LABEL = -100


@contextlib.contextmanager
def removing(
    model: Any,
    removal: Edits,
    *,
    prompt_lengths: Sequence[int] | Tensor | None = None,
    labels: Tensor | None = None,
) -> Iterator[None]:
    """Apply `removal` from each row's last prompt token on, in the model's calls inside.

    `generate` knows where its prompts end. Any other call learns it from `prompt_lengths` [rows],
    which leave out padding, or from `labels` [rows, positions], here or in the call itself.
    `output_hidden_states` shows each block's output after the removal.
    """
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    check_fit(removal, inner.config.get_text_config())
    if edits_at(removal, LOGITS):
        raise OfftargetError("`removing` edits the stream alone: give it no edit of the logits")
    edits = twins(removal)
    blocks, prompt_ends = find_blocks(inner), []
    changed = {block for edit in edits for block in edit.blocks}

    def generate(call: Callable[..., Any], given: Mapping[str, Any]) -> Any:
        prompt_ends.append(_tokens(given).shape[1] - 1)
        try:
            return call()
        finally:
            prompt_ends.pop()

    def forward(call: Callable[..., Any], given: Mapping[str, Any]) -> Any:
        if prompt_ends:
            mask = _generated(given, prompt_ends[-1])
        else:
            mask = _scored(given, prompt_lengths, given.get("labels") if labels is None else labels)
        with (
            _block_outputs(blocks, changed) as before,
            edited(blocks, edits, mask),
            _block_outputs(blocks, changed) as after,
        ):
            output = call()
        return _replaced(output, {id(before[block]): after[block] for block in after})

    # Not as hooks: PEFT calls `forward` itself, which runs none.
    with _around(inner, "generate", generate), _around(inner, "forward", forward):
        yield


@contextlib.contextmanager
def _block_outputs(blocks: nn.ModuleList, numbers: Collection[int]) -> Iterator[dict[int, Tensor]]:
    """Collect the stream after each of the numbered blocks, as they stand in `blocks` now."""
    streams: dict[int, Tensor] = {}

    def collect(number: int, _block: Any, _inputs: Any, output: Any) -> None:
        streams[number] = output if isinstance(output, Tensor) else output[0]

    with contextlib.ExitStack() as hooks:
        for number in numbers:
            hook = functools.partial(collect, number)
            hooks.enter_context(blocks[number].register_forward_hook(hook))
        yield streams


def _replaced(output: Any, replacements: Mapping[int, Tensor]) -> Any:
    """A model's output with some hidden states replaced, by their `id`.

    transformers records them inside each block, and so before an edit.
    """
    if type(output) is tuple:
        return tuple(_replaced(item, replacements) for item in output)
    if getattr(output, "hidden_states", None) is not None:
        output.hidden_states = _replaced(output.hidden_states, replacements)
    return replacements.get(id(output), output)


@contextlib.contextmanager
def _around(model: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Hand `wrapper` each call of a method, and its arguments by name."""
    method, overridden = getattr(model, name), name in vars(model)
    names = list(inspect.signature(method).parameters)

    @functools.wraps(method)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        return wrapper(functools.partial(method, *args, **kwargs), given)

    setattr(model, name, wrapped)
    try:
        yield
    finally:
        if overridden:
            setattr(model, name, method)
        else:
            delattr(model, name)


def _tokens(given: Mapping[str, Any]) -> Tensor:
    """A call's token ids or their embeddings: [rows, positions, ...]."""
    for name in ("inputs_embeds", "input_ids", "inputs"):
        if given.get(name) is not None:
            return given[name]
    raise OfftargetError("a removal starts at a prompt's last token: give the model input_ids")


def _generated(given: Mapping[str, Any], prompt_end: int) -> Tensor:
    """The positions to edit in one pass of `generate`: [rows, new positions].

    The prompts are padded on the left, so all of them end in the column `prompt_end`.
    """
    tokens, cache = _tokens(given), given.get("past_key_values")
    rows, new = tokens.shape[:2]
    if cache is not None:
        before = cache.get_seq_length()
    elif new == 1:
        # A recurrent model's cache has no length, and is given one token at a time.
        before = prompt_end
    else:
        before = 0
    return (torch.arange(new, device=tokens.device) + before >= prompt_end).expand(rows, -1)


def _scored(given: Mapping[str, Any], lengths: Any, labels: Tensor | None) -> Tensor:
    """The positions to edit in a pass over whole texts: [rows, positions]."""
    tokens, real = _tokens(given), given.get("attention_mask")
    if lengths is not None:
        real = tokens.new_ones(tokens.shape[:2]) if real is None else real
        lengths = torch.as_tensor(lengths, device=tokens.device).reshape(-1, 1)
        fits = real.ndim == 2 and len(lengths) == len(real)
        mask = real.long().cumsum(1) >= lengths if fits else None
    elif labels is not None:
        # A position predicts the next one's label.
        mask = pad(labels[:, 1:] != _IGNORED_LABEL, (0, 1)).cumsum(1).bool().to(tokens.device)
    else:
        raise OfftargetError(
            "a removal starts at a prompt's last token: give `removing` prompt_lengths or labels"
        )
    if mask is None or mask.shape != tokens.shape[:2]:
        raise OfftargetError(
            f"the prompt_lengths or labels are not those of this batch of {list(tokens.shape[:2])}"
        )
    return mask
