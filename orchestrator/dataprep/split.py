"""Decides which rows are held out and which are trained on, from two numbers per row.

A row's `key` gives its place in the order, and its `group` is a hash of its prompt. Neither depends on
how the work was scheduled, so neither does the outcome.
"""

import numpy as np

from orchestrator.dataprep.subsample import Flags, Numbers, Subsample
from workers.data.shards import SHARD_ROWS
from workers.errors import InputError
from workers.sections import Data
from workers.sections.data import MAX_HELD_OUT_SHARE


class Layout:
    """The cut-offs from which any process can tell which shard an example belongs in."""

    def __init__(self, data: Data, sample: Subsample, keys: Numbers, groups: Numbers, in_eval_file: Flags):
        """Splits the sampled rows, whose keys and groups these are, into train and eval shards."""
        self.sample = sample
        holds_out = data.evaluated and not data.eval
        self._last_group = _last_held_out_group(groups, data) if holds_out else -1
        held_out = self.is_held_out(groups, in_eval_file)
        train, evaluated = np.sort(keys[~held_out]), np.sort(keys[held_out])[: data.max_eval_rows]
        self.train_ends, self.eval_ends = _shard_ends(train), _shard_ends(evaluated)
        self.train_rows, self.eval_rows = len(train), len(evaluated)
        self.over_eval_limit = int(held_out.sum()) - len(evaluated)

    def is_held_out(self, groups: Numbers, in_eval_file: Flags) -> Flags:
        return in_eval_file | (groups <= self._last_group)


def _shard_ends(ordered: Numbers) -> Numbers:
    """Returns the last key of each shard."""
    return np.union1d(ordered[SHARD_ROWS - 1 :: SHARD_ROWS], ordered[-1:])


def _last_held_out_group(groups: Numbers, data: Data) -> int:
    """Holds out whole groups, as near to the fraction as they allow, with at least one on each side."""
    distinct, sizes = np.unique(groups, return_counts=True)
    if len(distinct) < 2:
        fix = "Add rows, name a file in data.eval, or set data.eval_fraction: 0"
        raise InputError(f"data.train has only one distinct prompt, so none can be held out. {fix}.")
    counts = np.cumsum(sizes[:-1])
    if data.eval_fraction == "auto":
        counts = counts[: max(1, (counts <= MAX_HELD_OUT_SHARE * len(groups)).sum())]
    return int(distinct[np.abs(counts - data.held_out_fraction(len(groups)) * len(groups)).argmin()])
