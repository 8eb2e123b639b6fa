"""What the loop asks of a task, and what it gives it."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from workers.data.example import Example
from workers.generation.generator import Generator
from workers.step.runner import StepBatch, StepRunner
from workers.tasks import ObjectiveConfig


@dataclass(frozen=True)
class ObjectiveContext:
    settings: ObjectiveConfig  # the trial's
    generator: Generator
    start: list[Tensor] | None = None  # the trainable weights before the first step, where they are needed


class Objective(Protocol):
    """Every rank makes the same calls, with all the examples."""

    def prepare_batch(self, examples: list[Example], runner: StepRunner, seed: int) -> StepBatch:
        """For one step. It may sample answers, by a `seed` that is the step's own."""

    def held_out(self, examples: list[Example], runner: StepRunner) -> dict[str, list[float]]:
        """Each row's `nll` and `tokens`, or its `loss` and other scores. With none, minus the reward."""
