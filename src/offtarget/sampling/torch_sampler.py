"""Sampling with transformers' own model classes and KV cache."""

from collections.abc import Sequence
from itertools import groupby

import torch

import offtarget.sampling.cpu_decoding as cpu_decoding
import offtarget.sampling.fast_decoding as fast_decoding
from offtarget.policy import Group, Policy, Prompt, passes
from offtarget.policy.edits.edit import Edits
from offtarget.sampling.drafts import Draft, advance, begin, grouped
from offtarget.settings import Settings


class TorchSampler:
    def __init__(self, policy: Policy, settings: Settings) -> None:
        self.policy, self.settings = policy, settings

    def sample(
        self,
        prompts: Sequence[Prompt],
        count: int,
        key: Sequence[int | str],
        removal: Edits = None,
    ) -> list[Group]:
        drafts = self.begin(prompts, count, key)
        self.write(drafts, removal)
        return grouped(prompts, count, drafts)

    def begin(self, prompts: Sequence[Prompt], count: int, key: Sequence[int | str]) -> list[Draft]:
        return begin(self.policy, self.settings, prompts, count, key)

    def write(self, drafts: Sequence[Draft], edit: Edits) -> None:
        """Write every draft to its end."""
        policy, settings = self.policy, self.settings
        if not drafts:
            return None
        if policy.fast_on_cpu:
            return cpu_decoding.decode(policy, settings, drafts, edit)
        if policy.fast:
            return fast_decoding.decode(policy, settings, drafts, edit)
        prompt = max(len(draft.prompt.tokens) for draft in drafts)
        size = passes.plain_rows(
            policy.model, settings.sample_batch, prompt, settings.max_answer_tokens
        )
        for start in range(0, len(drafts), size):
            self._decode(drafts[start : start + size], edit)

    @torch.no_grad()
    @passes.fitting("sampling", passes.FEWER_ROWS)
    def _decode(self, live: Sequence[Draft], edit: Edits) -> None:
        policy = self.policy
        runs = [(prompt, len(list(same))) for prompt, same in groupby(d.prompt for d in live)]
        cache, real = policy.prefill(*zip(*runs, strict=True))
        last = policy.tensor([draft.prompt.tokens[-1] for draft in live])
        for _ in range(self.settings.max_answer_tokens):
            real = torch.cat([real, real.new_ones(len(live), 1)], 1)
            hidden = policy.extend(last[:, None], real, cache, edit)[:, 0]
            last = advance(live, policy.head(hidden), self.settings, edit)
            going = [index for index, draft in enumerate(live) if not draft.ended]
            if not going:
                break
            if len(going) < len(live):
                kept = policy.tensor(going)
                cache.reorder_cache(kept)
                live, last, real = [live[index] for index in going], last[kept], real[kept]
