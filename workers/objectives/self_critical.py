"""Self-critical sequence training: cross-entropy, plus a policy gradient with a greedy baseline."""

import torch
from torch import Tensor

from workers.data.example import Example
from workers.data.packing.pack import Targets
from workers.objectives.base import ObjectiveContext
from workers.objectives.cross_entropy import CrossEntropyObjective
from workers.objectives.rollouts import Rollout, RolloutSampler, rollout_metrics, token_advantages
from workers.sections import REWARD
from workers.step.runner import LOSS_TERM, StepBatch, StepRunner


class SelfCriticalObjective:
    """(1 - λ) · likelihood - λ · (the sample's reward - the greedy answer's) · the sample's mean log p."""

    def __init__(self, context: ObjectiveContext) -> None:
        assert context.settings.self_critical
        self._weight = context.settings.self_critical.weight
        self._sampler, self._likelihood = RolloutSampler(context), CrossEntropyObjective(context)

    def prepare_batch(self, examples: list[Example], runner: StepRunner, seed: int) -> StepBatch:
        taught = self._likelihood.prepare_batch(examples, runner, seed)
        if not self._weight:
            return taught
        replies, rewards = self._sampler.sample(examples, runner, seed)
        greedy = self._sampler.sample(examples, runner, None)[1][REWARD]
        rollouts = [
            Example((self._sampler.rollout(reply, (own - baseline) / len(reply.ids)),))
            for reply, own, baseline in zip(replies, rewards[REWARD], greedy, strict=True)
            if own != baseline
        ]
        return StepBatch(
            taught.examples + rollouts,
            taught.denominators | {"loss_self_critical": len(examples)},
            self._sums,
            taught.with_mean,
            rollout_metrics(replies, rewards | {"greedy_reward": greedy}),
        )

    def held_out(self, examples: list[Example], runner: StepRunner) -> dict[str, list[float]]:
        return self._likelihood.held_out(examples, runner)

    def _sums(self, scores: Tensor, targets: Targets, batch: list[Example]) -> dict[str, Tensor]:
        sequences = [example.sequences[0] for example in batch]
        is_given = torch.tensor([not isinstance(one, Rollout) for one in sequences], device=scores.device)
        given = is_given[targets.sequence]
        sums = self._likelihood.sums(scores[given], targets[given], batch)
        sums = {
            name: one * (1 - self._weight) if name.startswith(LOSS_TERM) else one
            for name, one in sums.items()
        }
        own = scores[:, 0] if targets.with_mean else scores
        return sums | {
            "loss_self_critical": -self._weight * (token_advantages(targets, sequences) * own).sum()
        }
