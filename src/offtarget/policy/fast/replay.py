"""A small model's packed passes as CUDA graphs, forward and backward.

Launching its kernels one by one takes the host several times as long as the GPU takes to run them.
No edit is captured: a pass has graphs for each stretch of blocks between its edits. A replay runs
the same kernels as the pass itself, so whether one is used changes no result.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

import offtarget.policy.passes as passes
from offtarget.kernels.lora import Stacked
from offtarget.kernels.products import TILE
from offtarget.policy.fast.layout import Layout
from offtarget.policy.fast.packed_row import PackedRow, Stretch

# The passes before this one compile the kernels. Capturing then costs about one more pass.
_CAPTURED_AT = 3
_MOST_KEPT, _MOST_TABLE_BYTES = 24, 1 << 29
# The graphs keep their activations' memory between passes, so they may have only this share.
_ROOM = 1 / 3


@functools.cache
def capture_stream() -> torch.cuda.Stream:
    """cuBLAS takes a workspace for each stream, and in the backward pass's thread another. Neither
    may come from a graph's memory."""
    with torch.cuda.stream(stream := torch.cuda.Stream()), torch.inference_mode(False):
        square = torch.ones(TILE, TILE, device="cuda", requires_grad=True)
        with torch.enable_grad():
            torch.addmm(square[0], square, square @ square).sum().backward()
    return stream


@contextlib.contextmanager
def _capturing(pool: Any) -> Iterator[torch.cuda.CUDAGraph]:
    """Unlike `torch.cuda.graph`, this does not empty the allocator's cache."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(capture_stream()):
        graph.capture_begin(pool)
        try:
            yield graph
        finally:
            graph.capture_end()


class Replays:
    """A model's captured passes, the last used last. Only one runs at a time, so they share one
    pool of memory."""

    def __init__(self) -> None:
        self.captured: dict[Hashable, _Captured] = {}
        self._seen: Counter[Hashable] = Counter()
        self._pool: Any = None
        self._pool_bytes = 0

    @classmethod
    def of(cls, layout: Layout) -> "Replays":
        return _KEPT.setdefault(layout, cls())

    @staticmethod
    def forget(layout: Layout) -> None:
        """Give up the graphs' memory."""
        _KEPT.pop(layout, None)

    def find(
        self, row: PackedRow, stretches: Sequence[Stretch], hidden: Tensor
    ) -> Callable[[Stretch, Tensor], Tensor] | None:
        """What stands for `row.stretch`, unless this pass is too large or among the first."""
        layout, learns = row.layout, torch.is_grad_enabled()
        values = layout.shape.token_values(0 if learns else layout.shape.blocks)
        size = len(hidden) * values * layout.blocks[0].dtype.itemsize
        if size > _ROOM * passes.room_beside(layout.held_bytes):
            self._empty()
            return None
        kind = stretches, learns, row.keep is None, torch.is_inference_mode_enabled()
        self._seen[kind] += 1
        if self._seen[kind] < _CAPTURED_AT:
            return None

        tables = [row.cos, row.sin, *row.attend.tables_for(layout.blocks[0].mixer, learns)]
        key = kind, *(table.shape for table in tables)
        captured = self.captured.pop(key, None)
        if captured is None:
            # A smaller pass can use a larger one's memory, but not the other way round.
            if size > self._pool_bytes:
                self._empty()
                self._pool, self._pool_bytes = torch.cuda.graph_pool_handle(), size
            if not self.captured or self._seen[kind] == _CAPTURED_AT:
                torch.cuda.empty_cache()  # What earlier passes left is of no use to the pool.
            captured = _Captured(row, tables, stretches, hidden, self._pool)
        self.captured[key] = captured
        self._drop_the_oldest()
        torch._foreach_copy_(captured.tables, tables)
        return functools.partial(captured.replay, row)

    def _drop_the_oldest(self) -> None:
        """Beside the pool each pass has tables, which in fp32 grow with its length squared."""
        while len(self.captured) > 1:
            held = sum(table.nbytes for each in self.captured.values() for table in each.tables)
            if len(self.captured) <= _MOST_KEPT and held <= _MOST_TABLE_BYTES:
                break
            del self.captured[next(iter(self.captured))]

    def _empty(self) -> None:
        self.captured, self._pool, self._pool_bytes = {}, None, 0


_KEPT: weakref.WeakKeyDictionary[Layout, Replays] = weakref.WeakKeyDictionary()


class _Captured:
    """A pass of one size. Its graphs read `tables`, which say where the row's tokens belong."""

    def __init__(
        self,
        row: PackedRow,
        tables: list[Tensor],
        stretches: Sequence[Stretch],
        hidden: Tensor,
        pool: Any,
    ) -> None:
        self.tables = tables
        self.pieces = {stretch: _Piece(row, stretch, hidden, pool) for stretch in stretches}
        if torch.is_grad_enabled():
            for piece in reversed(self.pieces.values()):  # The order in which they use the pool.
                piece.capture_backward(pool)

    def replay(self, row: PackedRow, stretch: Stretch, hidden: Tensor) -> Tensor:
        piece = self.pieces[stretch]
        out = _Replay.apply(piece, hidden, *piece.halves)
        if row.keep:
            for kept in piece.kept:
                row.keep(*kept)
        return out


class _Piece:
    """A stretch's graphs, and the tensors that they read and write.

    `halves` are the stretch's LoRA matrices, in order of width. `of_halves` holds their gradients,
    joined into one tensor for each width.
    """

    def __init__(self, row: PackedRow, stretch: Stretch, hidden: Tensor, pool: Any) -> None:
        with torch.no_grad():
            stacks = row.layout.stacks()  # These stay where they are, and follow the adapter.
        blocks = slice(stretch.first, stretch.end)
        self.halves = _halves(stacks[blocks])
        stacks[blocks] = [list(map(_with_new_leaves, block)) for block in stacks[blocks]]
        self.input = torch.zeros_like(hidden, requires_grad=torch.is_grad_enabled())
        self.leaves = [self.input, *_halves(stacks[blocks])]
        self.kept: list[tuple[Any, ...]] = []
        keep = (lambda *kept: self.kept.append(kept)) if row.keep else None
        own_row = dataclasses.replace(row, stacks=stacks, keep=keep)
        with _capturing(pool) as self.forward:
            self.output = own_row.stretch(stretch, self.input)

    def capture_backward(self, pool: Any) -> None:
        self.upstream = torch.zeros_like(self.output)
        with _capturing(pool) as self.backward:
            self.of_input, *rest = torch.autograd.grad(self.output, self.leaves, self.upstream)
            self.of_halves = [torch.cat(list(alike)) for _, alike in groupby(rest, _width)]
        self.output = self.output.detach()


def _halves(stacks: Sequence[Sequence[Stacked]]) -> list[Tensor]:
    parts = [part for block in stacks for stack in block for part in stack.parts]
    return sorted((half for part in parts for half in (part.lora.down, part.lora.up)), key=_width)


def _width(matrix: Tensor) -> int:
    return matrix.shape[1]


def _with_new_leaves(stack: Stacked) -> Stacked:
    """A parameter's gradient belongs to the default stream, which a capture may not touch."""
    parts = []
    for part in stack.parts:
        down, up = (half.detach().requires_grad_() for half in (part.lora.down, part.lora.up))
        parts.append(part._replace(lora=part.lora._replace(down=down, up=up)))
    return stack._replace(parts=parts)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, piece: _Piece, hidden: Tensor, *_: Tensor) -> Tensor:
        ctx.piece = piece
        piece.input.copy_(hidden)
        piece.forward.replay()
        return piece.output.detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        piece = ctx.piece
        piece.upstream.copy_(upstream)
        piece.backward.replay()
        gradients = [piece.of_input.clone()]
        for joined, (_, alike) in zip(piece.of_halves, groupby(piece.halves, _width), strict=True):
            gradients += joined.clone().split([half.shape[0] for half in alike])
        return None, *gradients
