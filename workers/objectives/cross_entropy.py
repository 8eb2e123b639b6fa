"""Supervised fine-tuning and pretraining: Σ weight · (1 - p)^gamma · NLL / Σ weight."""

import re
from dataclasses import replace
from functools import cache

import numpy as np
from torch import Tensor

from workers.data.example import Example, TokenSequence
from workers.data.packing.pack import Targets
from workers.objectives.base import ObjectiveContext
from workers.step.runner import StepBatch, StepRunner

_STRUCTURE = re.compile(r"[|\n]|^[\s:]*-[-\s:]*$")


class CrossEntropyObjective:
    def __init__(self, context: ObjectiveContext) -> None:
        self._settings, self._generator = context.settings, context.generator
        self._weight_of = cache(self._token_weight)

    def prepare_batch(self, examples: list[Example], runner: StepRunner, seed: int) -> StepBatch:
        """Sequences are independent here, so each may go to whichever micro-batch has room."""
        settings = self._settings
        sequences = [self._weighted(one) for example in examples for one in example.sequences]
        weight = sum(float(one.weights.sum()) for one in sequences)
        denominators = {"loss_likelihood": weight}
        if settings.label_smoothing:
            denominators["loss_smoothing"] = weight
        if (
            settings.label_smoothing
            or settings.focal_gamma
            or settings.token_weights
            or settings.self_critical
        ):
            denominators["train_nll"] = sum(int(np.count_nonzero(one.weights)) for one in sequences)
        singles = [Example((one,)) for one in sequences]
        return StepBatch(singles, denominators, self.sums, with_mean=settings.label_smoothing > 0)

    def sums(self, scores: Tensor, targets: Targets, batch: list[Example]) -> dict[str, Tensor]:
        smoothing, gamma = self._settings.label_smoothing, self._settings.focal_gamma
        own, weight = scores[:, 0] if smoothing else scores, targets.weight
        if gamma:
            weight = weight * (-own.detach().expm1()).clamp(min=0) ** gamma
        sums = {"loss_likelihood": -(1 - smoothing) * (weight * own).sum(), "train_nll": -own.sum()}
        return sums | ({"loss_smoothing": -smoothing * (weight * scores[:, 1]).sum()} if smoothing else {})

    def held_out(self, examples: list[Example], runner: StepRunner) -> dict[str, list[float]]:
        tokens = [sum(int((one.weights > 0).sum()) for one in example.sequences) for example in examples]
        return {"nll": runner.losses(examples), "tokens": list(tokens)}

    def _weighted(self, sequence: TokenSequence) -> TokenSequence:
        if not self._settings.token_weights:
            return sequence
        factors = np.array([self._weight_of(token) for token in sequence.ids.tolist()], np.float32)
        return replace(sequence, weights=sequence.weights * factors)

    def _token_weight(self, token: int) -> float:
        """A marker such as <|im_end|> is no part of a table."""
        weights, tokenizer = self._settings.token_weights, self._generator.tokenizer
        assert weights
        text = tokenizer.decode([token], skip_special_tokens=True)
        if re.search(r"\d", text):
            return weights.numeric
        return weights.structural if _STRUCTURE.search(text) else weights.other
