"""Which rows `data.max_rows` and the entries' shares leave in use. No row is repeated to fill a share."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from workers.data.sources import Source
from workers.errors import InputError
from workers.sections import Data
from workers.storage import digest

Numbers = NDArray[np.int64]
Flags = NDArray[np.bool_]

_ALL = 2**63 - 1


def order_keys(data: Data, source: int, rows: Numbers) -> Numbers:
    """Each row's place in the order: file order, or a seeded shuffle of it."""
    keys = rows + (source << 40)
    return _mixed(keys, int(digest(data.seed)[:16], 16)) if data.shuffle else keys


def _mixed(keys: Numbers, salt: int) -> Numbers:
    """SplitMix64's finaliser."""
    mixed = keys.astype(np.uint64) + np.uint64(salt)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray((mixed ^ (mixed >> np.uint64(31))) >> np.uint64(1), np.int64)


@dataclass(frozen=True)
class Subsample:
    last_draws: Numbers  # for each source
    redraws: bool  # if its draw were its key, a small share would gather at the start of the order

    def has(self, sources: Numbers, keys: Numbers) -> Flags:
        return self.draws(keys) <= self.last_draws[sources]

    def draws(self, keys: Numbers) -> Numbers:
        return _mixed(keys, 1) if self.redraws else keys


def within_limit(data: Data, sources: list[Source], counts: list[int]) -> tuple[Subsample, int]:
    """Before any row is rendered: those that `data.max_rows` leaves, and how many it does not."""
    if data.max_rows is None:
        return Subsample(np.full(len(sources), _ALL), False), 0
    owners = np.repeat(np.arange(len(sources)), counts)
    keys = np.concatenate([order_keys(data, number, np.arange(count)) for number, count in enumerate(counts)])
    sample = in_shares(data, sources, owners, keys, data.max_rows)
    return sample, int((~sample.has(owners, keys)).sum())


def in_shares(
    data: Data, sources: list[Source], owners: Numbers, keys: Numbers, most: int | None = None
) -> Subsample:
    """As many of these rows as the shares allow. The entries that have none divide what is left, by size."""
    pools = np.array([-2 if one.held_out else one.entry_number if one.share else -1 for one in sources])
    shares = {int(pool): one.share or 0 for pool, one in zip(pools, sources, strict=True) if not one.held_out}
    if -1 in shares:
        shares[-1] = 1 - sum(shares.values())
    sample = Subsample(np.full(len(sources), _ALL), data.shuffle and len(shares) > 1)
    draws = [sample.draws(keys[(pools == pool)[owners]]) for pool in shares]
    quotas = _quotas(np.array([len(own) for own in draws]), np.array(list(shares.values())), most)
    for pool, own, quota in zip(shares, draws, quotas, strict=True):
        if not quota:
            path = sources[int(np.argmax(pools == pool))].path
            raise InputError(
                f"data.train: the share of {path} comes to less than one row. "
                "Raise it, or add rows to the others."
            )
        if quota < len(own):
            sample.last_draws[pools == pool] = np.partition(own, quota - 1)[quota - 1]
    return sample


def _quotas(counts: Numbers, shares: NDArray[np.float64], most: int | None) -> Numbers:
    """By largest remainder."""
    if not counts.all():
        return counts
    shares = shares / shares.sum()
    total = min(int((counts / shares).min() + 1e-6), most or _ALL)
    if (abs(counts - counts.sum() * shares) < 1).all() and counts.sum() <= (most or _ALL):
        return counts  # as near as whole rows can be
    exact = total * shares
    quotas: Numbers = (exact + 1e-6).astype(np.int64)
    quotas[np.argsort(quotas - exact, kind="stable")[: total - quotas.sum()]] += 1
    return quotas
