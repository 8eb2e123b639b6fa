"""Right-padded micro-batches, for a model that cannot be packed. A causal model needs no mask for them.

Each forward call takes one sequence of each example: the chosen replies, say, and then the rejected ones.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from workers.data.example import Example
from workers.data.packing.micro_batches import Batch
from workers.data.packing.partition import cheapest_cuts

_CALL_COST = 1 / 8  # of a full micro-batch's: more padding than this is worth another micro-batch


@dataclass(frozen=True)
class Padding:
    """Which lengths may share a batch, where a model's results depend on its longest sequence."""

    switch: int | None = None  # sequences of up to this length must not be padded beyond it
    switches_once: bool = False  # whether all that are longer may be padded to each other's length

    def group(self, length: int) -> int:
        """Returns a number that is the same for lengths that may be padded to each other."""
        if self.switch is None or length <= self.switch:
            return 0
        return self.switch + 1 if self.switches_once else length


def padded_tokens(examples: Batch) -> int:
    """Counts the tokens in a micro-batch of `padded_batches`, with their padding."""
    columns = zip(*(example.sequences for example in examples), strict=True)
    return len(examples) * sum(max(map(len, sequences)) for sequences in columns)


def padded_batches(examples: Batch, target_tokens: int, padding: Padding) -> list[Batch]:
    """Batches examples of similar length, in `target_tokens` with their padding. A longer one goes alone."""
    groups = defaultdict(list)
    for example in sorted(examples, key=len):
        groups[tuple(padding.group(len(sequence)) for sequence in example.sequences)].append(example)
    batches = [batch for group in groups.values() for batch in _cheapest_batches(group, target_tokens)]
    return sorted(batches, key=padded_tokens, reverse=True)  # if any runs out of memory, the first does


def _cheapest_batches(examples: list[Example], target_tokens: int) -> list[Batch]:
    lengths = np.array([[len(sequence) for sequence in example.sequences] for example in examples])

    def costs(end: int) -> ArrayLike:
        rows = np.arange(1, end + 1)  # of the batches that end here, from the smallest
        sizes = rows * np.maximum.accumulate(lengths[:end][::-1]).sum(1)
        allowed = (sizes <= target_tokens) | (rows == 1)
        return np.where(allowed, sizes + _CALL_COST * target_tokens, np.inf)[::-1]

    return [examples[start:end] for start, end in cheapest_cuts(len(examples), costs)]
