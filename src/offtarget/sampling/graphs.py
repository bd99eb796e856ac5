"""A decoding step as CUDA graphs, kept from one sampling call to the next.

No edit is ever captured: a graph would skip its Python and freeze what that reads. The step is cut
into graphs at the places that are edited, and the edits run between them. So one set of graphs
serves all edits of the same places.
"""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from offtarget.kernels.decoding import Rows
from offtarget.kernels.products import TILE
from offtarget.policy import Policy
from offtarget.policy.edits.edit import LOGITS, Edits, Place, each_of, edits_at
from offtarget.policy.fast.layout import Layout
from offtarget.policy.fast.replay import capture_stream
from offtarget.policy.fast.stepping import Change, Stepper, kernels_for
from offtarget.settings import Settings

# The most steps between two looks from the host.
STRETCH = 16
# A `Rows`, and each row's last token, the length at which it must end, and whether it is edited.
FIELDS = (*Rows._fields, "last", "limit", "edited")


def padded(rows: int) -> int:
    """Few sizes, so that few graphs are captured."""
    step = TILE if rows <= 64 else 2 * TILE
    return -(-rows // step) * step


class _Piece(NamedTuple):
    """A graph and, unless it ends the step, the place after it with the values there."""

    graph: torch.cuda.CUDAGraph
    pause: tuple[Place, Tensor] | None


class Graphs:
    """A policy's `Stepper`, and graphs for each number of rows and way of sampling so far."""

    def __init__(self, stepper: Stepper) -> None:
        self.stepper = stepper
        self.steps: dict[Hashable, _Step] = {}

    @classmethod
    def of(cls, policy: Policy) -> "Graphs":
        """With the adapter as it is now."""
        layout = Layout.of(policy.model)
        if policy not in _KEPT or _KEPT[policy].stepper.layout is not layout:
            _KEPT[policy] = cls(Stepper(policy.model, layout))
        return _KEPT[policy]

    def run(
        self,
        policy: Policy,
        settings: Settings,
        edits: Edits,
        table: np.ndarray,
        uniforms: np.ndarray,
        steps: int,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The next tokens and their log-probabilities, [rows, steps]. Past a row's end they mean
        nothing.

        table: [FIELDS and then STRETCH forced tokens or -1, rows]; uniforms: [STRETCH, rows].
        """
        rows, places = table.shape[1], frozenset(p for edit in each_of(edits) for p in edit.places)
        # The output layer's LoRA is read where it lies, and `Policy.using` moves it.
        head = tuple(each.data_ptr() for each in policy.model.get_output_embeddings().parameters())
        drawing = settings.temperature, settings.top_p, frozenset(policy.stop_tokens)
        key = rows, places, head, drawing
        if key not in self.steps:
            self.steps[key] = _Step(policy, rows, places)
        step = self.steps[key]
        step.table.copy_(torch.from_numpy(table))
        step.uniforms.copy_(torch.from_numpy(uniforms))
        step.index.zero_()

        def change(place: Place, values: Tensor) -> None:
            for edit in edits_at(edits, place):
                values.copy_(edit.masked(values, step.mask, place))
            if place == LOGITS:  # A user's function could have lifted the ban.
                policy.vocabulary.ban_padding(values)

        take = functools.partial(step.take, policy, settings, self.stepper)
        for _ in range(steps):
            for graph, pause in step.pieces:
                graph.replay()
                if pause:
                    change(*pause)
            if not step.pieces:
                take(change)  # Outside a graph first, so that its kernels compile and load.
                step.pieces = self._captured(take) if step.table.is_cuda else []
        return step.tokens[:steps].cpu().numpy().T, step.logprobs[:steps].cpu().numpy().T

    def _captured(self, take: Callable[[Change], None]) -> list[_Piece]:
        # Nothing that a step computes in them is read after it, so graphs can share their memory.
        captured = (step.pieces[0].graph.pool() for step in self.steps.values() if step.pieces)
        pool, pieces = next(captured, None) or torch.cuda.graph_pool_handle(), []

        def begin() -> None:
            # Not by `torch.cuda.graph`, which empties the allocator's cache each time.
            pieces.append(_Piece(torch.cuda.CUDAGraph(), None))
            pieces[-1].graph.capture_begin(pool)

        def pause(place: Place, values: Tensor) -> None:
            pieces[-1].graph.capture_end()
            pieces[-1] = _Piece(pieces[-1].graph, (place, values))
            begin()

        with torch.cuda.stream(capture_stream()):
            begin()
            try:
                take(pause)
            finally:
                pieces[-1].graph.capture_end()
        return pieces


_KEPT: weakref.WeakKeyDictionary[Policy, Graphs] = weakref.WeakKeyDictionary()


class _Step:
    """The tables that a step's graphs read and write.

    `index` counts the steps of a stretch, and `mask` says which rows the step edits.
    """

    def __init__(self, policy: Policy, rows: int, places: frozenset[Place]) -> None:
        self.places = places
        self.pieces: list[_Piece] = []
        self.index, self.stops = policy.tensor([0]), policy.tensor([-1, *policy.stop_tokens])
        self.table = self.index.new_zeros(len(FIELDS) + STRETCH, rows)
        self.mask = self.index.new_zeros(rows, dtype=torch.bool)
        self.tokens = self.index.new_zeros(STRETCH, rows)
        self.logprobs, self.uniforms = self.tokens.float(), self.tokens.double()

    def take(self, policy: Policy, settings: Settings, stepper: Stepper, change: Change) -> None:
        *fields, last, limit, edited = self.table[: len(FIELDS)]
        rows, forced = Rows(*fields), self.table[len(FIELDS) :]
        if self.places:
            torch.logical_and(rows.going, edited, out=self.mask)
        logits = policy.head(stepper(last, rows, self.places, change))
        if LOGITS in self.places:
            change(LOGITS, logits)
        uniforms, forced = (each.index_select(0, self.index)[0] for each in (self.uniforms, forced))
        tokens, logprobs = kernels_for(last.device).choose(
            logits, uniforms, forced, settings.temperature, settings.top_p
        )
        self.tokens.index_copy_(0, self.index, tokens[None])
        self.logprobs.index_copy_(0, self.index, logprobs[None])
        self.index += 1
        last.copy_(tokens)
        rows.written.add_(1)
        rows.going.mul_((tokens[:, None] != self.stops).all(1) & (rows.written < limit))
