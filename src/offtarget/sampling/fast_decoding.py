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
from offtarget.policy import Policy, passes
from offtarget.policy.edits.edit import Edits
from offtarget.policy.fast import gpu
from offtarget.policy.fast.replay import Replays
from offtarget.policy.fast.stepping import Stepper
from offtarget.sampling.drafts import NOT_FINITE, Draft
from offtarget.sampling.graphs import FIELDS, STRETCH, Graphs, padded
from offtarget.settings import Settings

# A cache of more than this share of the card cannot lie beside the update's memory.
_LARGE_CACHE = 1 / 8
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
    def plan(cls, stepper: Stepper, settings: Settings, drafts: Sequence[Draft]) -> "Room":
        """From the card's size and not from what is free, so that a repeat is batched alike."""
        prompts = [prompt for prompt, _ in groupby(draft.prompt.tokens for draft in drafts)]
        longest, free = max(map(len, prompts)), math.inf
        if stepper.model.device.type == "cuda":
            free = passes.room_beside(stepper.layout.held_bytes)
        for rows in range(min(settings.sample_batch, len(drafts)), 0, -1):
            count = min(len(prompts), math.ceil(_LINGERING * rows * len(prompts) / len(drafts)))
            room = cls(rows, settings.max_answer_tokens, count, longest)
            if room.bytes_in(stepper) <= free:
                break
        return room

    def bytes_in(self, stepper: Stepper) -> int:
        return self.places * stepper.place_bytes + self.slots * stepper.slot_bytes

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
    with passes.fitting("sampling", passes.FEWER_ROWS):
        graphs = Graphs.of(policy)
        stepper, room = graphs.stepper, Room.plan(graphs.stepper, settings, drafts)
        on_gpu = policy.model.device.type == "cuda"
        # Handing memory back to the driver takes longer than a small model's whole step.
        large = on_gpu and room.bytes_in(stepper) > _LARGE_CACHE * passes.memory_limit()
        if large:
            Replays.forget(stepper.layout)
            torch.cuda.empty_cache()
        try:
            stepper.reserve(room.places, room.slots)
            batch = _Batch(policy, settings, graphs, room, drafts, edited or [True] * len(drafts))
            batch.run(edit)
        finally:
            stepper.release()
            if large:
                torch.cuda.empty_cache()


class _Batch:
    """The answers that are being written, and those that wait for a slot in the cache."""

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

    def run(self, edit: Edits) -> None:
        while self.live or self.waiting:
            self._admit()
            steps = min(STRETCH, *map(self._steps_until_due, self.live))
            self._hand_over(
                *self.graphs.run(self.policy, self.settings, edit, *self._tables(), steps)
            )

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
            unanswered = [(length, ()) for length in lengths.values()]
            gpu.forward(policy.model, stepper.layout, ids, unanswered, keep=keep, alone=True)

    def _tables(self) -> tuple[np.ndarray, np.ndarray]:
        """As `Graphs.run` takes them. The rows that pad the batch are all 0, and so idle."""
        size, tile = padded(len(self.live)), self.graphs.stepper.tile_rows
        table = np.zeros((len(FIELDS) + STRETCH, size), np.int64)
        uniforms, forced = np.zeros((STRETCH, size)), table[len(FIELDS) :]
        drafts = [row.draft for row in self.live]
        starts: list[int] = []
        prompt_starts, end = {}, 0
        for run, same in groupby(row.run for row in self.live):
            prompt_starts[run] = self.room.start(self.prompt_slots[run])
            start, end = end, end + len(list(same))
            starts += range(start, end, tile)
        fields = {
            "going": [1] * len(drafts),
            "slot": [row.slot for row in self.live],
            "prompt": [prompt_starts[row.run] for row in self.live],
            "prompt_length": [len(draft.prompt.tokens) - 1 for draft in drafts],
            "answer": [row.slot * self.room.answer_length for row in self.live],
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

    def _hand_over(self, tokens: np.ndarray, logprobs: np.ndarray) -> None:
        """Give each live draft its row of a stretch up to its end, and free what has ended."""
        tokens, logprobs = tokens[: len(self.live)], logprobs[: len(self.live)]
        left = [len(row.draft.uniforms) - len(row.draft.tokens) for row in self.live]
        stops = np.isin(tokens, list(self.policy.stop_tokens))
        counts = np.minimum(left, np.where(stops.any(1), stops.argmax(1) + 1, tokens.shape[1]))
        if np.isnan(logprobs[np.arange(tokens.shape[1]) < counts[:, None]]).any():
            raise OfftargetError(NOT_FINITE)
        written = zip(self.live, counts.tolist(), tokens.tolist(), logprobs.tolist(), strict=True)
        self.live = []
        for row, count, ids, values in written:
            row.draft.extend(ids[:count], values[:count])
            if not row.draft.ended:
                self.live.append(row)
                continue
            self.free_rows.append(row.slot)
            self.unfinished[row.run] -= 1
            if not self.unfinished[row.run]:
                self.free_prompts.append(self.prompt_slots[row.run])
