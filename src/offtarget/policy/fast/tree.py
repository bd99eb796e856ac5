"""Token sequences as a prefix tree, so that what several of them begin with is computed once.

The answers of a group share their prompt, and often their first sentences too.
"""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

_CHUNK = 96


class Tree:
    """A sequence is the tokens that no edit touches, and then those that predict an answer token.

    Nodes are numbered depth first. `tokens` and `positions` are [nodes], and `paths` lists each
    sequence's nodes. `predicting` holds the nodes of the second kind, and `rows` [answer tokens]
    each token's place among those.
    """

    def __init__(self, sequences: Sequence[tuple[Sequence[int], Sequence[int]]]) -> None:
        # An edited position never shares a node with an untouched one.
        steps = [[*((t, 0) for t in read), *((t, 1) for t in edited)] for read, edited in sequences]
        tokens: list[int] = []
        positions: list[int] = []
        ends = np.zeros(sum(map(len, steps)), int)  # One past a node's last descendant.
        self.paths: list[list[int]] = [[] for _ in steps]
        before: list[tuple[int, int]] = []
        path: list[int] = []
        for index in sorted(range(len(steps)), key=steps.__getitem__):
            sequence = steps[index]
            same = sum(takewhile(bool, map(tuple.__eq__, sequence, before)))
            path = [*path[:same], *range(len(tokens), len(tokens) + len(sequence) - same)]
            tokens += [token for token, _ in sequence[same:]]
            positions += range(same, len(sequence))
            self.paths[index], ends[path], before = path, len(tokens), sequence
        self.tokens, self.positions = torch.tensor(tokens), torch.tensor(positions)
        tails = (p[len(read) :] for p, (read, _) in zip(self.paths, sequences, strict=True))
        nodes = torch.tensor([node for tail in tails for node in tail], dtype=torch.int64)
        self.predicting, self.rows = nodes.unique(return_inverse=True)
        self._keys, self._bias = _chunks(torch.from_numpy(ends[: len(tokens)]))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Each node attends to itself and its ancestors. All are [nodes, heads, size]."""
        chunks, _, size, _ = self._bias.shape
        padded = pad(query, (0, 0, 0, 0, 0, chunks * size - len(query)))
        inputs = padded, *(each.index_select(0, self._keys) for each in (key, value))
        q, k, v = (each.unflatten(0, (chunks, -1)).transpose(1, 2) for each in inputs)
        out = scaled_dot_product_attention(q, k, v, self._bias, scale=scale, enable_gqa=True)
        return out.transpose(1, 2).flatten(0, 1)[: len(query)]


def _chunks(ends: Tensor) -> tuple[Tensor, Tensor]:
    """The keys of each chunk of nodes [chunks * keys], and its mask [chunks, 1, nodes, keys].

    In depth-first order, a chunk sees only itself and its first node's ancestors. So the cost
    grows with the tree's depth, and not with its size.
    """
    count = len(ends)
    chunks = -(-count // _CHUNK)
    nodes = torch.arange(count)
    queries = torch.arange(chunks * -(-count // chunks)).clamp(max=count - 1).view(chunks, -1)
    seen = [nodes[(nodes <= chunk[-1]) & (ends > chunk[0])] for chunk in queries]
    keys = torch.nn.utils.rnn.pad_sequence(seen, batch_first=True, padding_value=-1)
    row, column = queries[:, :, None], keys[:, None]
    visible = (column >= 0) & (column <= row) & (row < ends[column])
    return keys.clamp(min=0).flatten(), torch.where(visible, 0.0, -torch.inf)[:, None]
