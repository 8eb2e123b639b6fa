"""Direct preference optimization: -log sigmoid(β · (the chosen log-ratio - the rejected log-ratio))."""

import torch
from torch import Tensor, nn

from workers.data.example import Example
from workers.data.packing.pack import Targets
from workers.objectives import Objective, ObjectiveContext, ScoreColumns
from workers.objectives.reference import ReferenceModel, sequence_logprobs
from workers.step.runner import StepBatch, StepRunner
from workers.tasks.dpo import ACCURACY, LOG_RATIO, MARGIN

_TERMS = {"loss_preference": "loss", f"train_{ACCURACY}": ACCURACY, f"train_{MARGIN}": MARGIN}


class DPOObjective(Objective):
    def __init__(self, context: ObjectiveContext) -> None:
        self._beta = context.settings.beta or 0
        self._is_baseline = context.is_baseline

    def setup(self, reference: ReferenceModel) -> None:
        reference.precompute_logprobs()

    def prepare_batch(self, examples: list[Example], runner: StepRunner, seed: int) -> StepBatch:
        return StepBatch(examples, dict.fromkeys(_TERMS, len(examples)), self._sums)

    def evaluate(self, examples: list[Example], runner: StepRunner, metrics: object) -> ScoreColumns:
        if self._is_baseline:  # which is the reference model itself
            log_ratios = torch.zeros(len(examples), 2, dtype=torch.float64)
        else:
            log_ratios = _log_ratios(torch.from_numpy(sequence_logprobs(runner, examples)), examples)
        return {name: values.tolist() for name, values in self._pair_scores(log_ratios).items()}

    def _sums(self, logprobs: Tensor, targets: Targets, pairs: list[Example]) -> dict[str, Tensor]:
        # In fp64, since a margin is a small difference between sums of hundreds.
        zeros = logprobs.new_zeros(2 * len(pairs), dtype=torch.float64)
        totals = zeros.index_add(0, targets.sequence, logprobs.double()).view(-1, 2)
        scores = self._pair_scores(_log_ratios(totals, pairs))
        return {term: scores[name].sum().float() for term, name in _TERMS.items()}

    def _pair_scores(self, log_ratios: Tensor) -> dict[str, Tensor]:
        margin = log_ratios[:, 0] - log_ratios[:, 1]
        return {
            "loss": -nn.functional.logsigmoid(self._beta * margin),
            ACCURACY: (margin.sign() + 1) / 2,  # a tie counts half
            MARGIN: self._beta * margin,
            LOG_RATIO: margin,
        }


def _log_ratios(logprobs: Tensor, pairs: list[Example]) -> Tensor:
    return logprobs - logprobs.new_tensor([pair.reference_logprobs for pair in pairs])


build = DPOObjective
