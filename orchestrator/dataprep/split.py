"""Decides which rows are held out and which are trained on, from a few numbers per row.

A row's `key` gives its place in the order. Rows that have the same prompt are a group, and groups are held
out whole, in a seeded order. Nothing depends on how the work was scheduled.
"""

import hashlib
import math
from dataclasses import dataclass, field

import numpy as np

from orchestrator.dataprep.prompts import Prompts
from orchestrator.dataprep.subsample import Flags, Numbers, Subsample, hash_keys
from workers.data.shards import SHARD_ROWS
from workers.errors import InputError
from workers.sections import Data
from workers.sections.data import MAX_HELD_OUT_SHARE
from workers.storage import hashed

_RARE = 4  # prompts that each label keeps in training, while other labels have some to give
_NONE_HELD_OUT = (
    "so none can be held out. Add {rows}, name a file in data.eval, or set data.eval_fraction: 0."
)


@dataclass(frozen=True)
class History:
    """What earlier training requires of a split."""

    trained: Numbers = field(default_factory=lambda: np.empty(0, np.int64))  # see `RowCounts.among`
    # For a run stored before stock openings were known: the rows that it held out, by first message alone.
    held_out_by_opening: int | None = None

    @property
    def fingerprint(self) -> list[object]:
        return [_digest(self.trained), self.held_out_by_opening]


class Layout:
    """The keys from which any process can tell which shard an example belongs in."""

    def __init__(self, sample: Subsample, train: Numbers, held_out: Numbers, max_eval_rows: int | None):
        self.sample, self._held_out = sample, np.sort(held_out)
        evaluated = self._held_out[:max_eval_rows]
        self.train_ends, self.eval_ends = _shard_ends(np.sort(train)), _shard_ends(evaluated)
        self.train_rows, self.eval_rows = len(train), len(evaluated)
        self.over_eval_limit = len(held_out) - len(evaluated)

    @property
    def fingerprint(self) -> str:
        return _digest(self._held_out)

    def is_held_out(self, keys: Numbers) -> Flags:
        return np.asarray(self._held_out.searchsorted(keys, "right") > self._held_out.searchsorted(keys))


def _digest(numbers: Numbers) -> str:
    return hashlib.sha256(numbers.astype("<i8").tobytes()).hexdigest()


def _shard_ends(ordered: Numbers) -> Numbers:
    """Returns the last key of each shard."""
    return np.union1d(ordered[SHARD_ROWS - 1 :: SHARD_ROWS], ordered[-1:])


def hold_out(
    data: Data,
    prompts: Prompts,
    openings: Numbers,
    used: Flags,
    trained: Flags,
    labels: Numbers | None = None,
) -> Flags:
    """Holds out as near to the fraction as the groups allow, with at least one group on each side.

    `openings` has the seeded hash of each row's first message. A group with a row that was `trained` on
    already stays in training, as does a bare stock opening, which other rows train. With a number for
    each row in `labels`, rare labels stay too.
    """
    distinct, group, sizes = np.unique(prompts.prompt[used], return_inverse=True, return_counts=True)
    if len(distinct) < 2:
        raise InputError(f"data.train has only one distinct prompt, {_NONE_HELD_OUT.format(rows='rows')}")
    draws = np.where(prompts.has_stock_opening, hash_keys(prompts.prompt, hashed(data.seed)) >> 3, openings)
    places = np.full(len(distinct), draws.max())  # the shift above gives both kinds of draw 60 bits
    np.minimum.at(places, group, draws[used])
    order = places.argsort(kind="stable")
    order = order[~np.isin(order, group[(trained | prompts.is_only_stock)[used]])]
    if not len(order):
        cause = "the starting model was trained on all its prompts"
        raise InputError(f"data.train: {cause}, {_NONE_HELD_OUT.format(rows='new rows')}")
    if labels is not None:
        order = _sparing_rare_labels(order, group, labels[used], len(distinct))
    rows = int(used.sum())
    most = int(MAX_HELD_OUT_SHARE * rows) if data.eval_fraction == "auto" else rows - 1
    chosen = order[_nearest(sizes[order], data.held_out_fraction(rows) * rows, most)]
    return used & np.isin(prompts.prompt, distinct[chosen])


def _sparing_rare_labels(order: Numbers, group: Numbers, labels: Numbers, groups: int) -> Numbers:
    """Moves each label's last few groups to the end of the order, and takes its very last one out."""
    ranks = np.full(groups, len(order))  # a group that is not in the order stays in training anyway
    ranks[order] = np.arange(len(order))
    label, _, owner = np.unique([labels, ranks[group], group], axis=1)
    behind = label.searchsorted(label, "right") - 1 - np.arange(len(label))  # of the label's groups
    spare = np.full(groups, _RARE)
    np.minimum.at(spare, owner, behind)
    if not len(order := order[spare[order] > 0]):
        raise InputError(f"data.train: no label has two texts, {_NONE_HELD_OUT.format(rows='rows')}")
    return order[(-spare[order]).argsort(kind="stable")]


def hold_out_by_opening(openings: Numbers, used: Flags, rows: int) -> Flags:
    """Repeats the split of a run that grouped rows by their first message, and held out this many."""
    return used & np.isin(openings, np.sort(openings[used])[:rows])


def _nearest(sizes: Numbers, target: float, most: int) -> Flags:
    """Chooses at least one group. Given its total as the target, as by winner.yaml, it chooses the same."""
    under = _first_fit(sizes, min(math.floor(target + 1e-6), most))
    if under.all():
        return under
    room = int(sizes[under].sum() + sizes[~under].min())
    over = _first_fit(sizes, room)
    is_nearer = abs(sizes[over].sum() - target) < target - sizes[under].sum()
    return over if not under.any() or (is_nearer and room <= most) else under


def _first_fit(sizes: Numbers, room: int) -> Flags:
    """Takes each group in turn, if there is still room for it."""
    taken, left = np.full(len(sizes), False), np.arange(len(sizes))
    while len(left := left[sizes[left] <= room]):
        fitting = left[sizes[left].cumsum() <= room]
        taken[fitting] = True
        room, left = room - int(sizes[fitting].sum()), left[len(fitting) :]
    return taken
