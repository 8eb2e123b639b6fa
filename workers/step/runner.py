"""Runs a model over micro-batches: with gradient accumulation to train, or without gradients."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from workers.contract.protocol import MicroBatchLimits
from workers.data.example import Example
from workers.data.images.processor import ImageProcessor
from workers.data.packing.pack import Targets
from workers.engine import Engine
from workers.model.attention import use_tree_attention
from workers.model.logprobs import ForwardConfig
from workers.step.images import ImagePlanner
from workers.step.oom import OOMRetry
from workers.step.planning import MicroBatch, Planner

LOSS_TERM = "loss_"  # the prefix of the terms that add up to the loss
_NO_GRAD_SCALE = 4  # a pass that keeps no activations can hold a larger tree, which shares more prefixes


@dataclass(frozen=True)
class StepBatch:
    """What one step trains on. Each term is a sum over a denominator; one that is no loss is only logged.

    Denominators cover the whole step, so the gradient does not depend on how its examples are split.
    """

    examples: list[Example]  # each stays within one micro-batch
    denominators: dict[str, float]
    sums: Callable[[Tensor, Targets, list[Example]], dict[str, Tensor]]  # from a micro-batch's logprobs
    with_mean: bool = False  # as in `Targets`
    metrics: dict[str, float] = field(default_factory=dict)  # to log, and known before the step


class StepRunner:
    """Every rank must make the same calls, with all the examples, and gets the same results."""

    def __init__(
        self,
        engine: Engine,
        config: ForwardConfig,
        limits: MicroBatchLimits,
        note: Callable[[str], None],
        processor: ImageProcessor | None,
    ) -> None:
        self.engine, self.ranks = engine, engine.ranks
        self._planner = ImagePlanner(engine, config, processor) if processor else Planner(engine, config)
        self._retry = OOMRetry(engine, limits, config.shares_prefixes, note)
        use_tree_attention(engine.model, config.shares_prefixes)

    @property
    def limits(self) -> MicroBatchLimits:
        return self._retry.limits

    def train(self, batch: StepBatch, lr: float, seed: int) -> tuple[float, float, dict[str, float]]:
        """Takes one optimizer step. Returns the loss, the gradient norm and each term."""
        torch.manual_seed(seed)
        while True:
            loss_scale = self.engine.loss_scale
            totals = self._retry.run(lambda: self._accumulate(batch, lr), training=True)
            grad_norm = self.engine.finish_step()
            terms = dict(zip(batch.denominators, self.ranks.sum(totals.tolist()), strict=True))
            loss = sum(value for name, value in terms.items() if name.startswith(LOSS_TERM))
            # After an fp16 overflow the step is redone at a lower scale, so that no example is skipped.
            if math.isfinite(grad_norm) or not math.isfinite(loss) or loss_scale <= 2:
                return loss, grad_norm, terms

    def _accumulate(self, batch: StepBatch, lr: float) -> Tensor:
        self.engine.begin_step(lr)
        totals = torch.zeros(len(batch.denominators), dtype=torch.float64, device=self.engine.device)
        for micro_batch, logprobs, is_last in self._forward(batch.examples, batch.with_mean):
            if micro_batch.examples:
                sums = batch.sums(logprobs, micro_batch.pack.targets, micro_batch.examples)
                terms = {name: sums[name] / (size or 1) for name, size in batch.denominators.items()}
                loss = torch.stack([terms[name] for name in terms if name.startswith(LOSS_TERM)]).sum()
                totals += torch.stack([term.detach().double() for term in terms.values()])
            else:
                loss = logprobs.sum() * 0
            if logprobs.requires_grad:  # a micro-batch may reach no trained weight
                self.engine.backward(loss, is_last)
        return totals

    def snapshot_weights(self) -> list[Tensor]:
        """Copies the trainable weights, as a `reference` for `logprobs`."""
        return self.engine.snapshot_weights()

    def logprobs(
        self, examples: list[Example], reference: list[Tensor] | None = None
    ) -> list[list[NDArray[np.float32]]]:
        """Computes the logprobs of each example's sequences' targets, under `reference` weights if given."""
        numbered = [Example(example.sequences, columns={"row": row}) for row, example in enumerate(examples)]

        def collect() -> dict[int, list[NDArray[np.float32]]]:
            by_row = {}
            for micro_batch, logprobs, _ in self._forward(numbered, scale=_NO_GRAD_SCALE):
                rows = micro_batch.examples
                counts = [np.count_nonzero(sequence.weights) for row in rows for sequence in row.sequences]
                parts = iter(np.split(logprobs.cpu().numpy(), np.cumsum(counts, dtype=int)))
                for row in rows:
                    by_row[row.columns["row"]] = [next(parts) for _ in row.sequences]
            return by_row

        with (
            self.engine.as_reference_model(reference) if reference else nullcontext(),
            self.engine.evaluating(),
        ):
            parts = self.ranks.gather(self._retry.run(collect, training=False))
        by_row = {row: logprobs for part in parts for row, logprobs in part.items()}
        return [by_row[row] for row in range(len(examples))]

    def nll(self, examples: list[Example]) -> list[float]:
        """Computes each example's negative log-likelihood, summed over its targets."""
        device = self.engine.device
        singles = [
            Example((sequence,), columns={"row": row})
            for row, example in enumerate(examples)
            for sequence in example.sequences
        ]

        def add_up() -> Tensor:
            nll = torch.zeros(len(examples), dtype=torch.float64, device=device)
            for micro_batch, logprobs, _ in self._forward(singles):
                if rows := [single.columns["row"] for single in micro_batch.examples]:
                    owners = torch.tensor(rows, device=device)[micro_batch.pack.targets.sequence]
                    nll.index_add_(0, owners, -logprobs.double())
            return nll

        with self.engine.evaluating():
            return self.ranks.sum(self._retry.run(add_up, training=False).tolist())

    def _forward(
        self, examples: list[Example], with_mean: bool = False, scale: int = 1
    ) -> Iterator[tuple[MicroBatch, Tensor, bool]]:
        """Yields each of this rank's micro-batches, its logprobs, and whether it is the last."""
        planned = self._planner.plan(examples, self.limits, with_mean, scale)
        for number, micro_batch in enumerate(planned, 1):
            self._retry.current = micro_batch.examples
            yield micro_batch, micro_batch.forward(self.engine), number == len(planned)
