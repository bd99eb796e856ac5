"""What every sampler does alike: an answer's noise, its think budget, and the choice of a token."""

from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor

from offtarget import seeds
from offtarget.errors import OfftargetError
from offtarget.kernels.nucleus import draw
from offtarget.policy import Answer, Group, Policy, Prompt
from offtarget.policy.edits.edit import Edits, count_logits
from offtarget.policy.groups import check_ids
from offtarget.policy.values import plain
from offtarget.settings import Settings

NOT_FINITE = "the model's output is not finite: lower learning_rate"


class Draft:
    """An answer while it is written. `uniforms` holds one draw for each of its tokens."""

    def __init__(
        self, policy: Policy, settings: Settings, prompt: Prompt, key: Sequence[int | str]
    ) -> None:
        self.policy, self.prompt, self.budget = policy, prompt, settings.think_budget
        self.closing = settings.closing
        self.uniforms = seeds.generator(*key).random(settings.max_answer_tokens)
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.forced = dict(enumerate(prompt.opening))

    @property
    def stopped(self) -> bool:
        return bool(self.tokens) and self.tokens[-1] in self.policy.stop_tokens

    @property
    def ended(self) -> bool:
        return self.stopped or len(self.tokens) == len(self.uniforms)

    def add(self, token: int, logprob: float) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self._close_at_budget()

    def extend(self, tokens: Sequence[int], logprobs: Sequence[float]) -> None:
        """Add several tokens. They may reach the think budget, but not pass it."""
        self.tokens += tokens
        self.logprobs += logprobs
        self._close_at_budget()

    def _close_at_budget(self) -> None:
        if len(self.tokens) == self.budget and not self.prompt.opening:
            closing = self.closing(*map(self.policy.decode, (self.prompt.tokens, self.tokens)))
            self.forced = dict(enumerate(self.policy.encode(closing), self.budget))

    def answer(self) -> Answer:
        drawn = tuple([position not in self.forced for position in range(len(self.tokens))])
        return Answer(tuple(self.tokens), drawn, tuple(self.logprobs), truncated=not self.stopped)


def begin(
    policy: Policy,
    settings: Settings,
    prompts: Sequence[Prompt],
    count: int,
    key: Sequence[int | str],
) -> list[Draft]:
    key = plain(list(key), "the sampler's key")
    check_ids(prompts)
    for prompt in prompts:
        policy.check_length(prompt, settings.max_answer_tokens)
    return [Draft(policy, settings, p, (*key, p.id, n)) for p in prompts for n in range(count)]


def grouped(prompts: Sequence[Prompt], count: int, drafts: Sequence[Draft]) -> list[Group]:
    answers = (draft.answer() for draft in drafts)
    return [Group(prompt, tuple(islice(answers, count))) for prompt in prompts]


def advance(
    drafts: Sequence[Draft], logits: Tensor, settings: Settings, edit: Edits = None
) -> Tensor:
    """Give each draft its next token, from logits [drafts or 1, vocabulary]. Returns the tokens."""
    count_logits(edit, len(drafts))
    logits = drafts[0].policy.edited_logits(logits, edit)
    scores = (logits.float() / settings.temperature).log_softmax(-1)
    if scores[:, 0].isnan().any():
        raise OfftargetError(NOT_FINITE)
    draws = [draft.uniforms[len(draft.tokens)] for draft in drafts]
    uniforms = torch.tensor(draws, dtype=torch.float64, device=logits.device)
    drawn = draw(scores.exp(), uniforms, settings.top_p)
    forced = drawn.new_tensor([draft.forced.get(len(draft.tokens), -1) for draft in drafts])
    tokens = torch.where(forced < 0, drawn, forced)
    chosen = scores.expand(len(drafts), -1).gather(1, tokens[:, None])[:, 0]
    for draft, token, logprob in zip(drafts, tokens.tolist(), chosen.tolist(), strict=True):
        draft.add(token, logprob)
    return tokens
