"""Where a tokenizer's ids and a model's embeddings do not match."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from offtarget.errors import OfftargetError
from offtarget.policy.edits.kinds import BANNED_LOGIT


class Vocabulary:
    """`padding` holds the ids that have a row in the output layer and no text.

    Many models round that layer's size up. Such an id would vanish from an answer's text, so no
    reward could see it.
    """

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._embedded = len(model.get_input_embeddings().weight)
        rows = range(len(model.get_output_embeddings().weight))
        padding = sorted(set(rows) - set(tokenizer.get_vocab().values()))
        self.padding = torch.tensor(padding, dtype=torch.int64, device=model.device)

    def ban_padding(self, logits: Tensor) -> Tensor:
        """Give the padding no probability in `logits` [..., vocabulary], in place."""
        if len(self.padding):
            self.padding = self.padding.to(logits.device)
            # Unseen by autograd, which would copy every gradient to clear some that are 0 already.
            logits.data.index_fill_(-1, self.padding, BANNED_LOGIT)
        return logits

    def checked(self, tokens: Sequence[int]) -> tuple[int, ...]:
        """Refuse a token that was added to the tokenizer and not to the model."""
        largest = max(tokens, default=0)
        if largest >= self._embedded:
            raise OfftargetError(
                f"the tokenizer gives {self._tokenizer.decode([largest])!r} the id {largest}, and "
                f"the model has only {self._embedded} embeddings: save the model after "
                "resize_token_embeddings, or with the tokenizer that it was trained with"
            )
        return tuple(tokens)
