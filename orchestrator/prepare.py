"""The Ray Data pipeline: read, sample, render, hold out, shuffle, and write shards.

Rows stay in Ray's object store, in blocks. The driver sees a few numbers for each.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import ray.data

from orchestrator.cache import Prepared, ShardCache
from orchestrator.results import DataSummary
from orchestrator.selection import Layout, last_key_within, lay_out, order_keys
from workers.data import shards
from workers.data.encode import Dropped, Encoder, nothing_left
from workers.data.readers import Record, read
from workers.data.sources import Source
from workers.errors import InputError
from workers.spec import Data

_ROWS_AT_ONCE = 512
_RECORD_BLOCK_BYTES = 2**20  # small, so that even one modest file is rendered on several cores

# `fate` is "kept", "truncated", "error", or the reason for a drop.
_INDEX = pa.schema(
    {"source": pa.int64(), "row": pa.int64(), "key": pa.int64(), "fate": pa.string(), "detail": pa.string()}
)
_RECORDS = pa.schema([*_INDEX, ("place", pa.string()), ("text", pa.large_binary())])
_EXAMPLES = pa.schema([*_INDEX, ("group", pa.int64()), ("longest", pa.int64()), *shards.SCHEMA])
_KEPT = ["kept", "truncated"]


def prepare(data: Data, encoder: Encoder, sources: list[Source], cache: ShardCache) -> Prepared:
    files = ray.data.range(len(sources), override_num_blocks=len(sources))
    files.context.enable_progress_bars = False
    files.context.target_max_block_size = _RECORD_BLOCK_BYTES
    records = _each(files, partial(_read, data, sources), rows=1).materialize()
    from_eval_file = np.array([source.held_out for source in sources])

    read_rows = _Tally.of(records, ["source", "key"])
    train_keys = read_rows.numbers["key"][~from_eval_file[read_rows.numbers["source"]]]
    last_key = last_key_within(train_keys, data.max_rows)
    records.context.target_max_block_size = ray.data.DataContext.get_current().target_max_block_size
    examples = _each(records, partial(_render, encoder, sources, last_key), _ROWS_AT_ONCE).materialize()

    tally = _Tally.of(examples, ["source", "key", "group", "longest"])
    kept = tally.numbers
    held_out = from_eval_file[kept["source"]]
    if held_out.all():
        raise nothing_left("data.train", tally.first_drop(~from_eval_file))
    if data.eval and not held_out.any():
        raise nothing_left("data.eval", tally.first_drop(from_eval_file))
    layout = lay_out(data, kept["key"], kept["group"], held_out)

    unused = {
        "data.max_rows": int((train_keys > last_key).sum()),
        "data.max_eval_rows": layout.over_eval_limit,
    }
    summary = DataSummary(
        rows_read=len(read_rows.numbers["key"]),
        train_rows=layout.train_rows,
        eval_rows=layout.eval_rows,
        dropped={fate: count for fate, count in sorted(tally.fates.items()) if fate not in _KEPT},
        unused={key: count for key, count in unused.items() if count},
        truncated=tally.fates["truncated"],
        fingerprint=cache.folder.name,
    )
    first_drops = {drop.reason: drop.detail for _, drop in sorted(tally.drops.items(), reverse=True)}
    prepared = cache.describe(summary, int(kept["longest"].max()), first_drops)
    placed = _each(examples, partial(_place, layout, from_eval_file), rows=None)
    # Left alone, Ray makes all its partitions, and a task for each, however few shards there are.
    most_shards = (layout.train_rows + layout.eval_rows) // shards.SHARD_ROWS + 2
    by_shard = placed.groupby("slot", min(most_shards, placed.context.default_hash_shuffle_parallelism))
    by_shard.map_groups(partial(_write, prepared), batch_format="pyarrow").materialize()
    cache.seal(prepared)
    return prepared


def _each(dataset: Any, function: Any, rows: int | None) -> Any:
    return dataset.map_batches(function, batch_size=rows, batch_format="pyarrow")


def _read(data: Data, sources: list[Source], batch: pa.Table) -> Iterator[pa.Table]:
    source = batch["id"][0].as_py()
    numbered = enumerate(read(sources[source].path))
    try:
        while chunk := list(islice(numbered, _ROWS_AT_ONCE)):
            keys = order_keys(data, source, np.array([row for row, _ in chunk]))
            rows = [
                {"source": source, "row": row, "key": key, "fate": "kept", "detail": record.problem}
                | {"place": record.place, "text": record.text.encode(errors="surrogateescape")}
                for (row, record), key in zip(chunk, keys, strict=True)
            ]
            yield pa.Table.from_pylist(rows, _RECORDS)
    except InputError as error:
        yield pa.Table.from_pylist(
            [{"source": source, "row": 0, "fate": "error", "detail": str(error)}], _RECORDS
        )


def _render(encoder: Encoder, sources: list[Source], last_key: int, batch: pa.Table) -> pa.Table:
    """Errors travel as rows, so that the one reported is the first in the file and not the first found."""
    rows = []
    for item in batch.to_pylist():
        source = sources[item["source"]]
        if item["key"] > last_key and not source.held_out:
            continue
        row = {name: item[name] for name in ("source", "row", "key")}
        record = Record(item["place"], item["text"].decode(errors="surrogateescape"), item["detail"])
        try:
            fate = encoder.encode(source, record)
        except InputError as error:
            fate = Dropped("error", str(error))
        if isinstance(fate, Dropped):
            rows.append(row | {"fate": fate.reason, "detail": fate.detail})
        else:
            row |= {"fate": "truncated" if fate.truncated else "kept", "group": fate.group}
            rows.append(
                row | {"longest": max(map(len, fate.example.sequences))} | shards.to_row(fate.example)
            )
    return pa.Table.from_pylist(rows, _EXAMPLES)


def _place(layout: Layout, from_eval_file: Any, batch: pa.Table) -> pa.Table:
    """Adds `slot`: twice the shard's number, plus one if it is held out."""
    batch = batch.filter(batch["group"].is_valid())
    keys, groups, source = (batch[name].to_numpy() for name in ("key", "group", "source"))
    held_out, shard = layout.shards(keys, groups, from_eval_file[source])
    return batch.append_column("slot", pa.array(2 * shard + held_out)).filter(shard >= 0)


def _write(prepared: Prepared, batch: pa.Table) -> pa.Table:
    shard, held_out = divmod(batch["slot"][0].as_py(), 2)
    (prepared.eval if held_out else prepared.train).write(shard, batch.sort_by("key"))
    return pa.table({"rows": [len(batch)]})


@dataclass
class _Tally:
    """One pass over a data set's index. Raises the first error that it holds."""

    numbers: dict[str, Any] = field(default_factory=dict)  # of the rows that were kept
    fates: Counter[str] = field(default_factory=Counter)
    drops: dict[tuple[int, int], Dropped] = field(default_factory=dict)  # the first per file and reason

    @classmethod
    def of(cls, dataset: Any, columns: list[str]) -> "_Tally":
        tally = cls()
        parts: dict[str, list[Any]] = {name: [np.empty(0, np.int64)] for name in columns}
        first: dict[tuple[int, str], tuple[int, str]] = {}
        index = dataset.select_columns(list(dict.fromkeys(_INDEX.names + columns)))
        for batch in index.iter_batches(batch_size=None, batch_format="pyarrow"):
            fates = batch["fate"].to_pylist()
            tally.fates.update(fates)
            kept = np.isin(fates, _KEPT)
            for name in columns:
                parts[name].append(batch[name].filter(kept).to_numpy())
            for drop in batch.filter(~kept).to_pylist():
                kind, found = (drop["source"], drop["fate"]), (drop["row"], drop["detail"])
                first[kind] = min(first.get(kind, found), found)
        tally.numbers = {name: np.concatenate(arrays) for name, arrays in parts.items()}
        tally.drops = {
            (source, row): Dropped(fate, detail) for (source, fate), (row, detail) in first.items()
        }
        for _, drop in sorted(tally.drops.items()):
            if drop.reason == "error":
                raise InputError(drop.detail)
        return tally

    def first_drop(self, among_sources: Any) -> Dropped:
        return self.drops[min(place for place in self.drops if among_sources[place[0]])]
