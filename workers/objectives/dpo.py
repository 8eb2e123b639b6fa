"""Direct preference optimization: -log sigmoid(β · (the chosen answer's log-ratio - the rejected one's))."""

import torch
from torch import Tensor, nn

from workers.data.example import Example
from workers.data.packing.pack import Targets
from workers.objectives.base import ObjectiveContext
from workers.objectives.reference import sequence_scores
from workers.step.runner import StepBatch, StepRunner
from workers.tasks.dpo import ACCURACY, LOG_RATIO, MARGIN

_TERMS = {"loss_preference": "loss", f"train_{ACCURACY}": ACCURACY, f"train_{MARGIN}": MARGIN}


class DPOObjective:
    def __init__(self, context: ObjectiveContext) -> None:
        self._beta = context.settings.beta or 0

    def prepare_batch(self, examples: list[Example], runner: StepRunner, seed: int) -> StepBatch:
        return StepBatch(examples, dict.fromkeys(_TERMS, len(examples)), self._sums)

    def held_out(self, examples: list[Example], runner: StepRunner) -> dict[str, list[float]]:
        """Without reference scores, this is the starting model, whose log-ratios are 0."""
        ratios = torch.zeros(len(examples), 2, dtype=torch.float64)
        if examples[0].reference:
            ratios = torch.from_numpy(sequence_scores(runner, examples)) - _references(examples)
        return {name: values.tolist() for name, values in self._of_pairs(ratios).items()}

    def _sums(self, scores: Tensor, targets: Targets, batch: list[Example]) -> dict[str, Tensor]:
        # In fp64, since a margin is a small difference between sums of hundreds.
        totals = scores.new_zeros(2 * len(batch), dtype=torch.float64).index_add(
            0, targets.sequence, scores.double()
        )
        pairs = self._of_pairs(totals.view(-1, 2) - _references(batch).to(scores.device))
        return {term: pairs[name].sum().float() for term, name in _TERMS.items()}

    def _of_pairs(self, ratios: Tensor) -> dict[str, Tensor]:
        gap = ratios[:, 0] - ratios[:, 1]
        return {
            "loss": -nn.functional.logsigmoid(self._beta * gap),
            ACCURACY: (gap.sign() + 1) / 2,  # a tie counts half
            MARGIN: self._beta * gap,
            LOG_RATIO: gap,
        }


def _references(examples: list[Example]) -> Tensor:
    return torch.tensor([example.reference for example in examples], dtype=torch.float64)


build = DPOObjective
