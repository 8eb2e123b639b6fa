"""Losses, as functions of per-token logprobs. A task's `loss_module` names one of these modules."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, cast

from workers.data.example import Example
from workers.generation.generator import Generator
from workers.objectives.reference import ReferenceModel
from workers.spec import Spec
from workers.step.runner import StepBatch, StepRunner
from workers.tasks import ObjectiveConfig

ScoreColumns = dict[str, list[Any]]  # named columns, with a value for each example


@dataclass(frozen=True)
class ObjectiveContext:
    settings: ObjectiveConfig  # the trial's
    generator: Generator
    is_baseline: bool  # the model is the one before training, and is only evaluated


class Objective(ABC):
    """A task's loss, for one trial. Every rank makes the same calls, with all the examples."""

    def setup(self, reference: ReferenceModel) -> None:  # noqa: B027
        """Takes what the loss needs from the reference model, before each segment and before the baseline."""

    @abstractmethod
    def prepare_batch(self, examples: list[Example], runner: StepRunner, seed: int) -> StepBatch:
        """Builds a step's sequences and loss terms. Any rollouts are sampled with `seed`, the step's own."""

    @abstractmethod
    def evaluate(
        self, examples: list[Example], runner: StepRunner, metrics: Callable[[], ScoreColumns]
    ) -> ScoreColumns:
        """Scores held-out examples: by `nll` and `tokens`, or else by `loss` and the task's `scores`.

        `metrics` returns the rewards and metrics of their greedy completions, which are generated once.
        """


def make_objective(spec: Spec, generator: Generator, is_baseline: bool = False) -> Objective:
    """Calls `build` in the task's loss module."""
    module = import_module(f"{__name__}.{spec.task_definition.loss_module}")
    return cast(Objective, module.build(ObjectiveContext(spec.objective, generator, is_baseline)))
