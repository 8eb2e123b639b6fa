"""Completions sampled from the policy, with their rewards."""

import statistics
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from workers.data.example import Example, TokenSequence
from workers.data.packing.pack import Targets, on_device
from workers.generation.generator import Completion
from workers.objectives.base import ObjectiveContext
from workers.sections import Sampling
from workers.step.runner import StepRunner
from workers.storage import hashed


@dataclass(frozen=True)
class Rollout(TokenSequence):
    """A prompt and a sampled answer, whose tokens are the targets."""

    advantage: float = 0.0  # of each of them
    reference: NDArray[np.float32] | None = None  # their log-probabilities under the starting model


class RolloutSampler:
    def __init__(self, context: ObjectiveContext) -> None:
        self._generator, self._sampling = context.generator, context.settings.generation or Sampling()

    def sample(
        self, examples: list[Example], runner: StepRunner, seed: int | None
    ) -> tuple[list[Completion], dict[str, list[float]]]:
        """An answer to each, with its rewards. Without a seed, the greedy one."""
        seeds = [hashed(seed, index) for index in range(len(examples))]
        limit, temperature = self._sampling.max_new_tokens, 0 if seed is None else self._sampling.temperature
        replies = self._generator.replies(runner, examples, limit, temperature, seeds)
        return replies, self._generator.scores(runner.engine.ranks, examples, replies, only_rewards=True)

    def rollout(self, reply: Completion, advantage: float) -> Rollout:
        ids, start = np.array(reply.prompt + reply.ids, np.int32), len(reply.prompt)
        weights = (np.arange(len(ids)) >= start).astype(np.float32)
        return Rollout(ids, weights, start, self._sampling.temperature, reply.images, advantage)


def rollout_metrics(replies: list[Completion], rewards: dict[str, list[float]]) -> dict[str, float]:
    measured = rewards | {"answer_tokens": [len(reply.ids) for reply in replies]}
    return {f"train_{name}": statistics.fmean(values) for name, values in measured.items()}


def token_advantages(targets: Targets, sequences: list[TokenSequence]) -> Tensor:
    each = np.array([one.advantage if isinstance(one, Rollout) else 0 for one in sequences], np.float32)
    return on_device(each, targets.token.device)[targets.sequence]
