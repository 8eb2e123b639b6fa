"""Turns a step's examples into one rank's micro-batches."""

from dataclasses import dataclass

import torch
from torch import Tensor

from workers.contract.protocol import MicroBatchLimits
from workers.data.example import Example, TokenSequence
from workers.data.packing.micro_batches import Batch, micro_batches, split_across_ranks
from workers.data.packing.pack import Pack, make_pack
from workers.data.packing.padding import padded_batches
from workers.engine import Engine
from workers.model.logprobs import ForwardConfig

TEXT_FILLER = TokenSequence.of([0, 0], [0.0, 1.0])


@dataclass(frozen=True)
class MicroBatch:
    examples: Batch  # none in a filler, which only keeps this rank in step with the others
    pack: Pack
    chunks: int  # of logits
    forward_config: ForwardConfig

    def forward(self, engine: Engine) -> Tensor:
        return engine.logprobs(self.pack, self.forward_config, self.chunks)


def group_examples(
    rows: Batch, config: ForwardConfig, limits: MicroBatchLimits, scale: int = 1
) -> list[Batch]:
    """Groups one rank's examples into micro-batches. `scale` multiplies a prefix tree's target size."""
    if config.packing == "padded":
        return padded_batches(rows, limits.target_tokens, limits.max_tokens, config.padding)
    target_tokens = limits.target_tokens * {"none": 0, "flat": 1, "tree": scale}[config.packing]
    return micro_batches(rows, target_tokens, limits.max_tokens, config.shares_prefixes)


@dataclass(frozen=True)
class Planner:
    """The planner for text. Every rank must make the same calls, with all the examples."""

    engine: Engine
    forward_config: ForwardConfig

    def plan(self, rows: Batch, limits: MicroBatchLimits, with_mean: bool, scale: int) -> list[MicroBatch]:
        ranks, config = self.engine.ranks, self.forward_config
        own = split_across_ranks(rows, ranks.count, config.shares_prefixes)[ranks.rank]
        return self.build(group_examples(own, config, limits, scale), with_mean, TEXT_FILLER)

    def build(
        self, batches: list[Batch], with_mean: bool, filler: TokenSequence, ends_step: bool = True
    ) -> list[MicroBatch]:
        """Builds the micro-batches. Under ZeRO, they are padded so that all ranks make the same calls."""
        engine, config = self.engine, self.forward_config
        packs = [make_pack(batch, engine.device, config.shares_prefixes, with_mean) for batch in batches]
        chunks = [engine.logprob_model.chunks_for(pack, config) for pack in packs]
        if engine.lockstep:
            # Without packing, each of an example's sequences is in a forward call of its own.
            calls = len(batches[0][0].sequences) if batches and config.packing in ("padded", "none") else 1
            # Even a step with no examples needs a last backward pass, which reduces the gradients.
            count = max(len(packs), int(ends_step and torch.is_grad_enabled()))
            count, max_chunks, calls = engine.ranks.max([count, max(chunks, default=1), calls])
            batches = batches + [[]] * (count - len(batches))
            packs += [make_pack([Example((filler,) * calls)], engine.device)] * (count - len(packs))
            chunks = [max_chunks] * count
        return [MicroBatch(*parts, config) for parts in zip(batches, packs, chunks, strict=True)]
