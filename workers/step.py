"""One optimizer step, and evaluation: the same walk over micro-batches, with and without gradients."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from workers.data.example import Example
from workers.data.pack import Pack, first_fit_decreasing, idle_pack, make_pack, share_of
from workers.engine import Engine
from workers.model.scorer import Route
from workers.objectives import Objective


@dataclass(frozen=True)
class Stepper:
    engine: Engine
    objective: Objective
    route: Route
    budget: int  # tokens in a micro-batch

    def train(self, examples: list[Example], lr: float, seed: int) -> tuple[float, float]:
        """Trains on a whole step's examples, of which this rank takes its share.

        Returns the loss and the gradient's norm.
        """
        engine, ranks = self.engine, self.engine.ranks
        torch.manual_seed(seed)
        share = self.objective.expand(share_of(examples, ranks.rank, ranks.count))
        own = self.objective.denominators(share)
        denominators = dict(zip(own, ranks.sum(list(own.values())), strict=True))
        while True:
            scale = engine.loss_scale
            engine.begin_step(lr)
            total = torch.zeros((), dtype=torch.float64, device=engine.device)
            for _, pack, scores, last in self._score(share):
                sums = self.objective.sums(scores, pack.targets)
                loss = torch.stack([sums[name] / (denominators[name] or 1) for name in sums]).sum()
                engine.backward(loss, last)
                total += loss.detach()
            norm = engine.finish_step()
            (step_loss,) = ranks.sum([total.item()])
            # After an fp16 overflow the step is redone at a lower scale, so that no example is skipped.
            if math.isfinite(norm) or not math.isfinite(step_loss) or scale <= 2:
                return step_loss, norm

    def losses(self, examples: list[Example]) -> list[float]:
        """Each example's negative log-likelihood, summed over its trained tokens."""
        ranks, device = self.engine.ranks, self.engine.device
        singles = [
            Example((sequence,), columns={"row": row})
            for row, example in enumerate(examples)
            for sequence in example.sequences
        ]
        nll = torch.zeros(len(examples), dtype=torch.float64, device=device)
        with self.engine.evaluating():
            for batch, pack, scores, _ in self._score(share_of(singles, ranks.rank, ranks.count)):
                if batch:
                    rows = torch.tensor([single.columns["row"] for single in batch], device=device)
                    nll.index_add_(0, rows[pack.targets.sequence], -scores.double())
        return ranks.sum(nll.tolist())

    def _score(self, examples: list[Example]) -> Iterator[tuple[list[Example], Pack, Tensor, bool]]:
        """Each micro-batch's examples, its pack, its log-probabilities, and whether it is the last."""
        engine = self.engine
        batches = first_fit_decreasing(examples, self.budget if self.route.packed else 0)
        packs = [make_pack(batch, engine.device) for batch in batches]
        chunks = [engine.scorer.chunks_for(len(pack.targets.token), self.route) for pack in packs]
        if engine.lockstep:
            count, most_chunks = engine.ranks.max([len(packs), max(chunks, default=1)])
            batches += [[]] * (count - len(packs))
            packs += [idle_pack(engine.device)] * (count - len(packs))
            chunks = [most_chunks] * count
        for index, (batch, pack) in enumerate(zip(batches, packs, strict=True)):
            yield batch, pack, engine.score(pack, self.route.packed, chunks[index]), index == len(packs) - 1
