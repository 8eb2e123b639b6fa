"""One optimizer step, and evaluation: the same walk over micro-batches, with and without gradients."""

import gc
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch
from torch import Tensor

from workers.data.batching import computed_tokens, micro_batches, shares
from workers.data.example import Example
from workers.data.pack import Pack, idle_pack, make_pack
from workers.engine import Engine
from workers.errors import lacks_memory
from workers.memory import set_recomputing
from workers.model.scorer import Route
from workers.objectives import Objective
from workers.protocol import Fit, RestartSmaller

T = TypeVar("T")
_RECOMPUTING_COST = 1.5  # three passes over the frozen weights, for two


@dataclass
class Stepper:
    engine: Engine
    objective: Objective
    route: Route
    fit: Fit  # this rank's, which shrinks when it runs out of memory
    note: Callable[[str], None]
    _current: list[Example] = field(default_factory=list)  # the micro-batch under way

    def train(self, examples: list[Example], lr: float, seed: int) -> tuple[float, float]:
        """Trains on a whole step's examples, of which this rank takes its share.

        Returns the loss and the gradient's norm.
        """
        engine, ranks = self.engine, self.engine.ranks
        torch.manual_seed(seed)
        share = self.objective.expand(self._share_of(examples))
        own = self.objective.denominators(share)
        denominators = dict(zip(own, ranks.sum(list(own.values())), strict=True))

        def accumulate() -> Tensor:
            engine.begin_step(lr)
            total = torch.zeros((), dtype=torch.float64, device=engine.device)
            for _, pack, scores, last in self._score(share):
                sums = self.objective.sums(scores, pack.targets)
                loss = torch.stack([sums[name] / (denominators[name] or 1) for name in sums]).sum()
                engine.backward(loss, last)
                total += loss.detach()
            return total

        while True:
            scale = engine.loss_scale
            total = self._within_memory(accumulate, training=True)
            norm = engine.finish_step()
            (step_loss,) = ranks.sum([total.item()])
            # After an fp16 overflow the step is redone at a lower scale, so that no example is skipped.
            if math.isfinite(norm) or not math.isfinite(step_loss) or scale <= 2:
                return step_loss, norm

    def losses(self, examples: list[Example]) -> list[float]:
        """Each example's negative log-likelihood, summed over its trained tokens."""
        device = self.engine.device
        singles = [
            Example((sequence,), columns={"row": row})
            for row, example in enumerate(examples)
            for sequence in example.sequences
        ]

        def add_up() -> Tensor:
            nll = torch.zeros(len(examples), dtype=torch.float64, device=device)
            for batch, pack, scores, _ in self._score(self._share_of(singles)):
                if batch:
                    rows = torch.tensor([single.columns["row"] for single in batch], device=device)
                    nll.index_add_(0, rows[pack.targets.sequence], -scores.double())
            return nll

        with self.engine.evaluating():
            return self.engine.ranks.sum(self._within_memory(add_up, training=False).tolist())

    def computed_tokens(self, examples: list[Example]) -> int:
        """What all ranks together would compute for a step."""
        parts = shares(examples, self.engine.ranks.count, self._shares)
        return sum(computed_tokens(batch, self._shares) for part in parts for batch in self._batches(part))

    @property
    def _shares(self) -> bool:
        return self.route.packing == "tree"

    def _share_of(self, examples: list[Example]) -> list[Example]:
        return shares(examples, self.engine.ranks.count, self._shares)[self.engine.ranks.rank]

    def _batches(self, examples: list[Example]) -> list[list[Example]]:
        enough = 0 if self.route.packing == "none" else self.fit.enough
        return micro_batches(examples, enough, self.fit.most, self._shares)

    def _score(self, examples: list[Example]) -> Iterator[tuple[list[Example], Pack, Tensor, bool]]:
        """Each micro-batch's examples, its pack, its log-probabilities, and whether it is the last."""
        engine, batches = self.engine, self._batches(examples)
        packs = [make_pack(batch, engine.device, self._shares) for batch in batches]
        chunks = [engine.scorer.chunks_for(pack, self.route) for pack in packs]
        if engine.lockstep:
            count, most_chunks = engine.ranks.max([len(packs), max(chunks, default=1)])
            batches += [[]] * (count - len(packs))
            packs += [idle_pack(engine.device)] * (count - len(packs))
            chunks = [most_chunks] * count
        for index, (batch, pack) in enumerate(zip(batches, packs, strict=True)):
            self._current = batch
            yield batch, pack, engine.score(pack, self.route, chunks[index]), index == len(packs) - 1

    def _within_memory(self, attempt: Callable[[], T], training: bool) -> T:
        """Starts again with less at once. Unless ranks work in lockstep, no other needs to know."""
        while True:
            self._current = []
            try:
                return attempt()
            except Exception as error:
                smaller = self._smaller_fit(training) if lacks_memory(error) else None
                if smaller is None:
                    raise
                if self.engine.lockstep:
                    raise RestartSmaller(smaller, smaller.change_from(self.fit)) from error
            # Only here is the error gone, and with it the tensors that its frames held.
            gc.collect()
            torch.cuda.empty_cache()
            self.note(smaller.change_from(self.fit))
            self.fit = smaller
            set_recomputing(self.engine.scorer.network, smaller.recompute)

    def _smaller_fit(self, training: bool) -> Fit | None:
        """Half the micro-batch that failed, unless that is impossible or dearer than recomputing."""
        fit, batch = self.fit, self._current
        recomputing = (
            replace(fit, recompute=True) if training and fit.may_recompute and not fit.recompute else None
        )
        if len(batch) < 2:
            return recomputing
        tokens = computed_tokens(batch, self._shares)
        half = fit.within(tokens // 2)
        parts = micro_batches(batch, half.enough, half.most, self._shares)
        # Each part computes a common start again.
        dear = sum(computed_tokens(part, self._shares) for part in parts) > _RECOMPUTING_COST * tokens
        return recomputing if dear and recomputing else half
