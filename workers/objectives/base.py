"""What the loop asks of a task, and what it gives it."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from workers import spec
from workers.answering import Answerer
from workers.data.example import Example
from workers.step import Lesson, Stepper


@dataclass(frozen=True)
class Means:
    settings: spec.Objective  # the trial's
    answerer: Answerer
    start: list[Tensor] | None = None  # the trainable weights before the first step, where they are needed


class Objective(Protocol):
    """Every rank makes the same calls, with all the examples."""

    def lesson(self, examples: list[Example], stepper: Stepper, seed: int) -> Lesson:
        """For one step. It may sample answers, by a `seed` that is the step's own."""

    def held_out(self, examples: list[Example], stepper: Stepper) -> dict[str, list[float]]:
        """Each row's `nll` and `tokens`, or its `loss` and other scores. With none, minus the reward."""
