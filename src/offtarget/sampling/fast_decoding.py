"""Decoding on the fast path. Between stretches of steps, waiting answers replace ended ones."""

import functools
import math
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch

from offtarget.errors import OfftargetError
from offtarget.policy import Policy
from offtarget.policy.edits.edit import Edits, each_of
from offtarget.policy.fast import gpu
from offtarget.policy.fast.stepping import Stepper
from offtarget.sampling.drafts import NOT_FINITE, Draft
from offtarget.sampling.graphs import FIELDS, STRETCH, Graphs, padded
from offtarget.settings import Settings

# For the CUDA context, a prompt's activations and a step's logits.
_RESERVE_BYTES = 5 << 30
_PROMPT_TOKENS_AT_ONCE = 8192
# A prompt stays until its longest answer ends, which takes about this many times the mean.
_LINGERING = 3


@dataclass(frozen=True)
class Room:
    """The cache: `rows` answers of `answer_length` places, and then `prompts` likewise.

    Recurrent state has a slot for each, in the same order.
    """

    rows: int
    answer_length: int
    prompts: int
    prompt_length: int

    @classmethod
    def plan(
        cls, policy: Policy, stepper: Stepper, settings: Settings, drafts: Sequence[Draft]
    ) -> "Room":
        """From the card's size and not from what is free, so that a repeat is batched alike."""
        prompts = [prompt for prompt, _ in groupby(draft.prompt.tokens for draft in drafts)]
        longest, free = max(map(len, prompts)), math.inf
        if policy.model.device.type == "cuda":
            # A trained weight also has a gradient, two moments, a reference and a copy to decode.
            held = sum(p.nbytes * (6 if p.requires_grad else 1) for p in policy.model.parameters())
            free = gpu.memory_limit() - held - _RESERVE_BYTES
        place, slot = stepper.bytes_for(1, 0), stepper.bytes_for(0, 1)
        for rows in range(min(settings.sample_batch, len(drafts)), 0, -1):
            count = min(len(prompts), math.ceil(_LINGERING * rows * len(prompts) / len(drafts)))
            room = cls(rows, settings.max_answer_tokens, count, longest)
            if room.places * place + room.slots * slot <= free:
                break
        return room

    @property
    def slots(self) -> int:
        return self.rows + self.prompts

    @property
    def places(self) -> int:
        return self.start(self.slots)

    def start(self, slot: int) -> int:
        answers = min(slot, self.rows)
        return answers * self.answer_length + (slot - answers) * self.prompt_length


@dataclass
class _Row:
    """`run` counts the runs of neighbouring answers that have one prompt."""

    draft: Draft
    edited: bool
    run: int
    slot: int = -1


@torch.no_grad()
def decode(
    policy: Policy,
    settings: Settings,
    drafts: Sequence[Draft],
    edit: Edits,
    edited: Sequence[bool] | None = None,
) -> None:
    """Write every draft to its end. `edited` says which get the edit, if not all do."""
    if not drafts:
        return
    policy.check(edit)
    graphs = Graphs.of(policy)
    graphs.use(edit)
    room = Room.plan(policy, graphs.stepper, settings, drafts)
    # The cache is most of the card, so the update's free blocks must go first, and it afterwards.
    torch.cuda.empty_cache()
    try:
        graphs.stepper.reserve(room.places, room.slots)
        _Batch(policy, settings, graphs, room, drafts, edited or [True] * len(drafts)).run()
    finally:
        graphs.stepper.release()
        torch.cuda.empty_cache()
        for given, kept in zip(each_of(edit), each_of(graphs.edit), strict=True):
            given.count(kept.take_count())


class _Batch:
    def __init__(
        self,
        policy: Policy,
        settings: Settings,
        graphs: Graphs,
        room: Room,
        drafts: Sequence[Draft],
        edited: Sequence[bool],
    ) -> None:
        self.policy, self.settings, self.graphs, self.room = policy, settings, graphs, room
        self.prompts: list[tuple[int, ...]] = []
        self.waiting: deque[_Row] = deque()
        for draft, flag in zip(drafts, edited, strict=True):
            if draft.prompt.tokens not in self.prompts[-1:]:
                self.prompts.append(draft.prompt.tokens)
            self.waiting.append(_Row(draft, flag, len(self.prompts) - 1))
        self.unfinished = Counter(row.run for row in self.waiting)
        self.live: list[_Row] = []
        self.free_rows, self.free_prompts = [*range(room.rows)], [*range(room.rows, room.slots)]
        self.prompt_slots: list[int] = []  # Of each run whose prompt has been read.

    def run(self) -> None:
        while self.live or self.waiting:
            self._admit()
            steps = min(STRETCH, *map(self._steps_until_due, self.live))
            written = self.graphs.run(self.policy, self.settings, *self._tables(), steps)
            for row, tokens, logprobs in zip(self.live, *written, strict=False):
                self._hand_over(row, tokens, logprobs)
            self.live = [row for row in self.live if not row.draft.ended]

    def _steps_until_due(self, row: _Row) -> int:
        """The host must see an answer that reaches its think budget, to say what is forced."""
        written, budget = len(row.draft.tokens), row.draft.budget
        return (budget if written < budget else self.settings.max_answer_tokens) - written

    def _admit(self) -> None:
        admitted = []
        while self.waiting and self.free_rows:
            if self.waiting[0].run == len(self.prompt_slots):
                if not self.free_prompts:
                    break
                self._read_prompts()
            admitted.append(row := self.waiting.popleft())
            row.slot = self.free_rows.pop()
        if admitted:
            slots = [(row.slot, self.prompt_slots[row.run]) for row in admitted]
            self.graphs.stepper.begin(*self.policy.tensor(slots).T)
        self.live += admitted

    def _read_prompts(self) -> None:
        """Several of the next prompts, up to their last tokens, with the trainer's own rounding."""
        policy, stepper, first = self.policy, self.graphs.stepper, len(self.prompt_slots)
        most = min(len(self.free_prompts), _PROMPT_TOKENS_AT_ONCE // self.room.prompt_length or 1)
        texts = {self.free_prompts.pop(): p[:-1] for p in self.prompts[first : first + most]}
        self.prompt_slots += texts
        if empty := [slot for slot, text in texts.items() if not text]:
            stepper.begin(policy.tensor(empty), None)
        if lengths := {slot: len(text) for slot, text in texts.items() if text}:
            places = np.concatenate([self.room.start(s) + np.arange(n) for s, n in lengths.items()])
            slots, sizes = policy.tensor([*lengths]), policy.tensor([*lengths.values()])
            ids = [token for text in texts.values() for token in text]
            keep = functools.partial(stepper.keep, policy.tensor(places), slots, sizes)
            gpu.forward(policy.model, ids, [(length, ()) for length in lengths.values()], keep=keep)

    def _tables(self) -> tuple[np.ndarray, np.ndarray]:
        """As `Graphs.run` takes them. The rows that pad the batch are all 0, and so idle."""
        size, tile = padded(len(self.live)), self.graphs.stepper.tile_rows
        table = np.zeros((len(FIELDS) + STRETCH, size), np.int64)
        uniforms, forced = np.zeros((STRETCH, size)), table[len(FIELDS) :]
        drafts, prompts = (
            [r.draft for r in self.live],
            [self.prompt_slots[r.run] for r in self.live],
        )
        starts: list[int] = []
        end = 0
        for _, same in groupby(row.run for row in self.live):
            starts += range(end, end := end + len(list(same)), tile)
        fields = {
            "going": [1] * len(drafts),
            "slot": [row.slot for row in self.live],
            "prompt": [self.room.start(slot) for slot in prompts],
            "prompt_length": [len(draft.prompt.tokens) - 1 for draft in drafts],
            "answer": [self.room.start(row.slot) for row in self.live],
            "written": [len(draft.tokens) for draft in drafts],
            "tile_start": starts,
            "tile_size": np.diff([*starts, end]).tolist(),
            "tiles": [len(starts)],
            "last": [(draft.tokens or draft.prompt.tokens)[-1] for draft in drafts],
            "limit": [len(draft.uniforms) for draft in drafts],
            "edited": [row.edited for row in self.live],
        }
        for line, name in zip(table, FIELDS, strict=False):
            line[: len(fields[name])] = fields[name]
        forced[:] = -1
        for index, draft in enumerate(drafts):
            written = len(draft.tokens)
            draws = draft.uniforms[written : written + STRETCH]
            uniforms[: len(draws), index] = draws
            if draft.forced:
                forced[:, index] = [draft.forced.get(written + n, -1) for n in range(STRETCH)]
        return table, uniforms

    def _hand_over(self, row: _Row, tokens: Sequence[int], logprobs: Sequence[float]) -> None:
        for token, logprob in zip(tokens, logprobs, strict=True):
            if math.isnan(logprob):
                raise OfftargetError(NOT_FINITE)
            row.draft.add(token, logprob)
            if row.draft.ended:
                self.free_rows.append(row.slot)
                self.unfinished[row.run] -= 1
                if not self.unfinished[row.run]:
                    self.free_prompts.append(self.prompt_slots[row.run])
                return
