"""Splits a step's text examples over ranks and micro-batches. This changes the cost, never the result."""

from bisect import bisect_left
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from workers.data.example import Example
from workers.data.packing.partition import cheapest_cuts
from workers.data.packing.prefix_tree import input_ids, shared_prefix_length

# A micro-batch may grow to this many times its shared prefix, which is then a small part of its cost.
_GROWTH = 8

Batch = list[Example]


def computed_tokens(examples: Batch, share_prefixes: bool) -> int:
    """Counts the tokens in the examples' pack."""
    if not share_prefixes:
        return sum(map(len, examples))
    rows = [input_ids(sequence) for example in examples for sequence in example.sequences]
    rows.sort(key=np.ndarray.tobytes)
    return sum(map(len, rows)) - sum(shared_prefix_length(*pair) for pair in pairwise(rows))


def micro_batches(examples: Batch, target_tokens: int, max_tokens: int, share_prefixes: bool) -> list[Batch]:
    """Fills few batches of `target_tokens`, or of up to `max_tokens` where that shares a long prefix.

    A longer example goes alone. Pairs get twice the room, or few would have a neighbour to share with.
    """
    if share_prefixes:
        sequences = max((len(example.sequences) for example in examples), default=1)
        target_tokens = min(max_tokens, target_tokens * sequences)
        runs = _TreeOrder(examples).cheapest_runs(target_tokens, max_tokens)
    else:
        runs = [[example] for example in examples]
    batches: list[Batch] = []
    room: list[int] = []
    sized = [(computed_tokens(run, share_prefixes), run) for run in runs]
    for size, run in sorted(sized, key=lambda pair: -pair[0]):  # first-fit decreasing
        index = next((i for i, free in enumerate(room) if free >= size), len(room))
        if index == len(room):
            batches.append([])
            room.append(target_tokens)
        batches[index] += run
        room[index] -= size
    return batches


def split_across_ranks(examples: Batch, ranks: int, share_prefixes: bool) -> list[Batch]:
    """Returns each rank's examples, chosen so that the busiest rank computes few tokens."""
    if ranks == 1:
        return [examples]
    balanced: list[Batch] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for example in sorted(examples, key=len, reverse=True):
        lightest = loads.index(min(loads))
        balanced[lightest].append(example)
        loads[lightest] += len(example)
    if not share_prefixes:
        return balanced
    # Contiguous runs are less even, but keep the examples with a shared prefix together.
    splits = [balanced, _TreeOrder(examples).even_runs(ranks)]
    return min(splits, key=lambda split: max(computed_tokens(part, True) for part in split))


class _TreeOrder:
    """Examples in the prefix tree's order, where a run of neighbours shares all that there is to share."""

    def __init__(self, examples: Batch) -> None:
        self._examples = sorted(examples, key=lambda example: input_ids(example.sequences[0]).tobytes())
        firsts = [input_ids(example.sequences[0]) for example in self._examples]
        shared = [0, *(shared_prefix_length(*pair) for pair in pairwise(firsts))]
        self._shared = np.array(shared[: len(examples)])  # by each example with the one before it
        alone = np.array([computed_tokens([example], True) for example in self._examples], np.int64)
        self._cumulative = np.concatenate([[0], np.cumsum(alone - self._shared)])  # tokens in the first n

    def cheapest_runs(self, target_tokens: int, max_tokens: int) -> list[Batch]:
        """Cuts the runs that leave the fewest tokens to compute; among equals, short ones pack better."""

        def costs(end: int) -> ArrayLike:
            sizes = self._cumulative[end] - self._cumulative[:end] + self._shared[:end]
            prefixes = np.minimum.accumulate(self._shared[1:end][::-1])[::-1]
            allowed = np.append(sizes[:-1] <= np.clip(_GROWTH * prefixes, target_tokens, max_tokens), True)
            return np.where(allowed, sizes, np.inf)

        return [self._examples[start:end] for start, end in cheapest_cuts(len(self._examples), costs)]

    def even_runs(self, count: int) -> list[Batch]:
        """Cuts `count` runs, of which the largest is as small as can be."""

        def cuts(limit: int) -> list[int]:
            ends = [0]
            for _ in range(count):
                start = ends[-1]
                room = limit + self._cumulative[start] - self._shared[start : start + 1].sum()
                ends.append(max(start, int(np.searchsorted(self._cumulative, room, "right")) - 1))
            return ends

        limits = range(int(self._cumulative[-1]) + 1)
        least = bisect_left(limits, True, key=lambda limit: cuts(limit)[-1] == len(self._examples))
        return [self._examples[start:end] for start, end in pairwise(cuts(least))]
