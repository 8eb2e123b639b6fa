"""What the loop asks of a task."""

from typing import Protocol

from torch import Tensor

from workers.data.example import Example
from workers.data.pack import Targets


class Objective(Protocol):
    """The loss is the total of named terms, each a sum over a denominator.

    Denominators are known before any backward pass and are added up over all ranks, so the step divides
    once and the gradient does not depend on how examples were split.
    """

    def expand(self, examples: list[Example]) -> list[Example]:
        """What to score for a rank's examples. An example's sequences stay in one micro-batch."""

    def denominators(self, examples: list[Example]) -> dict[str, float]:
        """Each term's share from these expanded examples. It names every term, even for no examples."""

    def sums(self, log_probabilities: Tensor, targets: Targets) -> dict[str, Tensor]:
        """Each term's sum over one micro-batch."""
