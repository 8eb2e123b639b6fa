"""GRPO: a policy gradient whose baseline is the mean reward of a prompt's rollouts."""

import statistics
from dataclasses import replace

import numpy as np
from torch import Tensor

from workers.data.example import Example
from workers.data.packing.pack import Targets, on_device
from workers.objectives.base import ObjectiveContext
from workers.objectives.rollouts import Rollout, RolloutSampler, rollout_metrics, token_advantages
from workers.sections import REWARD
from workers.step.runner import StepBatch, StepRunner

_EPSILON = 1e-4


def advantages(rewards: list[float]) -> list[float]:
    """Within one prompt's group. The arithmetic is exact, so equal rewards give 0."""
    mean, spread = statistics.mean(rewards), statistics.stdev(rewards)
    return [(reward - mean) / (spread + _EPSILON) for reward in rewards]


class GRPOObjective:
    """Σ (β · KL - ratio · advantage) over all sampled tokens, divided by their number.

    Each rollout is used for one update, so the ratio is 1, and there is nothing to clip.
    """

    def __init__(self, context: ObjectiveContext) -> None:
        self._sampler, self._start = RolloutSampler(context), context.start
        self._size, self._beta = context.settings.num_generations or 2, context.settings.beta or 0

    def prepare_batch(self, examples: list[Example], runner: StepRunner, seed: int) -> StepBatch:
        size = self._size
        replies, rewards = self._sampler.sample([one for one in examples for _ in range(size)], runner, seed)
        groups = [advantages(rewards[REWARD][at : at + size]) for at in range(0, len(replies), size)]
        rollouts = list(map(self._sampler.rollout, replies, (one for group in groups for one in group)))
        rollouts = (
            self._with_references(rollouts, runner) if self._beta else [r for r in rollouts if r.advantage]
        )
        terms = ["loss_policy", *["loss_kl", "train_kl"] * bool(self._beta)]
        return StepBatch(
            [Example((rollout,)) for rollout in rollouts],
            dict.fromkeys(terms, sum(len(reply.ids) for reply in replies)),
            self._sums,
            measures=rollout_metrics(replies, rewards)
            | {"train_tied_groups": statistics.fmean(not any(g) for g in groups)},
        )

    def held_out(self, examples: list[Example], runner: StepRunner) -> dict[str, list[float]]:
        return {}

    def _with_references(self, rollouts: list[Rollout], runner: StepRunner) -> list[Rollout]:
        assert self._start is not None
        with runner.engine.swapped_for(self._start):
            scores = runner.log_probabilities([Example((rollout,)) for rollout in rollouts])
        return [replace(rollout, reference=own) for rollout, (own,) in zip(rollouts, scores, strict=True)]

    def _sums(self, scores: Tensor, targets: Targets, batch: list[Example]) -> dict[str, Tensor]:
        rollouts = [one for example in batch for one in example.sequences if isinstance(one, Rollout)]
        ratio = (scores - scores.detach()).exp()
        sums = {"loss_policy": -(ratio * token_advantages(targets, [*rollouts])).sum()}
        if references := [one.reference for one in rollouts if one.reference is not None]:
            gap = on_device(np.concatenate(references), scores.device) - scores
            divergence = (gap.expm1() - gap).sum()
            sums |= {"loss_kl": self._beta * divergence, "train_kl": divergence}
        return sums


build = GRPOObjective
