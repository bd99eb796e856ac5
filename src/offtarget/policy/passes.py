"""How much goes through a model at once on a GPU, and what to say when it is too much.

Whatever changes a result's rounding is chosen from the card's size, and never from what is free
on it. So other processes on the card do not change a result.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from offtarget import memory
from offtarget.errors import OfftargetError
from offtarget.memory import Shape
from offtarget.policy.groups import Answer, Group

# The share of memory that the allocator's gaps leave usable.
_USABLE = 0.9
FEWER_TOKENS, FEWER_ROWS = "lower pass_tokens", "lower sample_batch"


def shape_of(model: Any) -> Shape:
    return Shape.of(model.config.get_text_config().to_dict())


def memory_limit() -> int:
    """What this process's tensors may take of the GPU, if it has the GPU to itself."""
    total = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    share = torch.cuda.get_per_process_memory_fraction()
    return int(min(total * share, total - memory.CONTEXT_BYTES))


def held_bytes(model: Any) -> int:
    """What the weights take, and the state of their training."""
    return sum(
        each.numel() * memory.TRAINED_BYTES if each.requires_grad else each.nbytes
        for each in model.parameters()
    )


def room_beside(held: int) -> int:
    """What a card of this size leaves for a cache or for activations."""
    return memory_limit() - held - memory.RESERVE_BYTES


def spare_now() -> float:
    """What activations could take at this moment. It may only decide what changes no result."""
    reachable = min(memory_limit(), torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved())
    return _USABLE * (reachable - torch.cuda.memory_allocated() - memory.RESERVE_BYTES)


def choose_tokens(model: Any, fast: bool, recomputes: bool) -> int:
    """The most tokens in a pass with gradients. On a CPU it is 0, for no limit."""
    if model.device.type != "cuda":
        return 0
    sizes = shape_of(model), model.dtype.itemsize, _USABLE * room_beside(held_bytes(model))
    return memory.fast_pass_tokens(*sizes) if fast else memory.plain_pass_tokens(*sizes, recomputes)


def plain_rows(model: Any, most: int, prompt: int, answer: int) -> int:
    """How many answers of these lengths the plain path samples at once, up to `most`."""
    if model.device.type != "cuda":
        return most
    each = memory.plain_row_bytes(shape_of(model), model.dtype.itemsize, prompt, answer)
    return max(1, min(most, int(_USABLE * room_beside(held_bytes(model)) / each)))


def cut(
    groups: Sequence[Group], answers: int, tokens: int, *, shared: bool, padded: bool
) -> Iterator[list[Group]]:
    """Passes of at most so many `answers` and `tokens`, in order. A limit of 0 is none.

    A `shared` prompt counts once in a pass, and else once for each answer. If rows are `padded`,
    each counts as the longest. An answer that is over the limit by itself goes alone.
    """
    taken: list[tuple[int, Answer]] = []
    total = longest = 0
    for index, group in enumerate(groups):
        for answer in group.answers:
            alone = len(group.prompt.tokens) - 1 + len(answer.tokens)
            joins = shared and taken and taken[-1][0] == index
            total, longest = total + (len(answer.tokens) if joins else alone), max(longest, alone)
            size = longest * (len(taken) + 1) if padded else total
            if taken and (len(taken) == answers or 0 < tokens < size):
                yield _regrouped(groups, taken)
                taken, total, longest = [], alone, alone
            taken.append((index, answer))
    if taken:
        yield _regrouped(groups, taken)


def _regrouped(groups: Sequence[Group], taken: Sequence[tuple[int, Answer]]) -> list[Group]:
    answers: dict[int, list[Answer]] = {}
    for index, answer in taken:
        answers.setdefault(index, []).append(answer)
    return [Group(groups[index].prompt, tuple(each)) for index, each in answers.items()]


@contextlib.contextmanager
def fitting(doing: str, fix: str) -> Iterator[None]:
    """Turn running out of the GPU's memory into one line, with the `fix`."""
    try:
        yield
    except RuntimeError as error:
        # Outside torch's allocator, CUDA, Triton and cuBLAS each have their own error for it.
        if not any(words in str(error) for words in ("out of memory", "STATUS_ALLOC_FAILED")):
            raise
        raise OfftargetError(
            f"the GPU ran out of memory while {doing}: {fix}, or run fewer jobs on the card"
        ) from error
