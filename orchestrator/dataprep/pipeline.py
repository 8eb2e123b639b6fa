"""The Ray Data pipeline: read, sample, encode, hold out, shuffle, and write shards.

Between its stages, rows wait in scratch files. The driver sees only an index entry for each.
"""

import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from operator import call
from typing import Any

import numpy as np
import pyarrow as pa
import ray.data

from orchestrator.cluster import connection
from orchestrator.dataprep import shard_writer
from orchestrator.dataprep.cache import Prepared, ShardCache
from orchestrator.dataprep.row_counts import SPLIT_COLUMNS, RowCounts
from orchestrator.dataprep.rows import ERROR, KeyedRecord, encode_records, index_entry, read_source
from orchestrator.dataprep.subsample import Subsample, within_limit
from workers.data import shards
from workers.data.readers import Record
from workers.data.sources import Source
from workers.data.tokenize.encode import Encoder, Kept
from workers.errors import InputError, RunError
from workers.secrets import WorkerEnv
from workers.sections import Data
from workers.storage import Folder, is_remote

# One task encodes a block of records. Even a modest file has several blocks, and a huge one not too many.
_BLOCK_BYTES = (2**18, 2**23)
_BLOCKS = 64
_IMAGE_ROWS = 256  # in a block, since a short row may name a large image
_ROWS_AT_ONCE = 512
_READERS = ray.data.TaskPoolStrategy(size=4)  # files at once, where no CPU count limits them

_KEYS = dict.fromkeys(("source", "row", "key"), pa.int64())
_STATUS = pa.schema(_KEYS | {"status": pa.string(), "detail": pa.string()})
_INDEX = pa.schema([*_STATUS, ("group", pa.int64()), ("longest", pa.int64()), ("bytes", pa.int64())])
_RECORDS = pa.schema(_KEYS | {"place": pa.string(), "text": pa.large_binary(), "problem": pa.string()})
_EXAMPLES = pa.schema([*_KEYS.items(), ("group", pa.int64()), *shards.SCHEMA])

_Map = Callable[..., Iterable[pa.Table]]  # of a function over items, such as `_each_on_ray`


def prepare(
    data: Data, encoder: Encoder, sources: list[Source], cache: ShardCache, worker_env: WorkerEnv
) -> Prepared:
    """Fills the cache with shards. Success clears all scratch files, those of killed attempts too."""
    all_scratch = cache.folder / "scratch"
    scratch = all_scratch / uuid.uuid4().hex
    try:
        prepared = _prepare(data, encoder, sources, cache, scratch, partial(_each_on_ray, worker_env))
        cache.write_manifest(prepared)
        scratch = all_scratch
        return prepared
    except Exception:
        if found := cache.find():  # another driver finished first
            return found
        raise
    finally:
        scratch.discard()


def _prepare(
    data: Data, encoder: Encoder, sources: list[Source], cache: ShardCache, scratch: Folder, each: _Map
) -> Prepared:
    records = scratch / "records"
    block_bytes = int(np.clip(sum(source.size for source in sources) / _BLOCKS, *_BLOCK_BYTES))
    block_rows = _IMAGE_ROWS if encoder.image_processor else None
    is_local = not all(is_remote(source.path) for source in sources)
    read = partial(_read, data, records, block_bytes, block_rows)
    sizes = _count(each(list(enumerate(sources)), read, is_local), "source")["source"]
    sizes = np.bincount(sizes, minlength=len(sources))
    sample, over_limit = within_limit(data, sources, sizes.tolist())

    encode = partial(_encode, encoder, sources, sample, scratch, shards.images_folder(cache.folder))
    opens_local_images = is_local and bool(encoder.image_processor)
    counts = _count(each(records.names(), encode, opens_local_images), *SPLIT_COLUMNS, "bytes")
    if counts.statuses.total() + over_limit != sizes.sum():
        raise RunError(f"Files in {scratch.path} were removed while the data was prepared. Run it again.")

    length, lengths = encoder.block_length, counts["longest"]
    layout, summary, *masks = counts.split(data, sources, over_limit, length)
    longest = min(length, int(lengths.sum())) if length else int(lengths.max())
    prepared = cache.describe(replace(summary, fingerprint=cache.folder.name), longest, counts.first_drops)
    # Pretraining's documents are sorted into scratch shards first, and cut into blocks from there.
    folder = scratch if length else cache.folder
    train = shards.Split(folder / "train", summary.train_rows)
    held_out = shards.Split(folder / "eval", summary.eval_rows)
    in_eval_file = np.array([source.held_out for source in sources])
    write = partial(shard_writer.write_shards, scratch / "examples", layout, in_eval_file)
    list(each(shard_writer.shard_ranges(train, held_out, counts["bytes"].mean()), write))
    if length:
        order = counts["key"].argsort()
        train_sizes, eval_sizes = (lengths[order][mask[order]] for mask in masks)
        tasks = shard_writer.block_tasks(train, train_sizes, prepared.train, length)
        if tasks := tasks + shard_writer.block_tasks(held_out, eval_sizes, prepared.eval, length):
            list(each(tasks, call))
    return prepared


def _count(index: Iterable[pa.Table], *columns: str) -> RowCounts:
    """Counts a stage's entries. Errors come as entries, so that the one raised is the first in the file."""
    counts = RowCounts(*columns)
    for entries in index:
        counts.add_table(entries)
    if ERROR in counts.statuses:
        raise InputError(counts.first_drops[ERROR])
    return counts


def _each_on_ray(
    worker_env: WorkerEnv, items: list[Any], function: Callable[[Any], Any], reads_local_files: bool = False
) -> Iterator[pa.Table]:
    """Runs a task for each item, and yields the tables that the tasks yield, in any order."""

    def task(batch: pa.Table) -> Iterator[pa.Table]:
        worker_env.apply()
        yield from function(items[batch["id"][0].as_py()]) or []

    placement: dict[str, Any] = {}
    if reads_local_files and connection.other_nodes():
        # Other nodes may not see the driver's disk, and its own node may have no CPU to give.
        placement = {"num_cpus": 0, "label_selector": connection.this_node(), "compute": _READERS}
    numbers = ray.data.range(len(items), override_num_blocks=len(items))
    numbers.context.enable_progress_bars = False
    numbers.context.target_max_block_size = 2**20
    tables = numbers.map_batches(task, batch_size=1, batch_format="pyarrow", **placement)
    yield from tables.iter_batches(batch_size=None, batch_format="pyarrow")


def _read(
    data: Data, records: Folder, block_bytes: int, block_rows: int | None, numbered: tuple[int, Source]
) -> Iterator[pa.Table]:
    """Writes one source's records to scratch files, a block in each, and yields their index entries."""
    number, source = numbered
    try:
        for block in _blocks(read_source(data, number, source), block_bytes, block_rows):
            keys = {name: [getattr(keyed, name) for keyed in block] for name in _KEYS}
            content = {
                "place": [keyed.record.place for keyed in block],
                "text": [keyed.record.text.encode(errors="surrogateescape") for keyed in block],
                "problem": [keyed.record.problem for keyed in block],
            }
            shards.write_table(records, f"{number}-{block[0].row}", pa.table(keys | content, _RECORDS))
            yield pa.table(keys | {"status": ["kept"] * len(block), "detail": [None] * len(block)}, _STATUS)
    except InputError as error:
        entry = {"source": number, "row": 0, "status": ERROR, "detail": str(error)}
        yield pa.Table.from_pylist([entry], _STATUS)


def _blocks(rows: Iterable[KeyedRecord], max_bytes: int, max_rows: int | None) -> Iterator[list[KeyedRecord]]:
    block, size = [], 0
    for keyed in rows:
        block.append(keyed)
        size += len(keyed.record.text)
        if size >= max_bytes or len(block) == max_rows:
            yield block
            block, size = [], 0
    if block:
        yield block


def _encode(
    encoder: Encoder, sources: list[Source], sample: Subsample, scratch: Folder, images: Folder, name: str
) -> Iterator[pa.Table]:
    """Encodes one block of records into spill files, and yields their index entries."""
    pending: list[pa.Table] = []
    batches = shards.read_table(scratch / "records", name).to_batches(_ROWS_AT_ONCE)
    for number, batch in enumerate(batches, 1):
        wanted = batch.filter(sample.has(batch["source"].to_numpy(), batch["key"].to_numpy())).to_pylist()
        entries = []
        for keyed, result in encode_records(encoder, sources, map(_keyed, wanted), errors_as_drops=True):
            entry = index_entry(keyed, result)
            if isinstance(result, Kept):
                entry |= shards.to_row(result.example.map_images(lambda image: image.saved_in(images)))
                entry["bytes"] = 8 * len(result.example) + 2 * len(keyed.record.text.encode(errors="replace"))
            entries.append(entry)
        if kept := [entry for entry in entries if "bytes" in entry]:
            pending.append(pa.Table.from_pylist(kept, _EXAMPLES))
        is_full = sum(table.nbytes for table in pending) > shard_writer.SPILL_BYTES
        if pending and (is_full or number == len(batches)):
            shard_writer.write_spill(scratch / "examples", f"{name}-{number}", pa.concat_tables(pending))
            pending = []
        yield pa.Table.from_pylist(entries, _INDEX)


def _keyed(stored: dict[str, Any]) -> KeyedRecord:
    record = Record(stored["place"], stored["text"].decode(errors="surrogateescape"), stored["problem"])
    return KeyedRecord(stored["source"], stored["row"], stored["key"], record)
