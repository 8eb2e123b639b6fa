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
_NO_SHARE, HELD_OUT = -1, -2  # pools of sources, beside the number of each entry that has a share


def order_keys(data: Data, source: int, rows: Numbers) -> Numbers:
    """Returns each row's place in the training order: file order, or a seeded shuffle of it."""
    keys = rows + (source << 40)
    return hash_keys(keys, int(digest(data.seed)[:16], 16)) if data.shuffle else keys


def hash_keys(keys: Numbers, salt: int) -> Numbers:
    """Applies SplitMix64's finaliser."""
    mixed = keys.astype(np.uint64) + np.uint64(salt)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray((mixed ^ (mixed >> np.uint64(31))) >> np.uint64(1), np.int64)


@dataclass(frozen=True)
class Subsample:
    """A row is in the sample if its draw is at most its source's last one."""

    last_draws: Numbers  # for each source
    redraws: bool  # if its draw were its key, a small share would gather at the start of the order

    def has(self, sources: Numbers, keys: Numbers) -> Flags:
        return self.draws(keys) <= self.last_draws[sources]

    def draws(self, keys: Numbers) -> Numbers:
        return hash_keys(keys, 1) if self.redraws else keys


def within_limit(data: Data, sources: list[Source], counts: list[int]) -> tuple[Subsample, int]:
    """Returns the sample that `data.max_rows` leaves, and the number of rows outside it."""
    if data.max_rows is None:
        return Subsample(np.full(len(sources), _ALL), False), 0
    owners = np.repeat(np.arange(len(sources)), counts)
    keys = np.concatenate([order_keys(data, number, np.arange(count)) for number, count in enumerate(counts)])
    sample = sample_mixture(data, sources, owners, keys, data.max_rows)
    return sample, int((~sample.has(owners, keys)).sum())


def sample_mixture(
    data: Data, sources: list[Source], owners: Numbers, keys: Numbers, max_rows: int | None = None
) -> Subsample:
    """Samples as many rows as the shares allow. Entries with no share divide what is left, by size."""
    pools = np.array([pool_of(source) for source in sources])
    shares = {pool_of(source): source.share or 0 for source in sources if not source.held_out}
    if _NO_SHARE in shares:
        shares[_NO_SHARE] = 1 - sum(shares.values())
    sample = Subsample(np.full(len(sources), _ALL), data.shuffle and len(shares) > 1)
    draws = [sample.draws(keys[(pools == pool)[owners]]) for pool in shares]
    quotas = _quotas(np.array(list(map(len, draws))), np.array(list(shares.values())), max_rows)
    for pool, pool_draws, quota in zip(shares, draws, quotas, strict=True):
        if not quota:
            path = sources[int(np.argmax(pools == pool))].path
            fix = "Raise it, or add rows to the others"
            raise InputError(f"data.train: the share of {path} comes to less than one row. {fix}.")
        if quota < len(pool_draws):
            sample.last_draws[pools == pool] = np.partition(pool_draws, quota - 1)[quota - 1]
    return sample


def pool_of(source: Source) -> int:
    if source.held_out:
        return HELD_OUT
    return source.entry_number if source.share else _NO_SHARE


def _quotas(counts: Numbers, shares: NDArray[np.float64], max_rows: int | None) -> Numbers:
    """Apportions the rows among the pools, by the largest remainder method."""
    if not counts.all():
        return counts
    shares = shares / shares.sum()
    total = min(int((counts / shares).min() + 1e-6), max_rows or _ALL)
    if (abs(counts - counts.sum() * shares) < 1).all() and counts.sum() <= (max_rows or _ALL):
        return counts  # as near as whole rows can be
    exact = total * shares
    quotas: Numbers = (exact + 1e-6).astype(np.int64)
    quotas[np.argsort(quotas - exact, kind="stable")[: total - quotas.sum()]] += 1
    return quotas
