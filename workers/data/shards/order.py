"""Which examples a step trains on: a pure function, so no data order is ever stored."""

import numpy as np

from workers.data.shards import SHARD_ROWS


def step_positions(step: int, rows: int, batch_size: int, seed: int | None) -> list[int]:
    """Returns the positions of step `step` (from 1), shuffled if there is a seed. An epoch may end short."""
    epoch, index = divmod(step - 1, -(-rows // batch_size))
    start, stop = index * batch_size, min((index + 1) * batch_size, rows)
    if seed is None:
        return list(range(start, stop))
    # Each epoch shuffles the shards and the rows inside each, so a worker reads a shard once per epoch.
    words = [*divmod(seed, 2**32), epoch]  # RandomState's stream is frozen, so upgrades keep the order
    shards = np.random.RandomState(words).permutation(-(-rows // SHARD_ROWS))
    sizes = np.minimum(SHARD_ROWS, rows - shards * SHARD_ROWS)
    ends = np.cumsum(sizes)
    positions: list[int] = []
    for block in np.flatnonzero((ends > start) & (ends - sizes < stop)):
        shard, begin = shards[block], ends[block] - sizes[block]
        inside = np.random.RandomState([*words, shard]).permutation(sizes[block])
        positions += (shard * SHARD_ROWS + inside[max(start - begin, 0) : stop - begin]).tolist()
    return positions
