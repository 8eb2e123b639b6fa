"""The Ray Data pipeline: read, sample, render, hold out, shuffle, and write shards.

Between its stages, rows wait in scratch files. The driver sees a few numbers for each.
"""

import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import ray.data

from orchestrator.cluster import connection as cluster
from orchestrator.dataprep import shard_writer
from orchestrator.dataprep.cache import Prepared, ShardCache
from orchestrator.dataprep.row_counts import INDEX, PLACE, RowCounts, index_of
from orchestrator.dataprep.subsample import Subsample, order_keys, within_limit
from workers.data import shards
from workers.data.readers import Record
from workers.data.sources import Source
from workers.data.tokenize.encode import Dropped, Encoder
from workers.errors import InputError, RunError
from workers.secrets import WorkerEnv
from workers.sections import Data
from workers.storage import Folder, is_remote

# A block of records is rendered by one task. Even a modest file has several, and a huge one not too many.
_BLOCK_BYTES = (2**18, 2**23)
_BLOCKS = 64
_IMAGE_ROWS = 256  # in a block, since a short row may name a large image
_ROWS_AT_ONCE = 512
_READERS = ray.data.TaskPoolStrategy(size=4)  # files at once, where no CPU count limits them

_NUMBERS = ["source", "key", "group", "longest", "bytes"]
_RENDERED = pa.schema([*INDEX, *((name, pa.int64()) for name in _NUMBERS[2:])])
_RECORDS = pa.schema([*PLACE, ("place", pa.string()), ("text", pa.large_binary()), ("problem", pa.string())])
_EXAMPLES = pa.schema([*PLACE, ("group", pa.int64()), *shards.SCHEMA])


def prepare(
    data: Data, encoder: Encoder, sources: list[Source], cache: ShardCache, worker_env: WorkerEnv
) -> Prepared:
    """Clears all scratch files when it succeeds, those of killed attempts too."""
    everyones = cache.folder / "scratch"
    scratch = everyones / uuid.uuid4().hex
    try:
        cache.seal(prepared := _prepare(data, encoder, sources, cache, scratch, partial(_each, worker_env)))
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
    most = _IMAGE_ROWS if encoder.image_processor else None
    # Other nodes may not see the driver's disk, and its own node may have no CPU to give.
    only_here = cluster.other_nodes() and not all(is_remote(source.path) for source in sources)
    where = {"num_cpus": 0, "label_selector": cluster.this_node(), "compute": _READERS} if only_here else {}
    reading = each(list(enumerate(sources)), partial(_read, data, records, size, most), **where)
    counts = np.bincount(_tally(reading, ["source"]).numbers["source"], minlength=len(sources)).tolist()
    sample, over_limit = within_limit(data, sources, counts)

    render = partial(_render, encoder, sources, sample, records, piles, shards.images_folder(cache.folder))
    tally = _tally(each(records.names(), render, **where if encoder.image_processor else {}), _NUMBERS)
    if tally.fates.total() + over_limit != sum(counts):
        raise RunError(f"Files in {scratch.path} were removed while the data was prepared. Run it again.")
    layout, summary = tally.settle(data, sources, over_limit)
    kept, summary = tally.numbers, replace(summary, fingerprint=cache.folder.name)
    prepared = rows = cache.describe(summary, int(kept["longest"].max()), tally.first_drops)
    spans = []
    if length := encoder.block_length:
        sides, order = tally.sides(layout, sources), kept["key"].argsort()
        longest = min(length, int(kept["longest"].sum()))
        prepared = cache.describe(tally.with_blocks(summary, sides, length), longest, tally.first_drops)
        rows = replace(
            rows,
            train=replace(rows.train, folder=scratch / "train"),
            eval=replace(rows.eval, folder=scratch / "eval"),
        )
        for side, documents, blocks in zip(
            sides, (rows.train, rows.eval), (prepared.train, prepared.eval), strict=True
        ):
            spans += shard_writer.spans(documents, kept["longest"][order][side[order]], blocks, length)
    write = partial(shard_writer.write_shards, piles, layout, from_eval_file, rows)
    each(shard_writer.stretches(layout, kept["bytes"].mean()), write).materialize()
    if spans:
        each(spans, shard_writer.write_blocks).materialize()
    return prepared


def _tally(index: Any, columns: list[str]) -> RowCounts:
    return RowCounts.of(index.iter_batches(batch_size=None, batch_format="pyarrow"), columns)


def _each(
    worker_env: WorkerEnv,
    items: list[Any],
    function: Callable[[Any], Iterator[pa.Table] | None],
    **where: Any,
) -> Any:
    """A data set of the tables that `function` yields, with a task for each item."""

    def task(batch: pa.Table) -> Iterator[pa.Table]:
        worker_env.apply()
        yield from function(items[batch["id"][0].as_py()]) or []

    numbers = ray.data.range(len(items), override_num_blocks=len(items))
    numbers.context.enable_progress_bars = False
    numbers.context.target_max_block_size = 2**20
    return numbers.map_batches(task, batch_size=1, batch_format="pyarrow", **where)


def _read(
    data: Data, records: Folder, block_bytes: int, block_rows: int | None, numbered: tuple[int, Source]
) -> Iterator[pa.Table]:
    number, source = numbered
    first = 0
    try:
        for block in _blocks(source.records(), block_bytes, block_rows):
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
            yield pa.table(place | {"fate": ["kept"] * len(block), "detail": [None] * len(block)}, INDEX)
            first += len(block)
    except InputError as error:
        yield pa.Table.from_pylist(
            [{"source": number, "row": 0, "fate": "error", "detail": str(error)}], INDEX
        )


def _blocks(records: Iterator[Record], limit: int, rows: int | None) -> Iterator[list[Record]]:
    block, size = [], 0
    for record in records:
        block.append(record)
        size += len(record.text)
        if size >= limit or len(block) == rows:
            yield block
            block, size = [], 0
    if block:
        yield block


def _render(
    encoder: Encoder,
    sources: list[Source],
    sample: Subsample,
    records: Folder,
    piles: Folder,
    images: Folder,
    name: str,
) -> Iterator[pa.Table]:
    """Errors travel as rows, so that the one reported is the first in the file and not the first found."""
    pile: list[pa.Table] = []
    batches = shards.read_table(records, name).to_batches(_ROWS_AT_ONCE)
    for number, batch in enumerate(batches, 1):
        wanted = batch.filter(sample.has(batch["source"].to_numpy(), batch["key"].to_numpy())).to_pylist()
        rows = [_rendered(encoder, sources[item["source"]], images, item) for item in wanted]
        if kept := [row for row in rows if "bytes" in row]:
            pile.append(pa.Table.from_pylist(kept, _EXAMPLES))
        if pile and (number == len(batches) or sum(part.nbytes for part in pile) > shard_writer.PILE_BYTES):
            shard_writer.write_pile(piles, f"{name}-{number}", pa.concat_tables(pile))
            pile = []
        yield pa.Table.from_pylist(rows, _RENDERED)


def _rendered(encoder: Encoder, source: Source, images: Folder, item: dict[str, Any]) -> dict[str, Any]:
    row = {name: item[name] for name in PLACE.names}
    try:
        fate = encoder.encode(
            source, Record(item["place"], item["text"].decode(errors="surrogateescape"), item["problem"])
        )
    except InputError as error:
        fate = Dropped("error", str(error))
    if isinstance(fate, Dropped):
        return row | index_of(fate)
    example = fate.example.with_images_in(images) if fate.example.has_images else fate.example
    size = 8 * len(example) + 2 * len(item["text"])
    return row | index_of(fate) | {"bytes": size} | shards.to_row(example)
