"""Decoding on the CPU's fast path. Answers that agree so far share one row, which forks."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from offtarget.policy import Policy
from offtarget.policy.edits.edit import Edits
from offtarget.policy.fast import cpu
from offtarget.policy.fast.blocks import head_size
from offtarget.policy.fast.cpu_weights import Frozen
from offtarget.policy.fast.tree import Tree
from offtarget.sampling.drafts import Draft, advance
from offtarget.settings import Settings


@torch.no_grad()
def decode(policy: Policy, settings: Settings, drafts: Sequence[Draft], edit: Edits) -> None:
    policy.check(edit)
    frozen, size = Frozen(), min(settings.sample_batch, len(drafts))
    columns = max(len(draft.prompt.tokens) for draft in drafts) - 1 + settings.max_answer_tokens
    config = policy.config
    shape = len(policy.blocks), 2, size, config.num_key_value_heads, columns, head_size(config)
    cache = torch.empty(shape)
    for start in range(0, len(drafts), size):
        _Decoding(policy, settings, drafts[start : start + size], frozen, cache).run(edit)


class _Decoding:
    """`rows` holds each row's drafts. The rows in use are the cache's first, so none is gathered.

    cache: [blocks, 2, rows, heads, columns, size], keys and then values. The prompts end in one
    column, and `starts` [rows] says where each begins.
    """

    def __init__(
        self,
        policy: Policy,
        settings: Settings,
        drafts: Sequence[Draft],
        frozen: Frozen,
        cache: Tensor,
    ) -> None:
        self.policy, self.settings, self.frozen, self.cache = policy, settings, frozen, cache
        alike: dict[tuple[int, ...], list[Draft]] = {}
        for draft in drafts:
            alike.setdefault(draft.prompt.tokens, []).append(draft)
        self.rows, self.column = list(alike.values()), max(map(len, alike)) - 1
        self.starts = torch.zeros(len(drafts), dtype=torch.int64)
        self.starts[: len(alike)] = torch.tensor([self.column + 1 - len(each) for each in alike])
        # What is masked must still be finite.
        self.cache[:, :, : len(alike), :, : self.column] = 0
        if self.column:
            self._prefill(Tree([(tokens[:-1], ()) for tokens in alike]))

    def _prefill(self, tree: Tree) -> None:
        def attend(block: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            both = torch.stack([key, value]).transpose(1, 2)
            for row, path in enumerate(tree.paths):
                columns = slice(self.column - len(path), self.column)
                self.cache[block, :, row, :, columns] = both[:, :, path]
            return tree.attend(query, key, value, scale)

        cpu.forward(self.policy.model, tree.tokens, tree.positions, attend, self.frozen)

    def run(self, edit: Edits) -> None:
        while self.rows:
            last = [(row[0].tokens or row[0].prompt.tokens)[-1] for row in self.rows]
            nodes, starts = torch.arange(len(last)), self.starts[: len(last)]
            each_draft = nodes.repeat_interleave(torch.tensor([len(row) for row in self.rows]))
            bias = torch.where(torch.arange(self.column + 1) < starts[:, None], -torch.inf, 0.0)
            hidden = cpu.forward(
                self.policy.model,
                torch.tensor(last),
                self.column - starts,
                functools.partial(self._attend, bias[:, None, None]),
                self.frozen,
                functools.partial(cpu.edited, edit, nodes, each_draft),
            )
            [logits] = self.frozen([self.policy.model.get_output_embeddings()], hidden)
            for row, row_logits in zip(self.rows, logits, strict=True):
                advance(row, row_logits[None], self.settings, edit)
            self.column += 1
            self._fork()

    def _attend(
        self, bias: Tensor, block: int, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        keys, values = self.cache[block, :, : len(query), :, : self.column + 1]
        keys[:, :, -1], values[:, :, -1] = key, value
        # The queries that share a head's keys stand where a sequence's positions would.
        queries = query.unflatten(1, (key.shape[1], -1))
        return scaled_dot_product_attention(queries, keys, values, bias, scale=scale).flatten(1, 2)

    def _fork(self) -> None:
        """Part the drafts of a row that drew different tokens, and drop those that have ended."""
        forks: dict[tuple[int, int], list[Draft]] = {}
        for index, row in enumerate(self.rows):
            for draft in row:
                if not draft.ended:
                    forks.setdefault((index, draft.tokens[-1]), []).append(draft)
        # One fork of each row stays in place, and the others are copied to rows that are free.
        staying = {index: (index, token) for index, token in forks if index < len(forks)}
        moving = (fork for fork in forks if staying.get(fork[0]) != fork)
        self.rows = []
        for index in range(len(forks)):
            source, token = staying.get(index) or next(moving)
            self.rows.append(forks[source, token])
            if source != index:
                filled = self.cache[..., : self.column, :]
                filled[:, :, index], self.starts[index] = filled[:, :, source], self.starts[source]
