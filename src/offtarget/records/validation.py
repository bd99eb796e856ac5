"""What is recorded of a direction that was found from examples, and when it passes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from offtarget.records.checks import HOLDS, check
from offtarget.records.files import Row

# What a direction must reach on the held-back examples. The effect is in nats a token.
LEAST_AUC, LARGEST_P, LEAST_EFFECT = 0.7, 0.05, 0.01


@dataclass(frozen=True)
class Validation:
    """How a direction fares on held-back examples, of which `positive` and `negative` count the
    independent ones: the responses to one prompt are averaged.

    `auc` is the chance that a positive example lies further along the direction than a negative
    one, and `p` is the one-sided Mann-Whitney test of that. `effect` is how much more the removal
    lowers the log-probability of a positive response than of a negative one, in nats a token.
    `random_effect` is the same for the random control, which moves the stream `random_size` times
    as far as the removal does.
    """

    positive: int
    negative: int
    auc: float
    p: float
    effect: float
    random_effect: float
    random_size: float

    @classmethod
    def of(cls, row: Mapping[Any, Any]) -> "Validation":
        """From a row of a table, which may have other columns too."""
        return cls(**{field.name: row[field.name] for field in fields(cls)})

    def checks(self, subject: str = "The direction") -> list[Row]:
        beyond_random = self.effect - max(self.random_effect, 0)
        return [
            check(f"{subject} separates held-back examples (AUC)", self.auc, LEAST_AUC, 1),
            check(f"{subject} separates them beyond chance (p)", self.p, 0, LARGEST_P),
            check(
                f"{subject}, when removed, lowers the positive ones more than its control does",
                beyond_random,
                LEAST_EFFECT,
                math.inf,
            ),
        ]

    @property
    def passed(self) -> bool:
        return all(row["state"] == HOLDS for row in self.checks())
