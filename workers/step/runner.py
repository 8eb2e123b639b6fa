"""One optimizer step, and evaluation: the same walk over micro-batches, with and without gradients."""

import gc
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from workers.contract.protocol import MicroBatchLimits, RestartSmaller
from workers.data.example import Example, TokenSequence
from workers.data.images.processor import ImageProcessor
from workers.data.packing.micro_batches import computed_tokens, micro_batches, split_across_ranks
from workers.data.packing.pack import Pack, Targets, make_pack
from workers.engine import Engine
from workers.engine.ranks import Ranks
from workers.errors import lacks_memory
from workers.model.logprobs import ForwardConfig
from workers.step.memory import set_activation_checkpointing

T = TypeVar("T")
_Turn = tuple[list[Example], list[TokenSequence], Pack, int]  # a micro-batch, and its chunks of logits
_RECOMPUTING_COST = 1.5  # three passes over the frozen weights, for two
_SCORING_ROOM = 4  # a pass that keeps no activations can hold a larger tree, which shares more

LOSS_TERM = "loss_"  # how the name of each part of the loss begins


@dataclass(frozen=True)
class StepBatch:
    """What one step trains on. Each term is a sum over a denominator, and one that is no loss is only logged.

    Denominators are of the whole step, so the gradient does not depend on how its examples are split.
    """

    examples: list[Example]  # each stays in one micro-batch
    denominators: dict[str, float]
    sums: Callable[[Tensor, Targets, list[Example]], dict[str, Tensor]]  # from a micro-batch's scores
    with_mean: bool = False  # as in `Targets`
    measures: dict[str, float] = field(default_factory=dict)  # to log, and known already


@dataclass
class StepRunner:
    engine: Engine
    forward_config: ForwardConfig
    limits: MicroBatchLimits  # this rank's, which shrinks when it runs out of memory
    note: Callable[[str], None]
    image_processor: ImageProcessor | None = None
    _current: list[Example] = field(default_factory=list)  # the micro-batch under way

    @property
    def ranks(self) -> Ranks:
        return self.engine.ranks

    def train(self, step_batch: StepBatch, lr: float, seed: int) -> tuple[float, float, dict[str, float]]:
        """This rank takes its share. Returns the loss, the gradient's norm, and each term."""
        engine, names = self.engine, list(step_batch.denominators)
        torch.manual_seed(seed)
        share = self._share_of(step_batch.examples)

        def accumulate() -> Tensor:
            engine.begin_step(lr)
            totals = torch.zeros(len(names), dtype=torch.float64, device=engine.device)
            for batch, pack, scores, last in self._score(share, step_batch.with_mean):
                # Text does not reach an encoder or a connector, which may be all that is trained.
                backward = engine.backward if scores.requires_grad else lambda *_: None
                if not batch:
                    backward(scores.sum() * 0, last)
                    continue
                sums = step_batch.sums(scores, pack.targets, batch)
                terms = {name: sums[name] / (step_batch.denominators[name] or 1) for name in names}
                backward(torch.stack([terms[n] for n in names if n.startswith(LOSS_TERM)]).sum(), last)
                totals += torch.stack([term.detach().double() for term in terms.values()])
            return totals

        while True:
            scale = engine.loss_scale
            totals = self._within_memory(accumulate, training=True)
            norm = engine.finish_step()
            terms = dict(zip(names, engine.ranks.sum(totals.tolist()), strict=True))
            loss = sum(value for name, value in terms.items() if name.startswith(LOSS_TERM))
            # After an fp16 overflow the step is redone at a lower scale, so that no example is skipped.
            if math.isfinite(norm) or not math.isfinite(loss) or scale <= 2:
                return loss, norm, terms

    def log_probabilities(self, examples: list[Example]) -> list[list[NDArray[np.float32]]]:
        """Of the trained tokens of each sequence of each example, on every rank."""
        numbered = [Example(example.sequences, columns={"row": row}) for row, example in enumerate(examples)]

        def collect() -> dict[int, list[NDArray[np.float32]]]:
            found: dict[int, list[NDArray[np.float32]]] = {}
            for batch, _, scores, _ in self._score(self._share_of(numbered), room=_SCORING_ROOM):
                counts = [np.count_nonzero(one.weights) for example in batch for one in example.sequences]
                parts = iter(np.split(scores.cpu().numpy(), np.cumsum(counts, dtype=int)))
                found |= {one.columns["row"]: [next(parts) for _ in one.sequences] for one in batch}
            return found

        with self.engine.evaluating():
            parts = self.engine.ranks.gather(self._within_memory(collect, training=False))
        found = {row: scores for part in parts for row, scores in part.items()}
        return [found[row] for row in range(len(examples))]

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
        parts = split_across_ranks(examples, self.engine.ranks.count, self._shares)
        return sum(computed_tokens(batch, self._shares) for part in parts for batch in self._batches(part))

    @property
    def _shares(self) -> bool:
        return self.forward_config.packing == "tree"

    def _share_of(self, examples: list[Example]) -> list[Example]:
        return split_across_ranks(examples, self.engine.ranks.count, self._shares)[self.engine.ranks.rank]

    def _batches(self, examples: list[Example], room: int = 1) -> list[list[Example]]:
        target_tokens = (
            self.limits.target_tokens * {"none": 0, "flat": 1, "tree": room}[self.forward_config.packing]
        )
        return micro_batches(examples, target_tokens, self.limits.max_tokens, self._shares)

    def _score(
        self, examples: list[Example], with_mean: bool = False, room: int = 1
    ) -> Iterator[tuple[list[Example], Pack, Tensor, bool]]:
        """Each micro-batch's examples, its pack, its log-probabilities, and whether it is the last."""
        engine, batches = self.engine, self._batches(examples, room)
        turns = self._turns([batch for batch in batches if not batch[0].has_images], with_mean, None)
        if self.image_processor:
            turns += self._turns(
                [one for one in batches if one[0].has_images], with_mean, self.image_processor.sample
            )
        for index, (batch, sequences, pack, chunks) in enumerate(turns):
            self._current = batch
            if self.image_processor and sequences[0].images:
                spans = (pack.tokens[None, start:end] for start, end in pack.tree.branches)
                images = ([one.images] for one in sequences)
                pack = replace(
                    pack, seen=tuple(map(self.image_processor.inputs, spans, images, repeat(engine.dtype)))
                )
            yield batch, pack, engine.score(pack, self.forward_config, chunks), index == len(turns) - 1

    def _turns(
        self, batches: list[list[Example]], with_mean: bool, pictured: TokenSequence | None
    ) -> list[_Turn]:
        """Those of text, or with `pictured` those of images.

        In lockstep, every rank takes as many of each. One that runs short does work that counts for nothing.
        """
        engine, share = self.engine, self._shares and not pictured
        sequences = [[one for example in batch for one in example.sequences] for batch in batches]
        packs = [make_pack(batch, engine.device, share, with_mean) for batch in batches]
        chunks = [engine.logprob_model.chunks_for(pack, self.forward_config) for pack in packs]
        if not engine.lockstep:
            return list(zip(batches, sequences, packs, chunks, strict=True))
        # Unpacked, each sequence is a call of its own.
        calls = len(sequences[0]) if batches and (pictured or self.forward_config.packing == "none") else 1
        # A step with nothing to learn is a step too. Its last backward pass must reach every trained part.
        least = int(torch.is_grad_enabled() and bool(pictured) == bool(self.image_processor))
        count, most_chunks, calls = engine.ranks.max([max(len(packs), least), max(chunks, default=1), calls])
        idle = [pictured or TokenSequence.of([0, 0], [0.0, 1.0])] * calls
        own: list[_Turn] = list(zip(batches, sequences, packs, repeat(most_chunks), strict=False))
        filler: _Turn = ([], idle, make_pack([Example(tuple(idle))], engine.device), most_chunks)
        return own + [filler] * (count - len(own))

    def _within_memory(self, attempt: Callable[[], T], training: bool) -> T:
        """Starts again with less at once. Unless ranks work in lockstep, no other needs to know."""
        while True:
            self._current = []
            try:
                return attempt()
            except Exception as error:
                smaller = self._smaller_limits(training) if lacks_memory(error) else None
                if smaller is None:
                    raise
                if self.engine.lockstep:
                    raise RestartSmaller(smaller, smaller.change_from(self.limits)) from error
            # Only here is the error gone, and with it the tensors that its frames held.
            gc.collect()
            torch.cuda.empty_cache()
            self.note(smaller.change_from(self.limits))
            self.limits = smaller
            set_activation_checkpointing(self.engine.model, smaller.activation_checkpointing)

    def _smaller_limits(self, training: bool) -> MicroBatchLimits | None:
        """Half the micro-batch that failed, unless that is impossible or dearer than recomputing."""
        limits, batch = self.limits, self._current
        recomputing = (
            replace(limits, activation_checkpointing=True)
            if training and limits.can_checkpoint and not limits.activation_checkpointing
            else None
        )
        if len(batch) < 2:
            return recomputing
        tokens = computed_tokens(batch, self._shares)
        half = limits.within(tokens // 2)
        parts = micro_batches(batch, half.target_tokens, half.max_tokens, self._shares)
        # Each part computes a common start again.
        dear = sum(computed_tokens(part, self._shares) for part in parts) > _RECOMPUTING_COST * tokens
        return recomputing if dear and recomputing else half
