"""Completions sampled from the policy, with their rewards."""

import statistics
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from workers.data.example import Example, TokenSequence
from workers.data.packing.pack import Targets, on_device
from workers.generation.completions import Completion
from workers.objectives import ObjectiveContext, ScoreColumns
from workers.sections import Sampling
from workers.step.runner import StepRunner
from workers.storage import hashed


@dataclass(frozen=True)
class Rollout(TokenSequence):
    """A prompt and a sampled completion, whose tokens are the targets."""

    advantage: float = 0.0  # of every target
    reference_logprobs: NDArray[np.float32] = field(default_factory=lambda: np.empty(0, np.float32))


class RolloutSampler:
    def __init__(self, context: ObjectiveContext) -> None:
        self._generator = context.generator
        self._sampling = context.settings.generation or Sampling()

    def sample(
        self, examples: list[Example], runner: StepRunner, seed: int | None
    ) -> tuple[list[Completion], ScoreColumns]:
        """Samples a completion of each example, and computes its rewards. With no seed, it is greedy."""
        seeds = [hashed(seed, index) for index in range(len(examples))]
        temperature = 0 if seed is None else self._sampling.temperature
        max_new_tokens = self._sampling.max_new_tokens
        completions = self._generator.generate(runner, examples, max_new_tokens, temperature, seeds)
        return completions, self._generator.score(runner.ranks, examples, completions, only_rewards=True)

    def rollout(self, completion: Completion, advantage: float) -> Rollout:
        ids, start = np.array(completion.prompt + completion.ids, np.int32), len(completion.prompt)
        weights = (np.arange(len(ids)) >= start).astype(np.float32)
        return Rollout(ids, weights, start, self._sampling.temperature, completion.images, advantage)


def rollout_metrics(completions: list[Completion], rewards: ScoreColumns) -> dict[str, float]:
    columns = rewards | {"answer_tokens": [len(completion.ids) for completion in completions]}
    return {f"train_{name}": statistics.fmean(values) for name, values in columns.items()}


def token_advantages(targets: Targets, sequences: list[TokenSequence]) -> Tensor:
    """Returns each target's advantage, which is 0 outside rollouts."""
    advantages = [sequence.advantage if isinstance(sequence, Rollout) else 0 for sequence in sequences]
    return on_device(np.array(advantages, np.float32), targets.token.device)[targets.sequence]
