"""Where each token of an answer lies in its text."""

import functools

from offtarget.policy.groups import Answer
from offtarget.policy.model import Policy

# What a tokenizer writes for part of a character.
_INCOMPLETE = "\ufffd"
# A token's text depends on the few before it, and a character has at most four bytes.
_CONTEXT = 4
# In place of the length of a token whose text is longer than that, or depends on its neighbours.
_UNKNOWN = 255


class Speller:
    """Finds the tokens' places in an answer's text.

    Most answers are just their tokens' texts in a row, so it holds every token's length.
    """

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._backend = getattr(policy.tokenizer, "backend_tokenizer", None)

    def _spelled(self, *tokens: int) -> str:
        """As `policy.decode`, and several times as fast where the tokenizer has a backend."""
        return self._backend.decode(tokens, False) if self._backend else self.policy.decode(tokens)

    @functools.cached_property
    def _lengths(self) -> bytes:
        """A byte for each token. A table of their texts would not stay in the processor's cache."""

        def length(token: int) -> int:
            alone = self._spelled(token)
            is_plain = _INCOMPLETE not in alone and self._spelled(token, token) == 2 * alone
            return min(len(alone), _UNKNOWN) if is_plain else _UNKNOWN

        return bytes(map(length, range(len(self.policy.model.get_input_embeddings().weight))))

    def spans(self, answer: Answer, text: str) -> list[tuple[int, int]]:
        """Each token's (start, end) in `text`, which is `policy.text(answer)`.

        Tokens that share a character all cover it. A stop token has the last character's span.
        """
        stops, tokens = self.policy.stop_tokens, answer.tokens
        if not stops.isdisjoint(tokens):
            tokens = tuple(token for token in tokens if token not in stops)
        spans = self._in_a_row(tokens, text) or self._in_context(tokens, len(text))
        if len(tokens) == len(answer.tokens):
            return spans
        spelled, last = iter(spans), (max(0, len(text) - 1), len(text))
        return [last if token in stops else next(spelled) for token in answer.tokens]

    def _in_a_row(self, tokens: tuple[int, ...], text: str) -> list[tuple[int, int]] | None:
        """The spans, if `text` is just each token's own text in turn."""
        length_of, spans, start = self._lengths, [], 0
        for token in tokens:
            length = length_of[token]
            if length == _UNKNOWN:
                alone = self._spelled(token)
                if not text.startswith(alone, start):
                    return None
                length = len(alone)
            end = start + length
            spans.append((start, end))
            start = end
        return spans if start == len(text) else None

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
