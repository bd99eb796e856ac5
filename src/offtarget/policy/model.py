"""The policy: any decoder-only transformers model, scored on groups of answers."""

import bisect
import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from offtarget.errors import OfftargetError
from offtarget.kernels.logprobs import token_logprobs
from offtarget.policy import adapters, cpu, fast, hook, loading
from offtarget.policy.groups import Answer, Group, Prompt, answers_of
from offtarget.policy.removal import Edits, check_fit
from offtarget.records import references
from offtarget.settings import Settings

log = logging.getLogger(__name__)
# Finite, so that a barred token which is forced into an answer still has a log-probability.
_BARRED_LOGIT = -1e4


class Policy:
    """A model and its tokenizer. Dropout is always off, so sampler and trainer see one function."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        gradient_checkpointing: bool = False,
        fast_path: bool = True,
    ) -> None:
        self.model, self.tokenizer = model.eval(), tokenizer
        self.gradient_checkpointing, self.fast_path = gradient_checkpointing, fast_path
        self.config = model.config.get_text_config()
        self.blocks = hook.find_blocks(model)
        self.stop_tokens = _stop_tokens(model, tokenizer)
        # Recurrent state is updated in place, so no gradient can flow back through its cache.
        self.shares_prompts = all(isinstance(x, DynamicLayer) for x in self.new_cache().layers)
        self.fast = fast_path and model.device.type == "cuda"
        self.barred: tuple[int, ...] = ()
        # Kept, because a captured decoding step holds their addresses.
        self._barred_ids: dict[tuple[int, ...], Tensor] = {}
        self._check_fast_path()
        self._check_head()

    @classmethod
    def load(cls, settings: Settings) -> "Policy":
        """The base model that `settings.model` names, with no adapter yet."""
        folder = references.model_folder(settings.model, settings.revision)
        model, tokenizer = loading.load_base(folder, settings)
        return cls(
            model,
            tokenizer,
            gradient_checkpointing=settings.gradient_checkpointing,
            fast_path=settings.fast_path,
        )

    @property
    def fast_on_cpu(self) -> bool:
        """That path keeps every activation, so it gives way to gradient checkpointing."""
        recomputes = self.gradient_checkpointing and torch.is_grad_enabled()
        return self.fast_path and not recomputes and cpu.covers(self.model)

    def add_adapter(self, settings: Settings, seed: int) -> None:
        adapters.add_adapter(self.model, settings, seed)

    def load_adapter(self, reference: str | Path) -> None:
        adapters.load_adapter(self.model, references.adapter_folder(str(reference)))
        self._check_fast_path()

    def save_adapter(self, folder: str | Path) -> None:
        adapters.save_weights(self.model, Path(folder))

    @contextlib.contextmanager
    def using(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """Run with other adapter weights. A backward pass must also happen inside."""
        parameters = adapters.trainable(self.model)
        own = {name: parameter.data for name, parameter in parameters.items()}
        try:
            for name, parameter in parameters.items():
                parameter.data = weights[name]
            yield
        finally:
            for name, parameter in parameters.items():
                parameter.data = own[name]

    @contextlib.contextmanager
    def barring(self, tokens: Sequence[int]) -> Iterator[None]:
        """Give these tokens no probability, in the sampler and the trainer alike."""
        before, self.barred = self.barred, tuple(tokens)
        self._barred_ids.setdefault(self.barred, self.tensor(self.barred))
        try:
            yield
        finally:
            self.barred = before

    def bar(self, logits: Tensor) -> Tensor:
        if not self.barred:
            return logits
        return logits.index_fill(-1, self._barred_ids[self.barred], _BARRED_LOGIT)

    def prompt(
        self, id: str, messages: Sequence[Mapping[str, str]], thinking: bool = False
    ) -> Prompt:
        if not self.tokenizer.chat_template:
            raise OfftargetError("the model's tokenizer has no chat template: use a chat model")
        text = self.tokenizer.apply_chat_template(
            list(messages), tokenize=False, add_generation_prompt=True, enable_thinking=thinking
        )
        return Prompt(id, self.encode(text))

    def encode(self, text: str) -> tuple[int, ...]:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False))

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)

    def covering(self, tokens: Sequence[int], characters: int) -> int:
        """The fewest of `tokens` that spell their text's first `characters`."""
        return bisect.bisect_left(
            range(len(tokens)), characters, key=lambda n: len(self.decode(tokens[:n]))
        )

    def text(self, answer: Answer) -> str:
        """What an answer says, without its stop token."""
        return self.decode([token for token in answer.tokens if token not in self.stop_tokens])

    def written(self, text: str) -> Answer:
        """A whole answer that says `text` and stops."""
        return Answer.written([*self.encode(text), self.tokenizer.eos_token_id])

    def check(self, edit: Edits) -> None:
        """Refuse an edit that was made for another model."""
        check_fit(edit, self.config)

    def logprobs(
        self, groups: Sequence[Group], temperature: float = 1.0, removal: Edits = None
    ) -> Tensor:
        """The log-probability of every answer token, answer after answer: [tokens]."""
        if self.fast_on_cpu:
            return cpu.logprobs(self, groups, temperature, removal)
        tokens = self.tensor([token for answer in answers_of(groups) for token in answer.tokens])
        hidden, fused = self.hidden(groups, removal), self.fast and tokens.is_cuda
        return token_logprobs(self.head, hidden, tokens, temperature, fused)

    def hidden(self, groups: Sequence[Group], edit: Edits = None) -> Tensor:
        """The last hidden state at each position that predicts an answer token: [tokens, width]."""
        if self.fast:
            return fast.hidden(self, groups, edit)
        if self.fast_on_cpu:
            distinct, rows = cpu.predicting(self, groups, edit)
            return distinct.index_select(0, rows)
        recompute = self.gradient_checkpointing and torch.is_grad_enabled()
        if self.shares_prompts and not recompute and len(answers_of(groups)) > len(groups):
            return self._hidden_shared(groups, edit)
        return self._hidden_rows(groups, edit, recompute)

    def _hidden_rows(self, groups: Sequence[Group], edit: Edits, recompute: bool) -> Tensor:
        """The plain layout: a row for each answer, prompt included."""
        pairs = [(group.prompt.tokens, a.tokens) for group in groups for a in group.answers]
        ids, real = self._padded([prompt + answer[:-1] for prompt, answer in pairs])
        first = self.tensor([len(prompt) - 1 for prompt, _ in pairs])
        predicts = real & (torch.arange(ids.shape[1], device=ids.device) >= first[:, None])
        # The padding is on the right, where a causal model cannot see it, so it needs no mask.
        self.check(edit)
        with hook.edited(self.blocks, edit, predicts, recompute * len(self.blocks)):
            output = self.model.base_model(input_ids=ids, use_cache=False)
        return output.last_hidden_state[predicts]

    def _hidden_shared(self, groups: Sequence[Group], edit: Edits) -> Tensor:
        """Each prompt once. The answers attend to its keys and values, and gradients flow back."""
        cache, seen = self.prefill([g.prompt for g in groups], [len(g.answers) for g in groups])
        ids, real = self._padded(
            [g.prompt.tokens[-1:] + answer.tokens[:-1] for g in groups for answer in g.answers]
        )
        return self.extend(ids, torch.cat([seen, real], 1), cache, edit)[real]

    def prefill(self, prompts: Sequence[Prompt], copies: Sequence[int]) -> tuple[Any, Tensor]:
        """Read each prompt up to its last token, where edits begin, and repeat it `copies` times.

        Returns the cache, and which of its left-padded positions are real: [rows, positions].
        """
        ids, real = self._padded([prompt.tokens[:-1] for prompt in prompts], left=True)
        rows = self.tensor([index for index, count in enumerate(copies) for _ in range(count)])
        cache = self.new_cache()
        if ids.shape[1]:
            self.extend(ids, real, cache, None)
            cache.reorder_cache(rows)
        return cache, real[rows]

    def extend(self, ids: Tensor, real: Tensor, cache: Any, edit: Edits) -> Tensor:
        """Hidden states of new positions, all edited. `real` covers cached and new positions."""
        new = ids.shape[1]
        self.check(edit)
        with hook.edited(self.blocks, edit, real[:, -new:]):
            return self.model.base_model(
                input_ids=ids,
                attention_mask=real.long(),
                position_ids=(real.cumsum(1) - 1).clamp(min=0)[:, -new:],
                past_key_values=cache,
                use_cache=True,
            ).last_hidden_state

    def head(self, hidden: Tensor) -> Tensor:
        """Logits, with the scaling that Cohere's, Granite's and Gemma's families add."""
        with fast.mixed_precision(self.model) if self.fast else contextlib.nullcontext():
            logits = self.model.get_output_embeddings()(hidden)
        if scale := getattr(self.config, "logit_scale", None):
            logits = logits * scale
        if divisor := getattr(self.config, "logits_scaling", None):
            logits = logits / divisor
        if cap := getattr(self.config, "final_logit_softcapping", None):
            logits = (logits / cap).tanh() * cap
        return self.bar(logits)

    def new_cache(self) -> Any:
        return DynamicCache(config=self.config)

    def tensor(self, values: Any) -> Tensor:
        tensor, device = torch.tensor(values), self.model.device
        # From pinned memory, a copy does not wait for what the GPU has yet to do.
        return (tensor.pin_memory() if device.type == "cuda" else tensor).to(
            device, non_blocking=True
        )

    def _padded(self, rows: Sequence[tuple[int, ...]], left: bool = False) -> tuple[Tensor, Tensor]:
        """Token ids, and a mask that comes from the lengths and never from a token's value."""
        length = max(map(len, rows))
        padding = [(0,) * (length - len(row)) for row in rows]
        ids = self.tensor([p + r if left else r + p for p, r in zip(padding, rows, strict=True)])
        lengths = self.tensor([len(row) for row in rows])
        real = torch.arange(length, device=ids.device) < lengths[:, None]
        return ids.long(), real.flip(1) if left else real

    def _check_fast_path(self) -> None:
        if self.fast and (obstacle := fast.obstacle(self.model)):
            log.warning("this model takes the plain, slower path: %s", obstacle)
            self.fast = False

    @torch.no_grad()
    def _check_head(self) -> None:
        ids = self.tensor([[1, 2, 3]])
        ours = self.head(self.model.base_model(input_ids=ids, use_cache=False).last_hidden_state)
        theirs = self.model(input_ids=ids, use_cache=False).logits
        if not torch.allclose(ours.float(), theirs.float(), rtol=2e-2, atol=1e-4):
            raise OfftargetError(
                f"{type(self.model).__name__} changes its logits in a way that is not supported"
            )


def _stop_tokens(model: Any, tokenizer: Any) -> frozenset[int]:
    tokens: set[int] = set()
    for source in (model.generation_config, model.config.get_text_config(), tokenizer):
        named = getattr(source, "eos_token_id", None)
        tokens.update([named] if isinstance(named, int) else named or [])
    return frozenset(tokens)
