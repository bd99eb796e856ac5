"""Sampling with transformers' own model classes and KV cache."""

from collections.abc import Sequence
from itertools import groupby, islice

import numpy as np
import torch
from torch import Tensor

from offtarget import seeds
from offtarget.errors import OfftargetError
from offtarget.policy import Answer, Group, Policy, Prompt
from offtarget.policy.removal import Edit
from offtarget.settings import THINK_CLOSE, Settings

# Inserted, as token ids, into an answer that is still reasoning at its think budget.
CLOSING = f"\n{THINK_CLOSE}\n\nThe answer is"


class TorchSampler:
    def __init__(self, policy: Policy, settings: Settings) -> None:
        self.policy, self.settings = policy, settings

    def sample(
        self,
        prompts: Sequence[Prompt],
        count: int,
        key: Sequence[int | str],
        removal: Edit | None = None,
    ) -> list[Group]:
        rows = [(prompt, index) for prompt in prompts for index in range(count)]
        size = self.settings.sample_batch
        answers = (
            answer
            for start in range(0, len(rows), size)
            for answer in self._decode(rows[start : start + size], key, removal)
        )
        return [Group(prompt, tuple(islice(answers, count))) for prompt in prompts]

    @torch.no_grad()
    def _decode(
        self, rows: Sequence[tuple[Prompt, int]], key: Sequence[int | str], edit: Edit | None
    ) -> list[Answer]:
        policy, limit = self.policy, self.settings.max_answer_tokens
        draws = [seeds.generator(*key, prompt.id, index).random(limit) for prompt, index in rows]
        uniforms = policy.tensor(np.stack(draws))  # [rows, limit]: one draw for each token
        runs = [(prompt, len(list(same))) for prompt, same in groupby(row[0] for row in rows)]
        cache, real = policy.prefill(*zip(*runs, strict=True))

        tokens: list[list[int]] = [[] for _ in rows]
        logprobs: list[list[float]] = [[] for _ in rows]
        live, budget = list(range(len(rows))), self.settings.think_budget
        closing = policy.encode(CLOSING) if budget else ()
        forced: set[int] = set()
        last = policy.tensor([prompt.tokens[-1] for prompt, _ in rows])
        for position in range(limit):
            real = torch.cat([real, real.new_ones(len(live), 1)], 1)
            hidden = policy.extend(last[:, None], real, cache, edit)[:, 0]
            scores = (policy.head(hidden).float() / self.settings.temperature).log_softmax(-1)
            if scores[:, 0].isnan().any():
                raise OfftargetError("the model's output is not finite: lower learning_rate")
            last = draw(scores.exp(), uniforms[live, position], self.settings.top_p)
            if budget and position == budget:
                forced = {row for row in live if THINK_CLOSE not in policy.decode(tokens[row])}
            if budget <= position < budget + len(closing):
                last[[i for i, row in enumerate(live) if row in forced]] = closing[
                    position - budget
                ]
            chosen = scores.gather(1, last[:, None])[:, 0]
            for row, token, logprob in zip(live, last.tolist(), chosen.tolist(), strict=True):
                tokens[row].append(token)
                logprobs[row].append(logprob)

            going = [i for i, row in enumerate(live) if tokens[row][-1] not in policy.stop_tokens]
            if not going:
                break
            if len(going) < len(live):
                kept = policy.tensor(going)
                cache.reorder_cache(kept)
                live, last, real = [live[i] for i in going], last[kept], real[kept]

        return [
            Answer(
                tuple(ids),
                tuple(
                    row not in forced or not 0 <= n - budget < len(closing) for n in range(len(ids))
                ),
                tuple(logprobs[row]),
                truncated=ids[-1] not in policy.stop_tokens,
            )
            for row, ids in enumerate(tokens)
        ]


def draw(probabilities: Tensor, uniforms: Tensor, top_p: float) -> Tensor:
    """Invert each row's distribution [rows, vocabulary], cut to its nucleus, at a uniform [rows].

    The sum runs in the vocabulary's order, so two similar policies that are given the same
    uniforms mostly write the same tokens.
    """
    if top_p < 1:
        ranked = probabilities.sort(-1, descending=True).values
        last = (ranked.cumsum(-1) < top_p).sum(-1, keepdim=True).clamp(max=ranked.shape[1] - 1)
        probabilities = probabilities * (probabilities >= ranked.gather(1, last))
    cumulative = probabilities.cumsum(-1, dtype=torch.float64)
    return torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)[:, 0]
