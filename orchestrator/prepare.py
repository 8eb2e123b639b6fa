"""The Ray Data pipeline: read, sample, render, hold out, shuffle, and write shards.

Between its three stages, rows wait in scratch files. The driver sees a few numbers for each.
"""

import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import ray.data

from orchestrator import cluster, sorting
from orchestrator.cache import Prepared, ShardCache
from orchestrator.results import DataSummary
from orchestrator.selection import last_key_within, lay_out, order_keys
from workers.data import shards
from workers.data.encode import Dropped, Encoder, nothing_left
from workers.data.readers import Record, read
from workers.data.sources import Source
from workers.errors import InputError, RunError
from workers.secrets import Access
from workers.spec import Data
from workers.storage import Folder, is_remote

# A block of records is rendered by one task. Even a modest file has several, and a huge one not too many.
_BLOCK_BYTES = (2**18, 2**23)
_BLOCKS = 64
_ROWS_AT_ONCE = 512
_READERS = ray.data.TaskPoolStrategy(size=4)  # files at once, where no CPU count limits them

# `fate` is "kept", "truncated", "error", or the reason for a drop.
_PLACE = pa.schema({"source": pa.int64(), "row": pa.int64(), "key": pa.int64()})
_INDEX = pa.schema([*_PLACE, ("fate", pa.string()), ("detail", pa.string())])
_NUMBERS = ["source", "key", "group", "longest", "bytes"]
_RENDERED = pa.schema([*_INDEX, *((name, pa.int64()) for name in _NUMBERS[2:])])
_RECORDS = pa.schema([*_PLACE, ("place", pa.string()), ("text", pa.large_binary()), ("problem", pa.string())])
_EXAMPLES = pa.schema([*_PLACE, ("group", pa.int64()), *shards.SCHEMA])
_KEPT = ["kept", "truncated"]


def prepare(
    data: Data, encoder: Encoder, sources: list[Source], cache: ShardCache, access: Access
) -> Prepared:
    """Clears all scratch files when it succeeds, those of killed attempts too."""
    everyones = cache.folder / "scratch"
    scratch = everyones / uuid.uuid4().hex
    try:
        cache.seal(prepared := _prepare(data, encoder, sources, cache, scratch, partial(_each, access)))
        scratch = everyones
        return prepared
    except Exception:
        if found := cache.find():  # another driver finished first
            return found
        raise
    finally:
        scratch.discard()


def _prepare(
    data: Data,
    encoder: Encoder,
    sources: list[Source],
    cache: ShardCache,
    scratch: Folder,
    each: Callable[..., Any],
) -> Prepared:
    records, piles = scratch / "records", scratch / "examples"
    from_eval_file = np.array([source.held_out for source in sources])
    size = int(np.clip(sum(source.size for source in sources) / _BLOCKS, *_BLOCK_BYTES))
    # Other nodes may not see the driver's disk, and its own node may have no CPU to give.
    only_here = cluster.other_nodes() and not all(is_remote(source.path) for source in sources)
    where = {"num_cpus": 0, "label_selector": cluster.this_node(), "compute": _READERS} if only_here else {}
    reading = each(list(enumerate(sources)), partial(_read, data, records, size), **where)
    read_rows = _Tally.of(reading, _NUMBERS[:2]).numbers
    rows_read, train_keys = len(read_rows["key"]), read_rows["key"][~from_eval_file[read_rows["source"]]]
    last_key = last_key_within(train_keys, data.max_rows)
    over_limit = int((train_keys > last_key).sum())
    del read_rows, train_keys

    tally = _Tally.of(
        each(records.names(), partial(_render, encoder, sources, last_key, records, piles)), _NUMBERS
    )
    if tally.fates.total() + over_limit != rows_read:
        raise RunError(f"Files in {scratch.path} were removed while the data was prepared. Run it again.")
    kept = tally.numbers
    held_out = from_eval_file[kept["source"]]
    if held_out.all():
        raise nothing_left("data.train", tally.first_drop(~from_eval_file))
    if data.eval and not held_out.any():
        raise nothing_left("data.eval", tally.first_drop(from_eval_file))
    layout = lay_out(data, kept["key"], kept["group"], held_out)

    unused = {"data.max_rows": over_limit, "data.max_eval_rows": layout.over_eval_limit}
    summary = DataSummary(
        rows_read=rows_read,
        train_rows=layout.train_rows,
        eval_rows=layout.eval_rows,
        dropped={fate: count for fate, count in sorted(tally.fates.items()) if fate not in _KEPT},
        unused={key: count for key, count in unused.items() if count},
        truncated=tally.fates["truncated"],
        fingerprint=cache.folder.name,
    )
    first_drops = {drop.reason: drop.detail for _, drop in sorted(tally.drops.items(), reverse=True)}
    prepared = cache.describe(summary, int(kept["longest"].max()), first_drops)
    write = partial(sorting.write_shards, piles, layout, from_eval_file, prepared)
    each(sorting.stretches(layout, kept["bytes"].mean()), write).materialize()
    return prepared


def _each(
    access: Access, items: list[Any], function: Callable[[Any], Iterator[pa.Table] | None], **where: Any
) -> Any:
    """A data set of the tables that `function` yields, with a task for each item."""

    def task(batch: pa.Table) -> Iterator[pa.Table]:
        access.grant()
        yield from function(items[batch["id"][0].as_py()]) or []

    numbers = ray.data.range(len(items), override_num_blocks=len(items))
    numbers.context.enable_progress_bars = False
    numbers.context.target_max_block_size = 2**20
    return numbers.map_batches(task, batch_size=1, batch_format="pyarrow", **where)


def _read(data: Data, records: Folder, block_bytes: int, numbered: tuple[int, Source]) -> Iterator[pa.Table]:
    number, source = numbered
    first = 0
    try:
        for block in _blocks(read(source.path), block_bytes):
            rows = np.arange(first, first + len(block))
            place = {
                "source": np.full(len(block), number),
                "row": rows,
                "key": order_keys(data, number, rows),
            }
            content = {
                "place": [record.place for record in block],
                "text": [record.text.encode(errors="surrogateescape") for record in block],
                "problem": [record.problem for record in block],
            }
            shards.write_table(records, f"{number}-{first}", pa.table(place | content, _RECORDS))
            yield pa.table(place | {"fate": ["kept"] * len(block), "detail": [None] * len(block)}, _INDEX)
            first += len(block)
    except InputError as error:
        yield pa.Table.from_pylist(
            [{"source": number, "row": 0, "fate": "error", "detail": str(error)}], _INDEX
        )


def _blocks(records: Iterator[Record], limit: int) -> Iterator[list[Record]]:
    block, size = [], 0
    for record in records:
        block.append(record)
        size += len(record.text)
        if size >= limit:
            yield block
            block, size = [], 0
    if block:
        yield block


def _render(
    encoder: Encoder, sources: list[Source], last_key: int, records: Folder, piles: Folder, name: str
) -> Iterator[pa.Table]:
    """Errors travel as rows, so that the one reported is the first in the file and not the first found."""
    pile: list[pa.Table] = []
    batches = shards.read_table(records, name).to_batches(_ROWS_AT_ONCE)
    for number, batch in enumerate(batches, 1):
        wanted = [
            item for item in batch.to_pylist() if item["key"] <= last_key or sources[item["source"]].held_out
        ]
        rows = [_rendered(encoder, sources[item["source"]], item) for item in wanted]
        if kept := [row for row in rows if row["fate"] in _KEPT]:
            pile.append(pa.Table.from_pylist(kept, _EXAMPLES))
        if pile and (number == len(batches) or sum(part.nbytes for part in pile) > sorting.PILE_BYTES):
            sorting.write_pile(piles, f"{name}-{number}", pa.concat_tables(pile))
            pile = []
        yield pa.Table.from_pylist(rows, _RENDERED)


def _rendered(encoder: Encoder, source: Source, item: dict[str, Any]) -> dict[str, Any]:
    row = {name: item[name] for name in _PLACE.names}
    try:
        fate = encoder.encode(
            source, Record(item["place"], item["text"].decode(errors="surrogateescape"), item["problem"])
        )
    except InputError as error:
        fate = Dropped("error", str(error))
    if isinstance(fate, Dropped):
        return row | {"fate": fate.reason, "detail": fate.detail}
    row |= {"fate": "truncated" if fate.truncated else "kept", "group": fate.group}
    row |= {
        "longest": max(map(len, fate.example.sequences)),
        "bytes": 8 * len(fate.example) + 2 * len(item["text"]),
    }
    return row | shards.to_row(fate.example)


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
        for batch in dataset.iter_batches(batch_size=None, batch_format="pyarrow"):
            fates = batch["fate"].to_pylist()
            tally.fates.update(fates)
            kept = np.isin(fates, _KEPT)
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

    def first_drop(self, among_sources: Any) -> Dropped:
        return self.drops[min(place for place in self.drops if among_sources[place[0]])]
