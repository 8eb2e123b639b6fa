"""Accounts for every row. A run, `check` and `eval` all count with this, so they agree."""

from array import array
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from orchestrator.dataprep.cache import DataSummary
from orchestrator.dataprep.labels import LabelColumn
from orchestrator.dataprep.prompts import Prompts
from orchestrator.dataprep.split import History, Layout, hold_out, hold_out_by_opening
from orchestrator.dataprep.subsample import HELD_OUT, Flags, Numbers, pool_of, sample_mixture
from orchestrator.text import counted
from workers.data.shards.blocks import block_count
from workers.data.sources import Source
from workers.data.tokenize.encode import Dropped, all_dropped_error
from workers.sections import Data

# Those of `index_entry` that a split reads. `messages` has several numbers for a row.
_IDENTITY = ("opening", "messages", "turns", "cells", "content")
SPLIT_COLUMNS = ("source", "key", "place", "longest", "is_unscored", *_IDENTITY)
_KEPT = ["kept", "truncated"]  # any other status is the reason for a drop
_TYPES = dict.fromkeys(("status", "detail", "unit"), pa.string()) | {"messages": pa.list_(pa.int64())}
_SHARED = ("system", "tools")  # long texts that are often the same in all rows; plain text has neither
_TYPES |= dict.fromkeys((*_SHARED, "label"), pa.dictionary(pa.int32(), pa.string()))


def index_table(entries: list[dict[str, Any]], *more_columns: str) -> pa.Table:
    """Packs index entries, with more columns of numbers, for another process to count."""
    names = dict.fromkeys(("row", *_TYPES, *SPLIT_COLUMNS, *more_columns))
    return pa.Table.from_pylist(entries, pa.schema({name: _TYPES.get(name, pa.int64()) for name in names}))


class Assignment(NamedTuple):
    """Where the rows go. The masks are over the kept rows."""

    layout: Layout
    summary: DataSummary
    trained: Numbers  # the hashes by which `RowCounts.among` knows the training rows
    overlap: str | None  # says which held-out rows are trained on too
    notes: list[str]
    train: Flags
    evaluated: Flags
    labels: tuple[str, ...]  # of a classifier's training rows
    label_problems: list[str]


class RowCounts:
    """Counts index entries by status, in any order. `counts[name]` is that column of the kept rows."""

    def __init__(self, *columns: str) -> None:
        self.statuses: Counter[str] = Counter()
        self.overlong: dict[int, array[int]] = defaultdict(lambda: array("q"))  # lengths, for each source
        self._columns = {name: array("q") for name in columns}
        self._texts: dict[str, set[str]] = {name: set() for name in _SHARED}  # until two differ
        self._labels = LabelColumn()
        self._units: dict[int, str] = {}  # "line" or "row", for each source
        self._first_drops: dict[tuple[int, str], tuple[int, str]] = {}  # source and reason → row and detail

    def __getitem__(self, column: str) -> Numbers:
        return np.asarray(self._columns[column])

    def add(self, entry: dict[str, Any]) -> None:
        self.statuses[entry["status"]] += 1
        if entry["status"] in _KEPT:
            self._units[entry["source"]] = entry["unit"]
            self._labels.extend([entry.get("label")])
            for name in _SHARED:
                self._add_texts(name, [entry.get(name)])
            for name, values in self._columns.items():
                values.extend(entry[name] if name == "messages" else [entry[name]])
            return
        kind, drop = (entry["source"], entry["status"]), (entry["row"], entry["detail"])
        self._first_drops[kind] = min(self._first_drops.get(kind, drop), drop)
        if entry["status"] == "overlong":
            self.overlong[entry["source"]].append(entry["longest"])

    def add_table(self, entries: pa.Table) -> None:
        """Adds many entries, with no Python object for a kept row's numbers."""
        is_kept = np.isin(entries["status"].to_pylist(), _KEPT)
        kept = entries.filter(is_kept)
        self.statuses.update(kept["status"].to_pylist())
        sources, firsts = np.unique(kept["source"].to_numpy(), return_index=True)
        self._units.update(zip(sources.tolist(), kept["unit"].take(firsts).to_pylist(), strict=True))
        if "label" in kept.column_names and kept["label"].null_count < len(kept):
            self._labels.extend(kept["label"].to_pylist())
        for name in set(_SHARED) & set(kept.column_names):
            self._add_texts(name, kept[name].unique().to_pylist())
        for name, values in self._columns.items():
            column = kept[name].combine_chunks()
            values.frombytes((column.flatten() if name == "messages" else column).to_numpy().tobytes())
        for entry in entries.filter(~is_kept).to_pylist():
            self.add(entry)

    def _add_texts(self, name: str, texts: list[str | None]) -> None:
        if len(self._texts[name]) < 2:
            self._texts[name].update(text for text in texts if text is not None)

    @property
    def shared(self) -> dict[str, str]:
        """The system prompt and the tools, each if every kept conversation has the same."""
        return {name: min(texts) for name, texts in self._texts.items() if len(texts) == 1 and all(texts)}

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

    def place(self, kept_row: int | np.integer[Any], sources: list[Source]) -> str:
        source = int(self["source"][kept_row])
        return f"{sources[source].path} {self._units[source]} {self['place'][kept_row]}"

    def among(self, trained: Numbers) -> Flags:
        """Marks the rows whose prompt, cells or tokens have one of these hashes. Add all rows first."""
        is_same_row = np.isin(self["cells"], trained) | np.isin(self["content"], trained)
        return self._prompts.among(trained) | is_same_row

    def split(
        self,
        data: Data,
        sources: list[Source],
        over_limit: int,
        block_length: int | None,
        history: History | None = None,
    ) -> Assignment:
        """Assigns the kept rows, once all are added. `over_limit` rows went unencoded."""
        self._check_some_are_left(sources)
        history, owners, keys = history or History(), self["source"], self["key"]
        sample = sample_mixture(data, sources, owners, keys)
        used = sample.has(owners, keys)
        held_out, notes = self._held_out(data, sources, used, history)
        train = used & ~held_out
        layout = Layout(sample, keys[train], keys[held_out], data.max_eval_rows)
        evaluated = held_out & (keys <= layout.eval_ends.max(initial=-1))
        # Two entries may make different examples of one row's cells, and only one be trained.
        cells = self["cells"][train & ~np.isin(self["cells"], self["cells"][held_out])]
        trained = np.concatenate([self._prompts.hashes(train), cells])
        trained.sort()
        leaked = evaluated & self.among(np.concatenate([trained, history.trained]))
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
            overlap=int(leaked.sum()) or None,
            unscored=int(self["is_unscored"][evaluated].sum()) or None,
        )
        if block_length:
            tokens = (int(self["longest"][mask].sum()) for mask in (train, evaluated))
            train_blocks, eval_blocks = (block_count(count, block_length) for count in tokens)
            summary = replace(summary, train_blocks=train_blocks, eval_blocks=eval_blocks)
        overlap = self._overlap(sources, leaked, train) if leaked.any() else None
        labels, problems = tuple[str, ...](), []
        if self._labels:
            labels = self._labels.trained(train)
            problems = list(
                self._labels.problems(train, evaluated, lambda rows: self.place(self._first(rows), sources))
            )
            notes.append(f"The training rows have {len(labels):,} labels.")
        return Assignment(layout, summary, trained, overlap, notes, train, evaluated, labels, problems)

    @cached_property
    def _prompts(self) -> Prompts:
        return Prompts(self["messages"], self["turns"])

    def _held_out(
        self, data: Data, sources: list[Source], used: Flags, history: History
    ) -> tuple[Flags, list[str]]:
        if data.eval or not data.evaluated:
            return used & np.array([source.held_out for source in sources])[self["source"]], []
        if history.held_out_by_opening is not None:
            return hold_out_by_opening(self["opening"], used, history.held_out_by_opening), []
        trained = used & self.among(history.trained)
        labels = self._labels.numbers if self._labels else None
        held_out = hold_out(data, self._prompts, self["opening"], used, trained, labels)
        rows = counted(int(trained.sum()), "row")
        note = f"The starting model was trained on the prompts of {rows}, so only others are held out."
        return held_out, [note] if trained.any() else []

    def _overlap(self, sources: list[Source], leaked: Flags, train: Flags) -> str:
        first = self._first(leaked)
        twins = train & self._prompts.having_prompt_of(first)
        where = (
            f"at {self.place(self._first(twins), sources)}" if twins.any() else "in the starting model's rows"
        )
        cause = f"training has the prompt or image of {counted(int(leaked.sum()), 'held-out row')}"
        fix = "The scores would flatter the model, so remove them from one side"
        return f"Overlap: {cause}, first {self.place(first, sources)}, {where}. {fix}."

    def _first(self, mask: Flags) -> int:
        """Finds the first of these rows in the files, since they may have been added in any order."""
        rows = np.flatnonzero(mask)
        return int(rows[np.lexsort((self["place"][rows], self["source"][rows]))[0]])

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
