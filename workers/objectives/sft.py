"""Cross-entropy, for supervised fine-tuning and pretraining, and self-critical training on top of it."""

import re
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from workers.data.example import Example, TokenSequence
from workers.data.packing.pack import Targets
from workers.objectives import Objective, ObjectiveContext, ScoreColumns
from workers.objectives.rollouts import Rollout, RolloutSampler, rollout_metrics, token_advantages
from workers.sections import REWARD
from workers.step.runner import LOSS_TERM, StepBatch, StepRunner

_TABLE_MARKUP = re.compile(r"[|\n]|^[\s:]*-[-\s:]*$")


class CrossEntropyObjective(Objective):
    """Σ weight · (1 - p)^gamma · NLL / Σ weight."""

    def __init__(self, context: ObjectiveContext) -> None:
        self._settings, self._generator = context.settings, context.generator
        self._weight_of = cache(self._token_weight)

    def prepare_batch(self, examples: list[Example], runner: StepRunner, seed: int) -> StepBatch:
        settings, smoothing = self._settings, self._settings.label_smoothing
        sequences = [self._weighted(sequence) for example in examples for sequence in example.sequences]
        terms = ["loss_likelihood", "loss_smoothing"] if smoothing else ["loss_likelihood"]
        denominators = dict.fromkeys(terms, sum(float(sequence.weights.sum()) for sequence in sequences))
        # Sequences are independent here, so each may go to whichever micro-batch has room.
        singles = [Example((sequence,)) for sequence in sequences]
        if smoothing or settings.focal_gamma or settings.token_weights or settings.self_critical:
            denominators["train_nll"] = sum(single.trained_tokens for single in singles)
        return StepBatch(singles, denominators, self._cross_entropy_sums, with_mean=smoothing > 0)

    def evaluate(self, examples: list[Example], runner: StepRunner, metrics: object) -> ScoreColumns:
        return {"nll": runner.nll(examples), "tokens": [example.trained_tokens for example in examples]}

    def _cross_entropy_sums(self, logprobs: Tensor, targets: Targets, _: list[Example]) -> dict[str, Tensor]:
        smoothing, gamma = self._settings.label_smoothing, self._settings.focal_gamma
        own = logprobs[:, 0] if smoothing else logprobs
        weight = targets.weight
        if gamma:
            weight = weight * (-own.detach().expm1()).clamp(min=0) ** gamma
        sums = {"loss_likelihood": -(1 - smoothing) * (weight * own).sum(), "train_nll": -own.sum()}
        if smoothing:
            sums["loss_smoothing"] = -smoothing * (weight * logprobs[:, 1]).sum()
        return sums

    def _weighted(self, sequence: TokenSequence) -> TokenSequence:
        if not self._settings.token_weights:
            return sequence
        factors = np.array([self._weight_of(token) for token in sequence.ids.tolist()], np.float32)
        return replace(sequence, weights=sequence.weights * factors)

    def _token_weight(self, token: int) -> float:
        weights = self._settings.token_weights
        assert weights
        text = self._generator.tokenizer.decode([token], skip_special_tokens=True)  # <|im_end|> is no table
        if re.search(r"\d", text):
            return weights.numeric
        return weights.structural if _TABLE_MARKUP.search(text) else weights.other


class SelfCriticalObjective(CrossEntropyObjective):
    """(1 - λ) · cross-entropy - λ · (a rollout's reward - the greedy reward) · the rollout's mean logprob."""

    def __init__(self, context: ObjectiveContext, weight: float) -> None:
        super().__init__(context)
        self._weight = weight
        self._sampler = RolloutSampler(context)

    def prepare_batch(self, examples: list[Example], runner: StepRunner, seed: int) -> StepBatch:
        supervised = super().prepare_batch(examples, runner, seed)
        denominators = supervised.denominators | {"loss_self_critical": len(examples)}
        if not (asked := list(filter(self._generator.is_answerable, examples))):
            return replace(supervised, denominators=denominators, sums=self._sums)
        completions, rewards = self._sampler.sample(asked, runner, seed)
        greedy_rewards = self._sampler.sample(asked, runner, None)[1][REWARD]
        rollouts = [
            Example((self._sampler.rollout(completion, (reward - baseline) / len(completion.ids)),))
            for completion, reward, baseline in zip(completions, rewards[REWARD], greedy_rewards, strict=True)
            if reward != baseline
        ]
        metrics = rollout_metrics(completions, rewards | {"greedy_reward": greedy_rewards})
        singles = supervised.examples + rollouts
        return StepBatch(singles, denominators, self._sums, supervised.with_mean, metrics)

    def _sums(self, logprobs: Tensor, targets: Targets, examples: list[Example]) -> dict[str, Tensor]:
        sequences = [example.sequences[0] for example in examples]
        is_supervised = [not isinstance(sequence, Rollout) for sequence in sequences]
        mask = torch.tensor(is_supervised, device=logprobs.device)[targets.sequence]
        sums = self._cross_entropy_sums(logprobs[mask], targets[mask], examples)
        sums |= {name: sums[name] * (1 - self._weight) for name in sums if name.startswith(LOSS_TERM)}
        own = logprobs[:, 0] if targets.with_mean else logprobs
        sums["loss_self_critical"] = -self._weight * (token_advantages(targets, sequences) * own).sum()
        return sums


def build(context: ObjectiveContext) -> Objective:
    self_critical = context.settings.self_critical
    if self_critical and self_critical.weight:
        return SelfCriticalObjective(context, self_critical.weight)
    return CrossEntropyObjective(context)
