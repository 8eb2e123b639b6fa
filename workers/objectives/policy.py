"""Learning from the model's own answers and their rewards: GRPO, and self-critical training."""

import statistics
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from workers.answering import Reply
from workers.data.example import Example, TokenSequence
from workers.data.pack import Targets, on_device
from workers.objectives.base import Means
from workers.objectives.likelihood import Likelihood
from workers.spec import REWARD, Sampling
from workers.step import LOSS_TERM, Lesson, Stepper
from workers.storage import hashed

_EPSILON = 1e-4


@dataclass(frozen=True)
class _Rollout(TokenSequence):
    """A prompt and a sampled answer, whose tokens are the targets."""

    advantage: float = 0.0  # of each of them
    reference: NDArray[np.float32] | None = None  # their log-probabilities under the starting model


def advantages(rewards: list[float]) -> list[float]:
    """Within one prompt's group. The arithmetic is exact, so equal rewards give 0."""
    mean, spread = statistics.mean(rewards), statistics.stdev(rewards)
    return [(reward - mean) / (spread + _EPSILON) for reward in rewards]


class _Sampler:
    def __init__(self, means: Means) -> None:
        self._answerer, self._sampling = means.answerer, means.settings.generation or Sampling()

    def sample(
        self, examples: list[Example], stepper: Stepper, seed: int | None
    ) -> tuple[list[Reply], dict[str, list[float]]]:
        """An answer to each, with its rewards. Without a seed, the greedy one."""
        seeds = [hashed(seed, index) for index in range(len(examples))]
        limit, temperature = self._sampling.max_new_tokens, 0 if seed is None else self._sampling.temperature
        replies = self._answerer.replies(stepper, examples, limit, temperature, seeds)
        return replies, self._answerer.scores(stepper.engine.ranks, examples, replies, only_rewards=True)

    def rollout(self, reply: Reply, advantage: float) -> _Rollout:
        ids, start = np.array(reply.prompt + reply.ids, np.int32), len(reply.prompt)
        weights = (np.arange(len(ids)) >= start).astype(np.float32)
        return _Rollout(ids, weights, start, self._sampling.temperature, reply.images, advantage)


def _measures(replies: list[Reply], rewards: dict[str, list[float]]) -> dict[str, float]:
    measured = rewards | {"answer_tokens": [len(reply.ids) for reply in replies]}
    return {f"train_{name}": statistics.fmean(values) for name, values in measured.items()}


def _advantage_of(targets: Targets, sequences: list[TokenSequence]) -> Tensor:
    each = np.array([one.advantage if isinstance(one, _Rollout) else 0 for one in sequences], np.float32)
    return on_device(each, targets.token.device)[targets.sequence]


class GroupRelative:
    """Σ (β · KL - ratio · advantage) over all sampled tokens, divided by their number.

    Each rollout is used for one update, so the ratio is 1, and there is nothing to clip.
    """

    def __init__(self, means: Means) -> None:
        self._sampler, self._start = _Sampler(means), means.start
        self._size, self._beta = means.settings.num_generations or 2, means.settings.beta or 0

    def lesson(self, examples: list[Example], stepper: Stepper, seed: int) -> Lesson:
        size = self._size
        replies, rewards = self._sampler.sample([one for one in examples for _ in range(size)], stepper, seed)
        groups = [advantages(rewards[REWARD][at : at + size]) for at in range(0, len(replies), size)]
        rollouts = list(map(self._sampler.rollout, replies, (one for group in groups for one in group)))
        rollouts = (
            self._with_references(rollouts, stepper) if self._beta else [r for r in rollouts if r.advantage]
        )
        terms = ["loss_policy", *["loss_kl", "train_kl"] * bool(self._beta)]
        return Lesson(
            [Example((rollout,)) for rollout in rollouts],
            dict.fromkeys(terms, sum(len(reply.ids) for reply in replies)),
            self._sums,
            measures=_measures(replies, rewards)
            | {"train_tied_groups": statistics.fmean(not any(g) for g in groups)},
        )

    def held_out(self, examples: list[Example], stepper: Stepper) -> dict[str, list[float]]:
        return {}

    def _with_references(self, rollouts: list[_Rollout], stepper: Stepper) -> list[_Rollout]:
        assert self._start is not None
        with stepper.engine.swapped_for(self._start):
            scores = stepper.log_probabilities([Example((rollout,)) for rollout in rollouts])
        return [replace(rollout, reference=own) for rollout, (own,) in zip(rollouts, scores, strict=True)]

    def _sums(self, scores: Tensor, targets: Targets, batch: list[Example]) -> dict[str, Tensor]:
        rollouts = [one for example in batch for one in example.sequences if isinstance(one, _Rollout)]
        ratio = (scores - scores.detach()).exp()
        sums = {"loss_policy": -(ratio * _advantage_of(targets, [*rollouts])).sum()}
        if references := [one.reference for one in rollouts if one.reference is not None]:
            gap = on_device(np.concatenate(references), scores.device) - scores
            divergence = (gap.expm1() - gap).sum()
            sums |= {"loss_kl": self._beta * divergence, "train_kl": divergence}
        return sums


class SelfCritical:
    """(1 - λ) · likelihood - λ · (the sample's reward - the greedy answer's) · the sample's mean log p."""

    def __init__(self, means: Means) -> None:
        assert means.settings.self_critical
        self._weight = means.settings.self_critical.weight
        self._sampler, self._likelihood = _Sampler(means), Likelihood(means)

    def lesson(self, examples: list[Example], stepper: Stepper, seed: int) -> Lesson:
        taught = self._likelihood.lesson(examples, stepper, seed)
        if not self._weight:
            return taught
        replies, rewards = self._sampler.sample(examples, stepper, seed)
        greedy = self._sampler.sample(examples, stepper, None)[1][REWARD]
        rollouts = [
            Example((self._sampler.rollout(reply, (own - baseline) / len(reply.ids)),))
            for reply, own, baseline in zip(replies, rewards[REWARD], greedy, strict=True)
            if own != baseline
        ]
        return Lesson(
            taught.examples + rollouts,
            taught.denominators | {"loss_self_critical": len(examples)},
            self._sums,
            taught.with_mean,
            _measures(replies, rewards | {"greedy_reward": greedy}),
        )

    def held_out(self, examples: list[Example], stepper: Stepper) -> dict[str, list[float]]:
        return self._likelihood.held_out(examples, stepper)

    def _sums(self, scores: Tensor, targets: Targets, batch: list[Example]) -> dict[str, Tensor]:
        sequences = [example.sequences[0] for example in batch]
        is_given = torch.tensor([not isinstance(one, _Rollout) for one in sequences], device=scores.device)
        given = is_given[targets.sequence]
        sums = self._likelihood.sums(scores[given], targets[given], batch)
        sums = {
            name: one * (1 - self._weight) if name.startswith(LOSS_TERM) else one
            for name, one in sums.items()
        }
        own = scores[:, 0] if targets.with_mean else scores
        return sums | {"loss_self_critical": -self._weight * (_advantage_of(targets, sequences) * own).sum()}
