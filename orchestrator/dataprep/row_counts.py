"""Accounts for every row. A run and `check` both count with this, so they agree."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.dataprep.split import Layout, lay_out
from orchestrator.dataprep.subsample import Flags, in_shares
from orchestrator.dataprep.summary import DataSummary
from workers.data.shards.blocks import block_count
from workers.data.sources import Source
from workers.data.tokenize.encode import Dropped, Kept, nothing_left
from workers.errors import InputError
from workers.sections import Data

# `fate` is one of KEPT, "error", or the reason for a drop.
KEPT = ["kept", "truncated"]
PLACE = pa.schema({"source": pa.int64(), "row": pa.int64(), "key": pa.int64()})
INDEX = pa.schema([*PLACE, ("fate", pa.string()), ("detail", pa.string())])


def index_of(fate: Kept | Dropped) -> dict[str, Any]:
    if isinstance(fate, Dropped):
        return {"fate": fate.reason, "detail": fate.detail}
    longest = max(map(len, fate.example.sequences))
    return {"fate": "truncated" if fate.truncated else "kept", "group": fate.group, "longest": longest}


@dataclass
class RowCounts:
    """One pass over a data set's index. Raises the first error that it holds."""

    numbers: dict[str, Any] = field(default_factory=dict)  # of the rows that were kept
    fates: Counter[str] = field(default_factory=Counter)
    drops: dict[tuple[int, int], Dropped] = field(default_factory=dict)  # the first per file and reason

    @classmethod
    def of(cls, batches: Iterable[pa.Table], columns: list[str]) -> "RowCounts":
        tally = cls()
        parts: dict[str, list[Any]] = {name: [np.empty(0, np.int64)] for name in columns}
        first: dict[tuple[int, str], tuple[int, str]] = {}
        for batch in batches:
            fates = batch["fate"].to_pylist()
            tally.fates.update(fates)
            kept = np.isin(fates, KEPT)
            for name in columns:
                parts[name].append(batch[name].filter(kept).to_numpy())
            for drop in batch.filter(~kept).to_pylist():
                kind, found = (drop["source"], drop["fate"]), (drop["row"], drop["detail"])
                first[kind] = min(first.get(kind, found), found)
        tally.numbers = {name: np.concatenate(parts.pop(name)) for name in columns}
        tally.drops = {
            (source, row): Dropped(fate, detail) for (source, fate), (row, detail) in first.items()
        }
        for _, drop in sorted(tally.drops.items()):
            if drop.reason == "error":
                raise InputError(drop.detail)
        return tally

    @property
    def first_drops(self) -> dict[str, str]:
        """Reason → place and cause."""
        return {drop.reason: drop.detail for _, drop in sorted(self.drops.items(), reverse=True)}

    def settle(self, data: Data, sources: list[Source], over_limit: int) -> tuple[Layout, DataSummary]:
        """Where the kept rows go. `over_limit` rows were read, but never rendered."""
        self._check_some_are_left(sources)
        owners, keys, groups = (self.numbers[name] for name in ("source", "key", "group"))
        sample = in_shares(data, sources, owners, keys)
        if not (used := sample.has(owners, keys)).all():
            owners, keys, groups = owners[used], keys[used], groups[used]
        layout = lay_out(data, sample, keys, groups, np.array([one.held_out for one in sources])[owners])
        unused = {
            "data.max_rows": over_limit,
            "data.train.share": int((~used).sum()),
            "data.max_eval_rows": layout.over_eval_limit,
        }
        return layout, DataSummary(
            rows_read=self.fates.total() + over_limit,
            train_rows=layout.train_rows,
            eval_rows=layout.eval_rows,
            dropped={fate: count for fate, count in sorted(self.fates.items()) if fate not in KEPT},
            unused={key: count for key, count in unused.items() if count},
            truncated=self.fates["truncated"],
        )

    def sides(self, layout: Layout, sources: list[Source]) -> tuple[Flags, Flags]:
        """Which of the kept rows are trained on, and which are evaluated."""
        owners, keys, groups = (self.numbers[name] for name in ("source", "key", "group"))
        held_out = layout.is_held_out(groups, np.array([one.held_out for one in sources])[owners])
        used = layout.sample.has(owners, keys)
        return used & ~held_out, used & held_out & (keys <= layout.eval_ends.max(initial=-1))

    def with_blocks(self, summary: DataSummary, sides: tuple[Flags, Flags], length: int) -> DataSummary:
        train, held_out = (block_count(int(self.numbers["longest"][side].sum()), length) for side in sides)
        return replace(summary, train_blocks=train, eval_blocks=held_out)

    def _check_some_are_left(self, sources: list[Source]) -> None:
        """For training, for evaluation, and for each share."""
        parts = [(one.held_out, one.entry_number if one.share else -1) for one in sources]
        left = {parts[number] for number in np.unique(self.numbers["source"])}
        for (number, _), drop in sorted(self.drops.items()):
            if parts[number] not in left:
                held_out = sources[number].held_out
                whole = not any(side == held_out for side, _ in left)
                key = "data.eval" if held_out else "data.train"
                raise nothing_left(key if whole else sources[number].path, drop)
