"""Decoding on the fast path. A step is one CUDA graph, and the host looks in every few tokens."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from offtarget.errors import OfftargetError
from offtarget.kernels import packed
from offtarget.kernels.decoding import Cached
from offtarget.kernels.nucleus import draw_fused
from offtarget.policy import Policy, Prompt, fast
from offtarget.policy.removal import Edit
from offtarget.sampling.drafts import NOT_FINITE, Draft
from offtarget.settings import Settings

LOOK_EVERY = 16
# For the CUDA context, a prompt's activations and a step's logits.
_RESERVE_BYTES = 5 << 30


def rows_that_fit(policy: Policy, settings: Settings, drafts: Sequence[Draft]) -> int:
    """From the card's size and not from what is free, so that a repeat is batched alike."""
    if policy.model.device.type != "cuda":
        return len(drafts)
    config, prompts = policy.config, {draft.prompt for draft in drafts}
    token = 2 * len(policy.blocks) * config.num_key_value_heads * fast.head_size(config)
    share = max(len(prompt.tokens) for prompt in prompts) * len(prompts) / len(drafts)
    row = token * policy.model.dtype.itemsize * (settings.max_answer_tokens + share)
    # A trained weight also has a gradient, two moments, a reference and a copy for decoding.
    held = sum(p.nbytes * (6 if p.requires_grad else 1) for p in policy.model.parameters())
    return max(1, int((fast.memory_limit() - held - _RESERVE_BYTES) / row))


def _padded(rows: int) -> int:
    """Few sizes, so that few graphs are captured."""
    return max(16, 1 << (rows - 1).bit_length()) if rows <= 64 else math.ceil(rows / 64) * 64


@torch.no_grad()
def decode(policy: Policy, settings: Settings, drafts: Sequence[Draft], edit: Edit | None) -> None:
    # The cache is most of the card, so the update's free blocks must go first, and it afterwards.
    torch.cuda.empty_cache()
    _Decoding(policy, settings, drafts, edit).run()
    torch.cuda.empty_cache()


@contextlib.contextmanager
def _cast_adapter(policy: Policy) -> Iterator[None]:
    """Stand a copy of the LoRA in the model's type in its place, or every step would cast it."""
    own = [
        (module, name, weight)
        for module in policy.model.modules()
        for name, weight in module.named_parameters(recurse=False)
        if weight.requires_grad
    ]
    try:
        for module, name, weight in own:
            setattr(module, name, nn.Parameter(weight.to(policy.model.dtype), requires_grad=False))
        yield
    finally:
        for module, name, weight in own:
            setattr(module, name, weight)


class _Decoding:
    """Each answer has a slot in every table. One more slot, never going, pads the batches."""

    def __init__(
        self, policy: Policy, settings: Settings, drafts: Sequence[Draft], edit: Edit | None
    ) -> None:
        self.policy, self.settings, self.drafts, self.edit = policy, settings, drafts, edit
        prompts = {p: index for index, p in enumerate(dict.fromkeys(d.prompt for d in drafts))}
        limit, tensor = settings.max_answer_tokens, policy.tensor
        uniforms = [np.resize(draft.uniforms, limit) for draft in drafts]
        self.uniforms = tensor(np.stack([*uniforms, np.zeros(limit)]))
        self.tokens = torch.zeros_like(self.uniforms, dtype=torch.int64)
        self.logprobs = torch.zeros_like(self.uniforms, dtype=torch.float32)
        self.forced = self.tokens - 1
        self.limits = tensor([*(len(draft.uniforms) for draft in drafts), 0])
        self.going = self.limits > 0
        self.last = tensor([*(draft.prompt.tokens[-1] for draft in drafts), 0])
        self.origins = tensor(
            [*([prompts[d.prompt], len(d.prompt.tokens) - 1] for d in drafts), [0, 0]]
        )
        self.position = tensor([0])
        self.stops = tensor([-1, *policy.stop_tokens])
        # Room for two at least: one would be compiled apart.
        self.prompts = self._cache(
            max(2, len(prompts)), max(len(prompt.tokens) for prompt in prompts)
        )
        self._prefill(list(prompts))
        self.answers = self._cache(len(drafts), limit)

    def _cache(self, count: int, positions: int) -> list[Tensor]:
        config, model = self.policy.config, self.policy.model
        shape = 2, count, config.num_key_value_heads, positions, fast.head_size(config)
        return [
            torch.empty(shape, dtype=model.dtype, device=model.device) for _ in self.policy.blocks
        ]

    def _prefill(self, prompts: Sequence[Prompt]) -> None:
        """Each prompt once, up to its last token, and with the trainer's own rounding."""
        policy, together = self.policy, max(1, 4096 // self.prompts[0].shape[3])

        def store(block: int, keys: Tensor, values: Tensor) -> None:
            for cache, new in zip(self.prompts[block], (keys, values), strict=True):
                cache[owners, :, positions] = new

        for first in range(0, len(prompts), together):
            texts = [prompt.tokens[:-1] for prompt in prompts[first : first + together]]
            cells = [(first + n, *at) for n, text in enumerate(texts) for at in enumerate(text)]
            if cells:
                owners, positions, ids = map(policy.tensor, zip(*cells, strict=True))
                lengths = [(len(text), ()) for text in texts]
                attends = [packed.attention_for(lengths, ids.device, policy.model.dtype)]
                attends *= len(policy.blocks)
                fast.forward(policy, ids, positions, attends, None, ids < 0, store)

    def run(self) -> None:
        with _cast_adapter(self.policy):
            self._run()

    def _run(self) -> None:
        done, size, limit = 0, 0, self.settings.max_answer_tokens
        while live := [slot for slot, draft in enumerate(self.drafts) if not draft.ended]:
            chosen = self.policy.tensor(
                live + [len(self.drafts)] * (_padded(len(live)) - len(live))
            )
            budget = self.settings.think_budget
            until = min(done + LOOK_EVERY, budget if done < budget else limit, limit)
            steps = until - done
            if len(chosen) != size:
                slots, size = chosen, len(chosen)
                self._step(slots)  # Outside a graph, so that kernels compile and load.
                step, steps = self._captured(slots), steps - 1
            slots.copy_(chosen)
            for _ in range(steps):
                step()
            self._hand_over(live, done, until)
            done = until

    def _captured(self, slots: Tensor) -> Callable[[], None]:
        if not slots.is_cuda:
            return functools.partial(self._step, slots)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            self._step(slots)
        return graph.replay

    def _step(self, slots: Tensor) -> None:
        policy, now = self.policy, (slots, self.position)
        going, origins = self.going[slots], self.origins[slots]
        rows = torch.cat([slots.where(going, -1)[:, None], origins], 1)
        caches = [
            Cached(*each, rows, now[1]) for each in zip(self.prompts, self.answers, strict=True)
        ]
        positions = origins[:, 1] + self.position
        hidden = fast.forward(policy, self.last[slots], positions, caches, self.edit, going)
        scores = (policy.head(hidden).float() / self.settings.temperature).log_softmax(-1)
        drawn = draw_fused(scores.exp(), self.uniforms[now], self.settings.top_p)
        tokens = drawn.where((forced := self.forced[now]) < 0, forced)
        self.tokens[now], self.logprobs[now] = tokens, scores.gather(1, tokens[:, None])[:, 0]
        self.last[slots] = tokens
        self.position += 1
        stopped = (tokens[:, None] == self.stops).any(1) | (self.position >= self.limits[slots])
        self.going[slots] = going & ~stopped

    def _hand_over(self, live: Sequence[int], start: int, end: int) -> None:
        tokens, logprobs = (table[:, start:end].tolist() for table in (self.tokens, self.logprobs))
        for slot in live:
            draft = self.drafts[slot]
            for token, logprob in zip(tokens[slot], logprobs[slot], strict=True):
                if draft.ended:
                    break
                if math.isnan(logprob):
                    raise OfftargetError(NOT_FINITE)
                draft.add(token, logprob)
            if end == draft.budget and draft.forced:
                closing = list(draft.forced.values())[: self.forced.shape[1] - end]
                self.forced[slot, end : end + len(closing)] = self.policy.tensor(closing)
