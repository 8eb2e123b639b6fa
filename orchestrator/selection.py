"""Decides which rows are sampled, held out and trained on, from two numbers per row.

A row's `key` gives its place in the order, and its `group` is a hash of its prompt. Neither depends on
how the work was scheduled, so neither does the outcome.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from workers.data.shards import SHARD_ROWS
from workers.errors import InputError
from workers.spec import Data
from workers.storage import digest

Numbers = NDArray[np.int64]
Flags = NDArray[np.bool_]

LAST_KEY = 2**63 - 1


def order_keys(data: Data, source: int, rows: Numbers) -> Numbers:
    """File order, or a seeded shuffle of it."""
    keys = rows + (source << 40)
    if not data.shuffle:
        return keys
    # SplitMix64's finaliser.
    mixed = keys.astype(np.uint64) + np.uint64(int(digest(data.seed)[:16], 16))
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray((mixed ^ (mixed >> np.uint64(31))) >> np.uint64(1), np.int64)


def last_key_within(keys: Numbers, limit: int | None) -> int:
    return LAST_KEY if limit is None or limit >= len(keys) else int(np.partition(keys, limit - 1)[limit - 1])


@dataclass(frozen=True)
class Layout:
    """Enough for any process to tell which shard an example belongs in."""

    last_held_out_group: int
    train_ends: Numbers  # the last key of each shard
    eval_ends: Numbers
    train_rows: int
    eval_rows: int
    over_eval_limit: int

    def is_held_out(self, groups: Numbers, from_eval_file: Flags) -> Flags:
        return from_eval_file | (groups <= self.last_held_out_group)


def lay_out(data: Data, keys: Numbers, groups: Numbers, from_eval_file: Flags) -> Layout:
    last_group = _last_held_out_group(groups, data.eval_fraction) if data.evaluated and not data.eval else -1
    held_out = from_eval_file | (groups <= last_group)
    train, evaluated = np.sort(keys[~held_out]), np.sort(keys[held_out])[: data.max_eval_rows]
    unused = int(held_out.sum()) - len(evaluated)
    return Layout(last_group, _shard_ends(train), _shard_ends(evaluated), len(train), len(evaluated), unused)


def _shard_ends(ordered: Numbers) -> Numbers:
    return np.union1d(ordered[SHARD_ROWS - 1 :: SHARD_ROWS], ordered[-1:])


def _last_held_out_group(groups: Numbers, fraction: float) -> int:
    """Holds out whole groups, as near to the fraction as they allow, with at least one on each side."""
    distinct, sizes = np.unique(groups, return_counts=True)
    if len(distinct) < 2:
        raise InputError(
            "data.train has only one distinct prompt, so none can be held out. "
            "Add rows, name a file in data.eval, or set data.eval_fraction: 0."
        )
    return int(distinct[np.abs(np.cumsum(sizes[:-1]) - fraction * len(groups)).argmin()])
