"""Decides which rows are held out and which are trained on, from two numbers per row.

A row's `key` gives its place in the order, and its `group` is a hash of its prompt. Neither depends on
how the work was scheduled, so neither does the outcome.
"""

from dataclasses import dataclass

import numpy as np

from orchestrator.dataprep.subsample import Flags, Numbers, Subsample
from workers.data.shards import SHARD_ROWS
from workers.errors import InputError
from workers.sections import Data


@dataclass(frozen=True)
class Layout:
    """The cut-offs from which any process can tell which shard an example belongs in."""

    sample: Subsample
    last_held_out_group: int
    train_ends: Numbers  # the last key of each shard
    eval_ends: Numbers
    train_rows: int
    eval_rows: int
    over_eval_limit: int

    def is_held_out(self, groups: Numbers, from_eval_file: Flags) -> Flags:
        return from_eval_file | (groups <= self.last_held_out_group)


def lay_out(data: Data, sample: Subsample, keys: Numbers, groups: Numbers, from_eval_file: Flags) -> Layout:
    """Splits the sampled rows, whose keys and groups these are, into train and eval shards."""
    last_group = _last_held_out_group(groups, data.eval_fraction) if data.evaluated and not data.eval else -1
    held_out = from_eval_file | (groups <= last_group)
    train, evaluated = np.sort(keys[~held_out]), np.sort(keys[held_out])[: data.max_eval_rows]
    unused = int(held_out.sum()) - len(evaluated)
    ends = _shard_ends(train), _shard_ends(evaluated)
    return Layout(sample, last_group, *ends, len(train), len(evaluated), unused)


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
