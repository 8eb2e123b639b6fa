"""GRPO: a policy gradient whose baseline is the mean reward of a prompt's rollouts."""

import statistics
from collections.abc import Callable
from dataclasses import replace
from itertools import chain

import numpy as np
from torch import Tensor

from workers.data.example import Example
from workers.data.packing.pack import Targets, on_device
from workers.objectives import Objective, ObjectiveContext, ScoreColumns
from workers.objectives.reference import ReferenceModel
from workers.objectives.rollouts import Rollout, RolloutSampler, rollout_metrics, token_advantages
from workers.sections import REWARD
from workers.step.runner import StepBatch, StepRunner


def advantages(rewards: list[float]) -> list[float]:
    """Normalises one prompt's rewards. The arithmetic is exact, so equal rewards give 0."""
    mean, std = statistics.mean(rewards), statistics.stdev(rewards)
    return [(reward - mean) / (std + 1e-4) for reward in rewards]


class GRPOObjective(Objective):
    """Σ (β · KL - ratio · advantage) over all sampled tokens, divided by their number.

    Each rollout is used for one update, so the ratio is 1, and there is nothing to clip.
    """

    def __init__(self, context: ObjectiveContext) -> None:
        self._sampler = RolloutSampler(context)
        self._group_size = context.settings.num_generations or 2
        self._beta = context.settings.beta or 0
        self._reference_weights: list[Tensor] = []

    def setup(self, reference: ReferenceModel) -> None:
        if self._beta and reference.load_trial:
            self._reference_weights = reference.load_trial().engine.snapshot_weights()

    def prepare_batch(self, examples: list[Example], runner: StepRunner, seed: int) -> StepBatch:
        size = self._group_size
        prompts = [example for example in examples for _ in range(size)]
        completions, rewards = self._sampler.sample(prompts, runner, seed)
        groups = [advantages(rewards[REWARD][start : start + size]) for start in range(0, len(prompts), size)]
        rollouts = list(map(self._sampler.rollout, completions, chain(*groups)))
        if self._beta:
            assert self._reference_weights
            found = runner.logprobs([Example((rollout,)) for rollout in rollouts], self._reference_weights)
            rollouts = [replace(rollouts[i], reference_logprobs=own) for i, (own,) in enumerate(found)]
        else:
            rollouts = [rollout for rollout in rollouts if rollout.advantage]
        terms = ["loss_policy", "loss_kl", "train_kl"] if self._beta else ["loss_policy"]
        denominators = dict.fromkeys(terms, float(sum(len(completion.ids) for completion in completions)))
        metrics = rollout_metrics(completions, rewards)
        metrics["train_tied_groups"] = statistics.fmean(not any(group) for group in groups)
        singles = [Example((rollout,)) for rollout in rollouts]
        return StepBatch(singles, denominators, self._sums, metrics=metrics)

    def evaluate(
        self, examples: list[Example], runner: StepRunner, metrics: Callable[[], ScoreColumns]
    ) -> ScoreColumns:
        return {"loss": [0 - reward for reward in metrics()[REWARD]]}  # since -reward could be -0.0

    def _sums(self, logprobs: Tensor, targets: Targets, examples: list[Example]) -> dict[str, Tensor]:
        sequences = [example.sequences[0] for example in examples]
        ratio = (logprobs - logprobs.detach()).exp()
        sums = {"loss_policy": -(ratio * token_advantages(targets, sequences)).sum()}
        if self._beta:
            reference = [rollout.reference_logprobs for rollout in sequences if isinstance(rollout, Rollout)]
            log_ratio = on_device(np.concatenate(reference), logprobs.device) - logprobs
            kl = (log_ratio.expm1() - log_ratio).sum()
            sums |= {"loss_kl": self._beta * kl, "train_kl": kl}
        return sums


build = GRPOObjective
