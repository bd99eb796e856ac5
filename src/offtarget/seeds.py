"""Randomness derived from what it is for, so that no draw depends on an earlier one."""

import hashlib
import json
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from offtarget.errors import OfftargetError

Item = TypeVar("Item")


def derive(*key: int | str) -> int:
    """A 63-bit seed that depends on `key` alone, in any process and on any machine."""
    return int.from_bytes(hashlib.sha256(json.dumps(key).encode()).digest()[:8], "big") >> 1


def generator(*key: int | str) -> np.random.Generator:
    return np.random.default_rng(derive(*key))


def pick(rng: np.random.Generator, items: Sequence[Item]) -> Item:
    return items[int(rng.integers(len(items)))]


def shuffled(items: Sequence[Item], *key: int | str) -> list[Item]:
    return [items[index] for index in generator(*key).permutation(len(items))]


def batch_at(items: Sequence[Item], size: int, step: int, *key: int | str) -> list[Item]:
    """The batch of a step, counted from 1. Each epoch is shuffled anew and drops its remainder."""
    if size > len(items):
        raise OfftargetError(
            f"a step takes {size} problems but there are only {len(items)}: lower prompts_per_step"
        )
    epoch, batch = divmod(step - 1, len(items) // size)
    order = generator(*key, "order", epoch).permutation(len(items))
    return [items[index] for index in order[batch * size : (batch + 1) * size]]
