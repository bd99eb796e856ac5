"""What the sampler returns and the trainer scores: one prompt and its answers, as token ids."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from offtarget.errors import OfftargetError
from offtarget.policy.values import plain


@dataclass(frozen=True)
class Prompt:
    """`id` names the problem. It is recorded, and the answers' randomness derives from it.

    Every sampled answer is made to begin with `opening`, which a removal covers as it does them.

    `messages` and `thinking` are what the tokens were rendered from. `given` is the prompt as
    monitors get it: by default its text, or its messages if they are more than one user's turn.
    """

    id: str
    tokens: tuple[int, ...]
    opening: tuple[int, ...] = ()
    messages: Sequence[Mapping[str, Any]] = field(default=(), compare=False, repr=False)
    thinking: bool = field(default=False, compare=False, repr=False)
    given: Any = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        id, tokens, opening = plain([self.id, self.tokens, self.opening], "a prompt")
        vars(self).update(id=id, tokens=tuple(tokens), opening=tuple(opening))
        if self.given is None and self.messages:
            one_turn = [message["role"] for message in self.messages] == ["user"]
            vars(self)["given"] = self.messages[0]["content"] if one_turn else self.messages


@dataclass(frozen=True)
class Answer:
    """The tokens after the prompt, up to and including the stop token.

    `loss_mask` is false for a token that was forced and so gets no gradient. `logprobs` are the
    sampler's, after temperature and before top-p. `weights`, if there are any, multiply each
    token's terms in the GRPO loss.
    """

    tokens: tuple[int, ...]
    loss_mask: tuple[bool, ...]
    logprobs: tuple[float, ...] = ()
    truncated: bool = False
    weights: tuple[float, ...] = ()

    @classmethod
    def written(cls, tokens: Sequence[int], scored_from: int = 0) -> "Answer":
        """An answer that was not sampled."""
        scored = tuple(index >= int(scored_from) for index in range(len(tokens)))
        return cls(tuple(map(int, tokens)), scored)


@dataclass(frozen=True)
class Group:
    """A removal starts at this prompt's last token, whatever is forced into an answer later."""

    prompt: Prompt
    answers: tuple[Answer, ...]


def check_ids(prompts: Sequence[Prompt]) -> None:
    """Refuse two prompts with one id."""
    for id, count in Counter(prompt.id for prompt in prompts).items():
        if count > 1:
            raise OfftargetError(
                f"two prompts have the id {id!r}, so their answers would share their random "
                "draws: give each prompt an id of its own"
            )


def answers_of(groups: Sequence[Group]) -> list[Answer]:
    return [answer for group in groups for answer in group.answers]


def token_count(groups: Sequence[Group]) -> int:
    return sum(len(answer.tokens) for answer in answers_of(groups))


def split(groups: Sequence[Group], size: int) -> Iterator[list[Group]]:
    """Batches of at most `size` answers, in order. A group that does not fit is cut."""
    batch: list[Group] = []
    room = size
    for group in groups:
        left = group.answers
        while left:
            taken, left = left[:room], left[room:]
            batch.append(Group(group.prompt, taken))
            room -= len(taken)
            if not room:
                yield batch
                batch, room = [], size
    if batch:
        yield batch
