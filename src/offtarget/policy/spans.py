"""Where each token of an answer lies in its text."""

import functools
from itertools import accumulate, pairwise

from offtarget.policy.groups import Answer
from offtarget.policy.model import Policy

# What a tokenizer writes for part of a character.
_INCOMPLETE = "\ufffd"
# A token's text depends on the few before it, and a character has at most four bytes.
_CONTEXT = 4


class Speller:
    """Finds the tokens' places in an answer's text.

    It holds every token's text, since most answers are just their tokens' texts in a row.
    """

    def __init__(self, policy: Policy) -> None:
        self.policy = policy

    @functools.cached_property
    def _pieces(self) -> list[str]:
        policy = self.policy
        tokens = range(len(policy.model.get_input_embeddings().weight))
        # The backend is several times as fast, and `spans` checks that the pieces spell the text.
        backend = getattr(policy.tokenizer, "backend_tokenizer", None)
        return [backend.decode([t], False) if backend else policy.decode([t]) for t in tokens]

    def spans(self, answer: Answer, text: str) -> list[tuple[int, int]]:
        """Each token's (start, end) in `text`, which is `policy.text(answer)`.

        Tokens that share a character all cover it. A stop token has the last character's span.
        """
        stops, tokens = self.policy.stop_tokens, answer.tokens
        if not stops.isdisjoint(tokens):
            tokens = tuple(token for token in tokens if token not in stops)
        pieces = list(map(self._pieces.__getitem__, tokens))
        if "".join(pieces) == text:
            spans = list(pairwise(accumulate(map(len, pieces), initial=0)))
        else:
            spans = self._in_context(tokens, len(text))
        if len(tokens) == len(answer.tokens):
            return spans
        spelled, last = iter(spans), (max(0, len(text) - 1), len(text))
        return [last if token in stops else next(spelled) for token in answer.tokens]

    def _in_context(self, tokens: tuple[int, ...], length: int) -> list[tuple[int, int]]:
        """The spans in a text of `length` characters, decoding each token after those before it."""
        decode = self.policy.decode
        spans: list[tuple[int, int]] = []
        context = start = 0
        for count in range(1, len(tokens) + 1):
            done, written = len(spans), decode(tokens[context:count])
            if written.endswith(_INCOMPLETE) and count - done < _CONTEXT and count < len(tokens):
                continue
            added = len(written) - len(decode(tokens[context:done]))
            end = length if count == len(tokens) else min(length, start + added)
            spans += [(start, end)] * (count - done)
            context, start = done, end
        return spans
