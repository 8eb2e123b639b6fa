"""All that a step does differently for images: an example that has any is a micro-batch by itself.

Its sequences go through the model one by one, since their tokens may lie on a grid or attend both ways.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from workers.contract.protocol import MicroBatchLimits
from workers.data.images.processor import ImageProcessor
from workers.data.packing.micro_batches import Batch, computed_tokens, split_across_ranks
from workers.data.packing.padding import padded_tokens
from workers.engine import Engine
from workers.model.logprobs import ForwardConfig
from workers.step.planning import TEXT_FILLER, MicroBatch, Planner, group_examples


@dataclass(frozen=True)
class _ImageMicroBatch(MicroBatch):
    processor: ImageProcessor

    def forward(self, engine: Engine) -> Tensor:
        """Decodes the images only now, so that one micro-batch's pixels are in memory at a time."""
        inputs = []  # without positions, which the model works out
        for index, (start, end) in enumerate(self.pack.tree.branches):
            sequence = self.examples[0].sequences[index] if self.examples else self.processor.dummy_sequence
            ids = self.pack.tokens[None, start:end]
            inputs.append({"input_ids": ids} | self.processor.inputs(ids, [sequence.images], engine.dtype))
        return engine.logprobs(replace(self.pack, inputs=inputs), self.forward_config, self.chunks)


@dataclass(frozen=True)
class ImagePlanner(Planner):
    processor: ImageProcessor

    def plan(self, rows: Batch, limits: MicroBatchLimits, with_mean: bool, scale: int) -> list[MicroBatch]:
        """Puts images last: under ZeRO, a step's last backward pass must reach the vision encoder too."""
        ranks, config = self.engine.ranks, self.forward_config
        text, with_images = _split(rows, ranks.count, config)[ranks.rank]
        batches = group_examples(text, config, limits, scale)
        planned = self.build(batches, with_mean, TEXT_FILLER, ends_step=False)
        unpacked = Planner(self.engine, replace(config, packing="none"))
        singles = unpacked.build([[row] for row in with_images], with_mean, self.processor.dummy_sequence)
        return planned + [_ImageMicroBatch(**vars(single), processor=self.processor) for single in singles]


def pack_lengths(
    examples: Batch, rank_count: int, config: ForwardConfig, limits: MicroBatchLimits
) -> list[int]:
    """Counts the tokens of each micro-batch of a step, over all ranks, with or without images."""
    lengths = []
    for text, with_images in _split(examples, rank_count, config):
        for batch in group_examples(text, config, limits):
            is_padded = config.packing == "padded"
            lengths.append(
                padded_tokens(batch) if is_padded else computed_tokens(batch, config.shares_prefixes)
            )
        lengths += [len(example) for example in with_images]
    return lengths


def _split(examples: Batch, rank_count: int, config: ForwardConfig) -> list[tuple[Batch, Batch]]:
    """Returns each rank's examples without images, and those with."""
    share_prefixes = config.shares_prefixes and not any(example.has_images for example in examples)
    return [
        ([row for row in rows if not row.has_images], [row for row in rows if row.has_images])
        for rows in split_across_ranks(examples, rank_count, share_prefixes)
    ]
