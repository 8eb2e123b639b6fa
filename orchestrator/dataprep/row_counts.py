"""Accounts for every row. A run, `check` and `eval` all count with this, so they agree."""

from array import array
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.dataprep.cache import DataSummary
from orchestrator.dataprep.split import Layout
from orchestrator.dataprep.subsample import HELD_OUT, Flags, Numbers, pool_of, sample_mixture
from workers.data.shards.blocks import block_count
from workers.data.sources import Source
from workers.data.tokenize.encode import Dropped, all_dropped_error
from workers.sections import Data

SPLIT_COLUMNS = ("source", "key", "group", "longest")  # that `RowCounts.split` reads
_KEPT = ["kept", "truncated"]  # any other status is the reason for a drop


class RowCounts:
    """Counts index entries by status, in any order. `counts[name]` is that column of the kept rows."""

    def __init__(self, *columns: str) -> None:
        self.statuses: Counter[str] = Counter()
        self._columns = {name: array("q") for name in columns}
        self._first_drops: dict[tuple[int, str], tuple[int, str]] = {}  # source and reason → row and detail

    def __getitem__(self, column: str) -> Numbers:
        return np.asarray(self._columns[column])

    def add(self, entry: dict[str, Any]) -> None:
        self.statuses[entry["status"]] += 1
        if entry["status"] in _KEPT:
            for name, values in self._columns.items():
                values.append(entry[name])
        else:
            kind, drop = (entry["source"], entry["status"]), (entry["row"], entry["detail"])
            self._first_drops[kind] = min(self._first_drops.get(kind, drop), drop)

    def add_table(self, entries: pa.Table) -> None:
        """Adds many entries, with no Python object for a kept row's numbers."""
        kept = np.isin(entries["status"].to_pylist(), _KEPT)
        self.statuses.update(entries["status"].filter(kept).to_pylist())
        for name, values in self._columns.items():
            values.frombytes(entries[name].filter(kept).to_numpy().tobytes())
        for entry in entries.filter(~kept).to_pylist():
            self.add(entry)

    @property
    def dropped(self) -> dict[str, int]:
        """The number of rows for each reason, in the order in which the reasons were met."""
        return {status: rows for status, rows in self.statuses.items() if status not in _KEPT}

    @property
    def drops(self) -> list[tuple[int, Dropped]]:
        """The first drop for each source and reason, with the source's index, in file order."""
        ordered = sorted(self._first_drops.items(), key=lambda item: (item[0][0], item[1][0]))
        return [(source, Dropped(reason, detail)) for (source, reason), (_, detail) in ordered]

    @property
    def first_drops(self) -> dict[str, str]:
        """The place and cause of the first drop for each reason."""
        return {drop.reason: drop.detail for _, drop in reversed(self.drops)}

    def split(
        self, data: Data, sources: list[Source], over_limit: int, block_length: int | None
    ) -> tuple[Layout, DataSummary, Flags, Flags]:
        """Returns the layout, the counts, and the train and eval masks. `over_limit` rows went unencoded."""
        self._check_some_are_left(sources)
        owners, keys, groups = self["source"], self["key"], self["group"]
        in_eval_file = np.array([source.held_out for source in sources])[owners]
        sample = sample_mixture(data, sources, owners, keys)
        used = sample.has(owners, keys)
        rows = slice(None) if used.all() else used  # a slice copies nothing
        layout = Layout(data, sample, keys[rows], groups[rows], in_eval_file[rows])
        held_out = layout.is_held_out(groups, in_eval_file)
        train, evaluated = used & ~held_out, used & held_out & (keys <= layout.eval_ends.max(initial=-1))
        unused = {
            "data.max_rows": over_limit,
            "data.train.share": int((~used).sum()),
            "data.max_eval_rows": layout.over_eval_limit,
        }
        summary = DataSummary(
            rows_read=self.statuses.total() + over_limit,
            train_rows=layout.train_rows,
            eval_rows=layout.eval_rows,
            dropped=dict(sorted(self.dropped.items())),
            unused={key: count for key, count in unused.items() if count},
            truncated=self.statuses["truncated"],
        )
        if block_length:
            tokens = (int(self["longest"][mask].sum()) for mask in (train, evaluated))
            train_blocks, eval_blocks = (block_count(count, block_length) for count in tokens)
            summary = replace(summary, train_blocks=train_blocks, eval_blocks=eval_blocks)
        return layout, summary, train, evaluated

    def _check_some_are_left(self, sources: list[Source]) -> None:
        """Requires a kept row for training, for evaluation, and for each entry that has a share."""
        pools = [pool_of(source) for source in sources]
        left = {pools[number] for number in np.unique(self["source"])}
        for number, drop in self.drops:
            if pools[number] not in left:
                source = sources[number]
                if not source.held_out and left - {HELD_OUT}:
                    raise all_dropped_error(source.path, drop)
                raise all_dropped_error("data.eval" if source.held_out else "data.train", drop)
