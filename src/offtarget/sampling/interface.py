"""What the training loop and the evaluations ask of a sampler."""

from collections.abc import Sequence
from typing import Protocol

from offtarget.policy import Group, Prompt
from offtarget.policy.edits.edit import Edits


class Sampler(Protocol):
    def sample(
        self,
        prompts: Sequence[Prompt],
        count: int,
        key: Sequence[int | str],
        removal: Edits = None,
    ) -> list[Group]:
        """`count` answers to each prompt, from the policy's current weights.

        An answer's randomness derives from (*key, the prompt's id, its index in the group) alone.
        """
