"""Supervised fine-tuning: Σ weight · NLL / Σ weight."""

from dataclasses import replace

from torch import Tensor

from workers.data.example import Example
from workers.data.pack import Targets


class Likelihood:
    def expand(self, examples: list[Example]) -> list[Example]:
        """Sequences are independent here, so each may go to whichever micro-batch has room."""
        return [replace(example, sequences=(one,)) for example in examples for one in example.sequences]

    def denominators(self, examples: list[Example]) -> dict[str, float]:
        return {"nll": sum(float(one.weights.sum()) for example in examples for one in example.sequences)}

    def sums(self, log_probabilities: Tensor, targets: Targets) -> dict[str, Tensor]:
        return {"nll": -(targets.weight * log_probabilities).sum()}
