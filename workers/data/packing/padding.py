"""Right-padded micro-batches, for a model that cannot be packed. A causal model needs no mask for them.

Each forward call takes one sequence of each example: the chosen replies, say, and then the rejected ones.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from workers.data.packing.micro_batches import Batch
from workers.data.packing.partition import cheapest_cuts

_CALL_COST = 1 / 8  # of a full micro-batch's: more padding than this is worth another micro-batch


@dataclass(frozen=True)
class Padding:
    """Which lengths may share a batch, if a model's results depend on its longest, and what a row costs."""

    switch: int | None = None  # sequences of up to this length must not be padded beyond it
    switches_once: bool = False  # whether all that are longer may be padded to each other's length
    chunk: int = 1  # the model's scans take memory for each row as if it were padded to a multiple of this

    def group(self, length: int) -> int:
        """Returns a number that is the same for lengths that may be padded to each other."""
        if self.switch is None or length <= self.switch:
            return 0
        return self.switch + 1 if self.switches_once else length


def padded_tokens(examples: Batch) -> int:
    """Counts the tokens in a micro-batch of `padded_batches`, with their padding."""
    columns = zip(*(example.sequences for example in examples), strict=True)
    return len(examples) * sum(max(map(len, sequences)) for sequences in columns)


def padded_batches(examples: Batch, target_tokens: int, max_tokens: int, padding: Padding) -> list[Batch]:
    """Batches examples of similar length, in `target_tokens` with their padding. A longer one goes alone."""
    groups = defaultdict(list)
    for example in sorted(examples, key=len):
        groups[tuple(padding.group(len(sequence)) for sequence in example.sequences)].append(example)
    batches: list[Batch] = []
    for group in groups.values():
        batches += _cheapest_batches(group, target_tokens, max_tokens, padding.chunk)
    return sorted(batches, key=padded_tokens, reverse=True)  # if any runs out of memory, the first does


def _cheapest_batches(examples: Batch, target_tokens: int, max_tokens: int, chunk: int) -> list[Batch]:
    lengths = np.array([[len(sequence) for sequence in example.sequences] for example in examples])

    def costs(end: int) -> ArrayLike:
        rows = np.arange(1, end + 1)  # of the batches that end here, from the smallest
        widths = np.maximum.accumulate(lengths[:end][::-1])
        sizes, scanned = rows * widths.sum(1), rows * (widths + -widths % chunk).sum(1)
        allowed = (sizes <= target_tokens) & (scanned <= max_tokens) | (rows == 1)
        return np.where(allowed, sizes + _CALL_COST * target_tokens, np.inf)[::-1]

    return [examples[start:end] for start, end in cheapest_cuts(len(examples), costs)]
