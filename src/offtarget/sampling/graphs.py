"""A decoding step as a CUDA graph, kept from one sampling call to the next."""

import functools
import weakref
from collections.abc import Callable, Hashable

import numpy as np
import torch

from offtarget.kernels.decoding import Rows
from offtarget.kernels.products import TILE
from offtarget.policy import Policy, Removal
from offtarget.policy.edits.edit import LOGITS, Edits, edits_at
from offtarget.policy.fast.stepping import Stepper, kernels_for
from offtarget.settings import Settings

# The most steps between two looks from the host.
STRETCH = 16
# A `Rows`, and each row's last token, the length at which it must end, and whether it is edited.
FIELDS = (*Rows._fields, "last", "limit", "edited")
# The kind of an edit whose graphs serve one call only.
_PASSING = "passing"


def padded(rows: int) -> int:
    """Few sizes, so that few graphs are captured."""
    step = TILE if rows <= 64 else 2 * TILE
    return -(-rows // step) * step


class Graphs:
    """A policy's `Stepper`, and a graph for each number of rows and way of sampling so far."""

    def __init__(self, policy: Policy) -> None:
        self.stepper, self.addresses = Stepper(policy.model), _addresses(policy)
        self.steps: dict[Hashable, _Step] = {}
        self.edits: dict[Hashable, Removal] = {}
        self.edit: Edits = None
        self.kind: Hashable = None

    @classmethod
    @torch.no_grad()
    def of(cls, policy: Policy) -> "Graphs":
        """With the adapter as it is now. They are made anew if any other weight may differ."""
        trained = (name for name, each in policy.model.named_parameters() if each.requires_grad)
        same = policy in _KEPT and _KEPT[policy].addresses == _addresses(policy)
        if not (same and all(".lora_" in name for name in trained)):
            _KEPT.pop(policy, None)
            _KEPT[policy] = cls(policy)
        _KEPT[policy].stepper.refresh()
        return _KEPT[policy]

    def use(self, edit: Edits) -> None:
        """A graph holds its edit's tensors, so a removal is copied into one that stays."""
        if isinstance(edit, list | tuple) and len(edit) == 1:
            [edit] = edit
        self.edit, self.kind = edit, _PASSING if edit else None
        self.steps = {key: step for key, step in self.steps.items() if step.kind != _PASSING}
        if isinstance(edit, Removal):
            device = self.stepper.model.device
            tensors = [each for own in edit.directions.values() for each in own]
            shapes = tuple(None if each is None else each.shape for each in tensors)
            self.kind = edit.blocks, shapes, edit.strength
            if self.kind not in self.edits:
                copies = (own.to(device, copy=True) for own in edit.directions.values())
                bases, centres = zip(*copies, strict=True)
                self.edits[self.kind] = Removal(edit.blocks, bases, edit.strength, centre=centres)
            self.edit = kept = self.edits[self.kind]
            held = (each for own in kept.directions.values() for each in own)
            for target, source in zip(held, tensors, strict=True):
                if target is not None and source is not None:
                    target.copy_(source)

    def run(
        self,
        policy: Policy,
        settings: Settings,
        table: np.ndarray,
        uniforms: np.ndarray,
        steps: int,
    ) -> tuple[list[list[int]], list[list[float]]]:
        """Each row's next tokens and their log-probabilities; past its end they mean nothing.

        table: [FIELDS and then STRETCH forced tokens or -1, rows]; uniforms: [STRETCH, rows].
        """
        rows = table.shape[1]
        tokens = frozenset(policy.stop_tokens)
        key = rows, self.kind, settings.temperature, settings.top_p, tokens
        own = self.steps[key] = self.steps.get(key) or _Step(policy, rows, self.kind)
        own.table.copy_(torch.from_numpy(table))
        own.uniforms.copy_(torch.from_numpy(uniforms))
        own.index.zero_()
        step = functools.partial(own.take, policy, settings, self.stepper, self.edit)
        for _ in range(steps):
            if own.graph:
                own.graph.replay()
            else:
                step()  # Outside a graph first, so that its kernels compile and load.
                own.graph = self._captured(step) if own.table.is_cuda else None
        return own.tokens[:steps].T.tolist(), own.logprobs[:steps].T.tolist()

    def _captured(self, step: Callable[[], None]) -> torch.cuda.CUDAGraph:
        # Nothing that a step allocates outlives it, so the graphs can share their memory.
        pool = next((each.graph.pool() for each in self.steps.values() if each.graph), None)
        # Not by `torch.cuda.graph`, which empties the allocator's cache each time.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(_stream()):
            graph.capture_begin(pool)
            try:
                step()
            finally:
                graph.capture_end()
        return graph


_KEPT: weakref.WeakKeyDictionary[Policy, Graphs] = weakref.WeakKeyDictionary()


def _addresses(policy: Policy) -> list[int]:
    return [parameter.data_ptr() for parameter in policy.model.parameters()]


@functools.cache
def _stream() -> torch.cuda.Stream:
    """cuBLAS takes a workspace for each stream, which must not come from a graph's memory."""
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        square = torch.ones(TILE, TILE, device="cuda")
        torch.addmm(square[0], square, square @ square)
    return stream


class _Step:
    """The tables that a graph reads and writes. `index` counts the steps of a stretch."""

    def __init__(self, policy: Policy, rows: int, kind: Hashable) -> None:
        self.kind = kind
        self.graph: torch.cuda.CUDAGraph | None = None
        self.index, self.stops = policy.tensor([0]), policy.tensor([-1, *policy.stop_tokens])
        self.table = self.index.new_zeros(len(FIELDS) + STRETCH, rows)
        self.tokens = self.index.new_zeros(STRETCH, rows)
        self.logprobs, self.uniforms = self.tokens.float(), self.tokens.double()

    def take(self, policy: Policy, settings: Settings, stepper: Stepper, edit: Edits) -> None:
        *fields, last, limit, edited = self.table[: len(FIELDS)]
        rows, forced = Rows(*fields), self.table[len(FIELDS) :]
        mask = rows.going.logical_and(edited)
        logits = policy.head(stepper(last, rows, edit, mask))
        for each in edits_at(edit, LOGITS):
            logits = policy.vocabulary.ban_padding(each.masked(logits, mask, LOGITS))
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
