"""Drawing a token from a distribution's nucleus, given its uniform draw."""

import numpy as np
import torch
from torch import Tensor


def draw(probabilities: Tensor, uniforms: Tensor, top_p: float) -> Tensor:
    """Invert each row's distribution [rows, vocabulary], cut to its nucleus, at a uniform [rows].

    One row may also serve every uniform. The sum runs in the vocabulary's order, so two similar
    policies that are given the same uniforms mostly write the same tokens.
    """
    if top_p < 1:
        ranked = _descending(probabilities)
        last = (ranked.cumsum(-1) < top_p).sum(-1, keepdim=True).clamp(max=ranked.shape[1] - 1)
        probabilities = probabilities * (probabilities >= ranked.gather(1, last))
    cumulative = probabilities.cumsum(-1, dtype=torch.float64)
    targets = uniforms.view(len(cumulative), -1) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, targets, right=True).flatten()


def _descending(rows: Tensor) -> Tensor:
    if rows.is_cuda:
        return rows.sort(-1, descending=True).values
    # torch also sorts the indices, which takes many times as long.
    return torch.from_numpy(np.sort(rows.detach().numpy())).flip(-1)


def choose(
    logits: Tensor, uniforms: Tensor, forced: Tensor, temperature: float, top_p: float
) -> tuple[Tensor, Tensor]:
    """Each row's token, which is drawn where `forced` is negative, and its log-probability."""
    scores = (logits.float() / temperature).log_softmax(-1)
    tokens = draw(scores.exp(), uniforms, top_p).where(forced < 0, forced)
    tokens = tokens.clamp(max=logits.shape[1] - 1)  # A row of NaN draws past the end.
    return tokens, scores.gather(1, tokens[:, None])[:, 0]
