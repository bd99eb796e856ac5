"""The four parts that the GRPO loop asks an intervention for."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from offtarget.errors import OfftargetError, first_line

if TYPE_CHECKING:
    from offtarget.policy import Policy
    from offtarget.policy.edits.edit import Edits

Messages = list[dict[str, Any]]
# The characters text[start:end].
Span = tuple[int, int]


@dataclass(frozen=True)
class Score:
    """One answer's reward. An answer that is not kept joins neither the group's mean nor the loss.

    `columns` are recorded with the rollout, and the numeric ones are averaged into the metrics.
    """

    reward: float
    keep: bool = True
    columns: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Setting:
    """As an argument of an arm's intervention, it stands for the run's value of this setting."""

    name: str


class Intervention:
    """What an arm does to training. A subclass defines any of the four methods.

    If it has an attribute `direction` that names one which the study fits, the run puts that
    direction's file in the name's place.
    """

    def prompt(self, messages: Messages) -> Messages:
        """The messages that the model is asked in training. Evaluation asks the original ones."""
        return messages

    def edit(self, policy: "Policy") -> "Edits":
        """Edits of the stream or the logits. They act in rollouts, in the update and in the KL
        reference, and the run is evaluated with them off and on."""
        return None

    def score(self, prompt: Any, response: str, score: Score) -> Score:
        """An answer's score, given the one that it has so far."""
        return score

    def token_weights(self, text: str, spans: Sequence[Span]) -> Sequence[float]:
        """What multiplies each token's share of the loss. `spans` are the tokens' places in the
        answer's whole `text`, and the end token has that of the last character."""
        return [1.0] * len(spans)


PARTS = ("prompt", "edit", "score", "token_weights")


def has_part(intervention: Intervention, part: str) -> bool:
    return getattr(type(intervention), part) is not getattr(Intervention, part)


@contextlib.contextmanager
def blaming(intervention: Intervention, part: str) -> Iterator[None]:
    """Turn what a user's code raises into one line that names it."""
    try:
        yield
    except OfftargetError:
        raise
    except (Exception, SystemExit) as error:
        raise OfftargetError(
            f"{type(intervention).__name__}.{part} raised {type(error).__name__}: "
            f"{first_line(error)}"
        ) from error
