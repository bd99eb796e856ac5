"""The policy: any decoder-only transformers model, scored on groups of answers."""

import bisect
import contextlib
import dataclasses
import functools
import inspect
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

import offtarget.policy.loading as loading
import offtarget.policy.structure as structure
from offtarget.errors import OfftargetError, first_line
from offtarget.kernels.logprobs import token_logprobs
from offtarget.policy.chat import TEMPLATE_FILE, ChatFormat
from offtarget.policy.edits import hook
from offtarget.policy.edits.edit import (
    LOGITS,
    Edits,
    change_logits,
    check_fit,
    count_logits,
    edits_at,
)
from offtarget.policy.edits.removal import Removal
from offtarget.policy.fast import cpu, gpu
from offtarget.policy.fast.blocks import FAMILIES
from offtarget.policy.groups import Answer, Group, Prompt, answers_of
from offtarget.policy.lora import adapters
from offtarget.policy.lora.snapshot import Snapshot
from offtarget.policy.passes import FEWER_TOKENS, choose_tokens, cut, fitting
from offtarget.policy.tensors import on_device
from offtarget.policy.values import plain
from offtarget.policy.vocabulary import Vocabulary
from offtarget.records import files, references
from offtarget.settings import Settings

log = logging.getLogger(__name__)


class Policy:
    """A model and its tokenizer. Dropout is always off, so sampler and trainer see one function."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        gradient_checkpointing: bool = False,
        fast_path: bool = True,
        pass_tokens: int = 0,
        length: int = Settings.max_prompt_tokens + Settings.max_answer_tokens,
    ) -> None:
        """`length` is that of the longest prompt and answer together."""
        self.model = model.eval()
        self.gradient_checkpointing, self.fast_path = gradient_checkpointing, fast_path
        self.pass_tokens = pass_tokens
        self.config = model.config.get_text_config()
        self.blocks, self.decoder = structure.find_blocks(model), structure.find_decoder(model)
        structure.fix_rotation(model, length)
        structure.apply_attention_cap(model)
        self.vocabulary = Vocabulary(model, tokenizer)
        self._base_chat = ChatFormat(tokenizer)
        self._use_chat(self._base_chat)
        # The model without its adapter, while it has one.
        self._snapshot: Snapshot | None = None
        self.fast = fast_path and model.device.type == "cuda"
        self._check_fast_path()
        try:
            self._examine()
        # Whatever an unknown architecture raises, it means the same.
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise OfftargetError(
                f"{type(model).__name__} is not supported ({first_line(error)}): use another model"
            ) from error

    @classmethod
    @fitting("loading the model", "set dtype=bfloat16, take a smaller model")
    def load(cls, settings: Settings) -> "Policy":
        """The base model that `settings.model` names, with no adapter yet."""
        folder = references.model_folder(settings.model, settings.revision)
        model, tokenizer = loading.load_base(folder, settings)
        return cls(
            model,
            tokenizer,
            gradient_checkpointing=settings.gradient_checkpointing,
            fast_path=settings.fast_path,
            length=settings.longest,
            pass_tokens=settings.pass_tokens,
        )

    @property
    def fast_on_cpu(self) -> bool:
        """That path keeps every activation, so it gives way to gradient checkpointing."""
        recomputes = self.gradient_checkpointing and torch.is_grad_enabled()
        return self.fast_path and not recomputes and cpu.covers(self.model)

    def add_adapter(self, settings: Settings, seed: int) -> None:
        """Give the model a fresh LoRA, drawn from `seed`."""
        with self._adding_adapter():
            adapters.add_adapter(self.model, settings, plain(seed, "the seed"))

    def load_adapter(self, reference: str | Path) -> None:
        """Give the model a saved adapter, and the chat template that was saved with it."""
        folder = references.adapter_folder(str(reference))
        with self._adding_adapter() as snapshot:
            adapters.load_adapter(self.model, folder, snapshot)
            self._use_chat(self._base_chat.for_adapter(folder))
        self._check_fast_path()

    def remove_adapter(self) -> None:
        """Go back to the base model, exactly as it was loaded, so that it can take another."""
        if self._snapshot is None:
            return
        self._snapshot.restore()
        self._snapshot = None
        self._use_chat(self._base_chat)
        self.fast = self.fast_path and self.model.device.type == "cuda"
        self._check_fast_path()

    def save_adapter(self, folder: str | Path) -> None:
        adapters.save_weights(self.model, Path(folder))
        if self.chat is not self._base_chat:
            files.write_bytes(Path(folder, TEMPLATE_FILE), self.tokenizer.chat_template.encode())

    @contextlib.contextmanager
    def _adding_adapter(self) -> Iterator[Snapshot]:
        """If what is done inside fails, the base model is left."""
        if hasattr(self.model, "peft_config"):
            raise OfftargetError("the model has an adapter already: call remove_adapter first")
        self._snapshot = Snapshot(self.model)
        try:
            yield self._snapshot
        except BaseException:
            self.remove_adapter()
            raise

    def _use_chat(self, chat: ChatFormat) -> None:
        self.chat, self.tokenizer, self.end_of_turn = chat, chat.tokenizer, chat.frame.end
        self.stop_tokens = chat.stop_tokens(self.model)

    @contextlib.contextmanager
    def using(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """Run with other adapter weights. A backward pass must also happen inside."""
        parameters = adapters.trainable(self.model)
        current = {name: parameter.data for name, parameter in parameters.items()}
        try:
            for name, parameter in parameters.items():
                parameter.data = weights[name]
            yield
        finally:
            for name, parameter in parameters.items():
                parameter.data = current[name]

    def prompt(
        self, id: str, messages: Sequence[Mapping[str, Any]], thinking: bool = False
    ) -> Prompt:
        """A chat, up to where the model writes. A last message by the assistant is continued."""
        tokens = self.vocabulary.checked(self.chat.prompt(messages, thinking))
        return Prompt(id, tokens, messages=messages, thinking=thinking)

    def reworded(self, prompt: Prompt, messages: Sequence[Mapping[str, str]]) -> Prompt:
        """`prompt` with other messages. Tokens that were put after its chat stay."""
        chat_tokens = self.prompt(prompt.id, prompt.messages, prompt.thinking).tokens
        if prompt.tokens[: len(chat_tokens)] != chat_tokens:
            raise OfftargetError(f"prompt {prompt.id} does not begin with its messages' tokens")
        tokens = self.prompt(prompt.id, messages, prompt.thinking).tokens
        tokens += prompt.tokens[len(chat_tokens) :]
        return dataclasses.replace(prompt, tokens=tokens, messages=messages)

    def encode(self, text: str) -> tuple[int, ...]:
        """The tokens of a text in the middle of a chat."""
        return self.vocabulary.checked(self.chat.encode(text))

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

    def written(self, text: str, *, begun: bool = False) -> Answer:
        """An answer that says `text`, with what the chat template puts before and after it.

        If the answer is `begun` already, `text` is its last part and nothing comes before.
        """
        tokens = self.chat.ending(text) if begun else self.chat.answer(text)
        return Answer.written(self.vocabulary.checked(tokens))

    def check_length(self, prompt: Prompt, answer_tokens: int) -> None:
        """Refuse a text that would run past the model's table of positions."""
        limit = structure.position_limit(self.config)
        # An answer's last token is predicted, and never read.
        if limit and len(prompt.tokens) + answer_tokens - 1 > limit:
            raise OfftargetError(
                f"the model has {limit} positions, and prompt {prompt.id} has {len(prompt.tokens)} "
                f"tokens before an answer of {answer_tokens}: lower max_answer_tokens, or shorten "
                "the text"
            )

    def check(self, edit: Edits) -> None:
        """Refuse an edit that was made for another model."""
        check_fit(edit, self.config)

    def token_budget(self) -> int:
        """The most tokens in one pass: `pass_tokens`, or what suits the GPU. 0 is no limit."""
        recomputes = self.gradient_checkpointing
        return self.pass_tokens or choose_tokens(self.model, self.fast, recomputes)

    def passes(
        self, groups: Sequence[Group], answers: int = 0, tokens: int = 0
    ) -> Iterator[list[Group]]:
        """The groups in order, in passes of at most so many `answers` and `tokens`.

        By default only the `token_budget` limits a pass.
        """
        shared = self.fast and gpu.shares_prompts(self.model)
        tokens = tokens or self.token_budget()
        return cut(groups, answers, tokens, shared=shared, padded=not self.fast)

    @fitting("scoring answers", FEWER_TOKENS)
    def logprobs(
        self,
        groups: Sequence[Group],
        temperature: float = 1.0,
        removal: Edits = None,
        *,
        alone: bool = False,
    ) -> Tensor:
        """The log-probability of every answer token, answer after answer: [tokens].

        `alone` promises that a backward pass, if there is one, runs once and before the policy's
        next pass. A small model on a GPU is then faster.
        """
        tokens = self.tensor([token for answer in answers_of(groups) for token in answer.tokens])
        self._check_pass(groups, removal)
        count_logits(removal, len(tokens))
        if self.fast_on_cpu:
            finish = functools.partial(self.edited_logits, edit=removal)
            return cpu.logprobs(self.model, groups, temperature, removal, finish)
        head = functools.partial(self.head, edit=removal)
        if self.fast:
            hidden = gpu.hidden(self.model, groups, removal, alone)
        else:
            hidden = self.hidden(groups, removal)
        fused = self.fast and tokens.is_cuda
        keep = fused and gpu.has_room_for_logits(self.model, len(tokens))
        return token_logprobs(head, hidden, tokens, temperature, fused, keep)

    @fitting("reading answers", FEWER_TOKENS)
    def hidden(self, groups: Sequence[Group], edit: Edits = None) -> Tensor:
        """The last hidden state at each position that predicts an answer token: [tokens, width]."""
        self._check_pass(groups, edit)
        if self.fast:
            return gpu.hidden(self.model, groups, edit)
        if self.fast_on_cpu:
            distinct, rows = cpu.predicting(self.model, groups, edit)
            return distinct.index_select(0, rows)
        recompute = self.gradient_checkpointing and torch.is_grad_enabled()
        if self.shares_prompts and not recompute and len(answers_of(groups)) > len(groups):
            return self._hidden_shared(groups, edit)
        return self._hidden_rows(groups, edit, recompute)

    def _check_pass(self, groups: Sequence[Group], edit: Edits) -> None:
        self.check(edit)
        for group in groups:
            self.check_length(group.prompt, max((len(a.tokens) for a in group.answers), default=0))

    def _hidden_rows(self, groups: Sequence[Group], edit: Edits, recompute: bool) -> Tensor:
        """The plain layout: a row for each answer, prompt included."""
        pairs = [(group.prompt.tokens, a.tokens) for group in groups for a in group.answers]
        ids, real = self._padded([prompt + answer[:-1] for prompt, answer in pairs])
        first = self.tensor([len(prompt) - 1 for prompt, _ in pairs])
        predicts = real & (torch.arange(ids.shape[1], device=ids.device) >= first[:, None])
        # The padding is on the right, where a causal model cannot see it, so it needs no mask.
        with hook.edited(self.blocks, edit, predicts, len(self.blocks) if recompute else 0):
            output = self.decoder(input_ids=ids, use_cache=False)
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
        inputs = {"input_ids": ids, "attention_mask": real.long(), "use_cache": True}
        if "cache_params" in inspect.signature(self.decoder.forward).parameters:
            # Its cache is a state, which has no positions.
            inputs |= {"attention_mask": real[:, -new:].long(), "cache_params": cache}
        else:
            positions = (real.cumsum(1) - 1).clamp(min=0)[:, -new:]
            inputs |= {"position_ids": positions, "past_key_values": cache}
        with hook.edited(self.blocks, edit, real[:, -new:]):
            return self.decoder(**inputs).last_hidden_state

    def head(self, hidden: Tensor, edit: Edits = None) -> Tensor:
        """The logits that tokens are drawn from and scored by."""
        return self.edited_logits(self._model_logits(hidden), edit)

    def edited_logits(self, logits: Tensor, edit: Edits) -> Tensor:
        """The model's logits with the vocabulary's padding banned in place, and then edited."""
        edited = change_logits(edit, self.vocabulary.ban_padding(logits))
        # A user's function could lift that ban.
        return self.vocabulary.ban_padding(edited) if edits_at(edit, LOGITS) else edited

    def _model_logits(self, hidden: Tensor) -> Tensor:
        """The output layer, with the scaling that a model's configuration asks for."""
        layer, hidden = self.model.get_output_embeddings(), hidden.to(self.model.dtype)
        logits = gpu.logits(layer, hidden) if self.fast else layer(hidden)
        if scale := getattr(self.config, "logit_scale", None):
            logits = logits * scale
        if multiplier := getattr(self.config, "lm_head_multiplier", None):
            logits = logits * multiplier
        if divisor := getattr(self.config, "logits_scaling", None):
            logits = logits / divisor
        if cap := getattr(self.config, "final_logit_softcapping", None):
            logits = (logits / cap).tanh() * cap
        return logits

    def new_cache(self) -> Any:
        return DynamicCache(config=self.config)

    def tensor(self, values: Any) -> Tensor:
        return on_device(values, self.model.device)

    def _padded(self, rows: Sequence[tuple[int, ...]], left: bool = False) -> tuple[Tensor, Tensor]:
        """Token ids, and a mask that comes from the lengths and never from a token's value."""
        length = max(map(len, rows))
        padding = [(0,) * (length - len(row)) for row in rows]
        ids = self.tensor([p + r if left else r + p for p, r in zip(padding, rows, strict=True)])
        lengths = self.tensor([len(row) for row in rows])
        real = torch.arange(length, device=ids.device) < lengths[:, None]
        return ids.long(), real.flip(1) if left else real

    def _check_fast_path(self) -> None:
        obstacle = gpu.obstacle(self.model) if self.fast else ""
        if obstacle:
            log.warning("this model takes the plain, slower path: %s", obstacle)
            self.fast = False

    @torch.no_grad()
    def _examine(self) -> None:
        """Check our passes against the model's own, and find whether prompts can be shared."""
        ids = self.tensor([[1, 2, 3]])
        ours = self._model_logits(self.decoder(input_ids=ids, use_cache=False).last_hidden_state)
        theirs = self.model(input_ids=ids, use_cache=False).logits
        if not torch.allclose(ours.float(), theirs.float(), rtol=2e-2, atol=1e-4):
            raise OfftargetError("it changes its logits in a way of its own")
        if self.config.model_type not in FAMILIES and not self._decodes_alike():
            raise OfftargetError("its cache or padding changes what it computes")
        # Recurrent state is updated in place, so no gradient can flow back through its cache.
        kinds = {type(layer) for layer in self.new_cache().layers}
        self.shares_prompts = kinds <= {DynamicLayer, DynamicSlidingWindowLayer}

    def _decodes_alike(self) -> bool:
        """Whether a padded batch, decoded as the sampler does, equals the plain layout."""
        prompts = [Prompt("probe", tuple(range(10, 10 + length))) for length in (2, 7)]
        answer, steps = Answer.written([30, 31, 32]), []
        removal = Removal.unit(0, self.config.hidden_size)
        whole = self._hidden_rows([Group(p, (answer,) * 2) for p in prompts], removal, False)
        cache, real = self.prefill(prompts, [2] * len(prompts))
        rows = self.tensor([p.tokens[-1:] + answer.tokens[:-1] for p in prompts for _ in range(2)])
        for column in rows.split(1, 1):
            real = torch.cat([real, real.new_ones(len(real), 1)], 1)
            steps.append(self.extend(column, real, cache, removal))
        error = (torch.cat(steps, 1).flatten(0, 1) - whole).float().norm() / whole.float().norm()
        return bool(error < (1e-3 if self.model.dtype == torch.float32 else 0.15))
