"""Splits a step's examples over ranks and micro-batches. Nothing here changes the result, only its cost."""

from bisect import bisect_left
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from workers.data.example import Example
from workers.data.packing.partition import cheapest_cuts
from workers.data.packing.prefix_tree import Ids, Indices, input_ids, shared_prefix_length

# A micro-batch may grow to this many times its common start, which is then a small part of its cost.
_GROWTH = 8

Batch = list[Example]


def computed_tokens(examples: Batch, share_prefixes: bool) -> int:
    """The length of their pack."""
    whole = [example for example in examples if example.has_images or not share_prefixes]
    shared = (
        one for example in examples if share_prefixes and not example.has_images for one in example.sequences
    )
    rows = sorted(map(input_ids, shared), key=_in_tree_order)
    return (
        sum(map(len, whole))
        + sum(map(len, rows))
        - sum(shared_prefix_length(*pair) for pair in pairwise(rows))
    )


def micro_batches(examples: Batch, target_tokens: int, max_tokens: int, share_prefixes: bool) -> list[Batch]:
    """Few batches of `enough` computed tokens, or of up to `most` where that spares a long common start.

    A longer example goes alone, and so, after all the others, does one with images. Pairs get twice the room,
    or few would have a neighbour to share with.
    """
    pictured = [[example] for example in examples if example.has_images]
    examples = [example for example in examples if not example.has_images]
    if share_prefixes:
        target_tokens = min(
            max_tokens, target_tokens * max((len(example.sequences) for example in examples), default=1)
        )
    runs = (
        _Sorted(examples).cheapest_runs(target_tokens, max_tokens)
        if share_prefixes
        else [[example] for example in examples]
    )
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
    return batches + pictured


def split_across_ranks(examples: Batch, ranks: int, share_prefixes: bool) -> list[Batch]:
    """Each rank's examples, so that the busiest computes few tokens."""
    if ranks == 1:
        return [examples]
    dealt: list[Batch] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for example in sorted(examples, key=len, reverse=True):
        lightest = loads.index(min(loads))
        dealt[lightest].append(example)
        loads[lightest] += len(example)
    # Dealing is the more even; runs keep the examples with a common start together.
    is_tree = share_prefixes and not any(example.has_images for example in examples)
    splits = [dealt, _Sorted(examples).even_runs(ranks)] if is_tree else [dealt]
    return min(splits, key=lambda split: max(computed_tokens(part, share_prefixes) for part in split))


def _in_tree_order(ids: Ids) -> bytes:
    return ids.tobytes()


class _Sorted:
    """Examples in the tree's order, where a run of neighbours shares all that there is to share."""

    def __init__(self, examples: Batch) -> None:
        self._examples = sorted(examples, key=lambda example: _in_tree_order(input_ids(example.sequences[0])))
        firsts = [input_ids(example.sequences[0]) for example in self._examples]
        # What each has in common with the one before it.
        self._common = np.array(
            [0, *(shared_prefix_length(*pair) for pair in pairwise(firsts))][: len(examples)]
        )
        alone = np.array([computed_tokens([example], True) for example in self._examples], np.int64)
        self._added = np.concatenate([[0], np.cumsum(alone - self._common)])

    def _sizes(self, end: int) -> Indices:
        """Of the run from each earlier example up to `end`."""
        return np.asarray(self._added[end] - self._added[:end] + self._common[:end], np.int64)

    def cheapest_runs(self, target_tokens: int, max_tokens: int) -> list[Batch]:
        """Those that leave the fewest tokens to compute. Among equals short ones, which pack better."""

        def costs(end: int) -> ArrayLike:
            sizes = self._sizes(end)
            common = np.minimum.accumulate(self._common[1:end][::-1])[::-1]
            allowed = np.append(sizes[:-1] <= np.clip(_GROWTH * common, target_tokens, max_tokens), True)
            return np.where(allowed, sizes, np.inf)

        return [self._examples[start:end] for start, end in cheapest_cuts(len(self._examples), costs)]

    def even_runs(self, count: int) -> list[Batch]:
        """`count` runs, of which the largest is as small as can be."""

        def cuts(limit: int) -> list[int]:
            found = [0]
            for _ in range(count):
                start = found[-1]
                room = limit + self._added[start] - self._common[start : start + 1].sum()
                found.append(max(start, int(np.searchsorted(self._added, room, "right")) - 1))
            return found

        limits = range(int(self._added[-1]) + 1)
        least = bisect_left(limits, True, key=lambda limit: cuts(limit)[-1] == len(self._examples))
        return [self._examples[start:end] for start, end in pairwise(cuts(least))]
