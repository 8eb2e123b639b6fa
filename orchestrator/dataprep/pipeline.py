"""The Ray Data pipeline: read, sample, encode, hold out, shuffle, and write shards.

Between its stages, rows wait in scratch files. The driver sees only an index entry for each.
"""

import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import ray.data

from orchestrator.cluster import connection
from orchestrator.dataprep import shard_writer
from orchestrator.dataprep.cache import Prepared, ShardCache
from orchestrator.dataprep.meter import Meter, Report, unreported
from orchestrator.dataprep.overlong import overlong_refusal
from orchestrator.dataprep.row_counts import SPLIT_COLUMNS, RowCounts, index_table
from orchestrator.dataprep.rows import ERROR, KeyedRecord, blocks, encode_records, index_entry, read_source
from orchestrator.dataprep.split import History
from orchestrator.dataprep.subsample import Subsample, within_limit
from orchestrator.text import counted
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
_READERS = ray.data.TaskPoolStrategy(size=4)  # tasks at once, where no CPU count limits them

_KEYS = dict.fromkeys(("source", "row", "key"), pa.int64())
_STATUS = index_table([]).select(["source", "row", "status", "detail", "unit"]).schema
_RECORDS = pa.schema(_KEYS | {"place": pa.string(), "text": pa.large_binary(), "problem": pa.string()})
_EXAMPLES = pa.schema([*_KEYS.items(), *shards.SCHEMA])

_Map = Callable[..., Iterable[pa.Table]]  # of a function over items, such as `_each_on_ray`


def prepare(
    data: Data,
    encoder: Encoder,
    sources: list[Source],
    cache: ShardCache,
    worker_env: WorkerEnv,
    history: History | None = None,
    reading: AbstractContextManager[None] | None = None,
    report: Report = unreported,
) -> Prepared:
    """Fills the cache with shards. Success clears all scratch files, those of killed attempts too.

    The user's files are read inside `reading`, and no shard is written before that has ended.
    """
    all_scratch = cache.folder / "scratch"
    scratch = all_scratch / uuid.uuid4().hex
    try:
        each = partial(_each_on_ray, worker_env)
        prepared = _prepare(data, encoder, sources, cache, scratch, each, history, reading, report)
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
    data: Data,
    encoder: Encoder,
    sources: list[Source],
    cache: ShardCache,
    scratch: Folder,
    each: _Map,
    history: History | None = None,
    reading: AbstractContextManager[None] | None = None,
    report: Report = unreported,
) -> Prepared:
    meter, length = Meter(report), encoder.block_length
    with reading or nullcontext():
        images = shards.images_folder(cache.folder)
        counts, over_limit = _read_and_encode(data, encoder, sources, scratch, images, each, meter)
    if refusal := overlong_refusal(counts, encoder, sources):
        raise InputError(refusal)
    split, lengths = counts.split(data, sources, over_limit, length, history), counts["longest"]
    summary = replace(split.summary, fingerprint=cache.folder.name)
    longest = min(length, int(lengths.sum())) if length else int(lengths.max())
    notes = tuple(filter(None, [*split.notes, *split.label_problems, split.overlap]))
    prepared = Prepared(
        *cache.splits(summary),
        summary,
        longest,
        counts.first_drops,
        notes,
        split.layout.fingerprint,
        counts.shared,
        split.labels,
    )

    def write_all(tasks: list[Callable[[], None]]) -> None:
        for done, _ in enumerate(each(tasks, _run), 1):
            meter(f"wrote {done:,} of {counted(len(tasks), 'part')} of the shards")

    # Pretraining's documents are sorted into scratch shards first, and cut into blocks from there.
    folder = scratch if length else cache.folder
    train = shards.Split(folder / "train", summary.train_rows)
    held_out = shards.Split(folder / "eval", summary.eval_rows)
    ranges = shard_writer.shard_ranges(train, held_out, counts["bytes"].mean())
    write_all(
        [partial(shard_writer.write_shards, scratch / "examples", split.layout, part) for part in ranges]
    )
    if length:
        order = counts["key"].argsort()
        train_sizes, eval_sizes = (lengths[order][mask[order]] for mask in (split.train, split.evaluated))
        tasks = shard_writer.block_tasks(train, train_sizes, prepared.train, length)
        if tasks := tasks + shard_writer.block_tasks(held_out, eval_sizes, prepared.eval, length):
            write_all(tasks)
    cache.write_trained(split.trained)
    return prepared


def _read_and_encode(
    data: Data,
    encoder: Encoder,
    sources: list[Source],
    scratch: Folder,
    images: Folder,
    each: _Map,
    meter: Meter,
) -> tuple[RowCounts, int]:
    """Writes the examples to spill files. Returns their counts, and the rows beyond `data.max_rows`."""
    records, sizes = scratch / "records", np.array([source.size for source in sources])
    block_bytes = int(np.clip(sizes.sum() / _BLOCKS, *_BLOCK_BYTES))
    block_rows = _IMAGE_ROWS if encoder.image_processor else None
    is_local = not all(is_remote(source.path) for source in sources)
    # A task costs more than a small file does, so each reads about a block's worth of files.
    firsts = np.unique((sizes.cumsum() - sizes) // block_bytes, return_index=True)[1]
    batches = [numbers.tolist() for numbers in np.split(np.arange(len(sources)), firsts[1:])]
    read = partial(_read, data, sources, records, block_bytes, block_rows)
    found = _count(
        each(batches, read, is_local), ["source"], lambda rows: meter(f"read {counted(rows, 'row')}")
    )
    rows = np.bincount(found["source"], minlength=len(sources))
    sample, over_limit = within_limit(data, sources, rows.tolist())

    wanted = int(rows.sum()) - over_limit
    encode = partial(_encode, encoder, sources, sample, scratch, images)
    index = each(records.names(), encode, is_local and bool(encoder.image_processor))
    counts = _count(
        index,
        [*SPLIT_COLUMNS, "bytes"],
        lambda done: meter(f"tokenized {done:,} of {counted(wanted, 'row')}"),
    )
    if counts.statuses.total() != wanted:
        raise RunError(f"Files in {scratch.path} were removed while the data was prepared. Run it again.")
    return counts, over_limit


def _run(task: Callable[[], None]) -> Iterator[pa.Table]:
    """Yields a row once the task is done, by which the driver counts it."""
    task()
    yield pa.table({"done": [True]})


def _count(index: Iterable[pa.Table], columns: list[str], on_progress: Callable[[int], None]) -> RowCounts:
    """Counts a stage's entries. Errors come as entries, so that the one raised is the first in the file."""
    counts = RowCounts(*columns)
    for entries in index:
        counts.add_table(entries)
        on_progress(counts.statuses.total())
    if ERROR in counts.statuses:
        raise InputError(counts.first_drops[ERROR])
    return counts


def _each_on_ray(
    worker_env: WorkerEnv, items: list[Any], function: Callable[[Any], Any], reads_local_files: bool = False
) -> Iterator[pa.Table]:
    """Runs a task for each item, and yields the tables that the tasks yield, in any order."""

    def task(batch: pa.Table) -> Iterator[pa.Table]:
        worker_env.apply()
        yield from function(items[batch["id"][0].as_py()])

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
    data: Data,
    sources: list[Source],
    records: Folder,
    block_bytes: int,
    block_rows: int | None,
    numbers: list[int],
) -> Iterator[pa.Table]:
    """Writes some sources' records to scratch files, a block in each, and yields their index entries."""
    errors = []

    def readable() -> Iterator[KeyedRecord]:
        for number in numbers:
            try:
                yield from read_source(data, number, sources[number])
            except InputError as error:
                errors.append({"source": number, "row": 0, "status": ERROR, "detail": str(error)})
                return

    for block in blocks(readable(), block_bytes, block_rows):
        keys = {name: [getattr(keyed, name) for keyed in block] for name in _KEYS}
        content = {
            "place": [keyed.record.place for keyed in block],
            "text": [keyed.record.text.encode(errors="surrogateescape") for keyed in block],
            "problem": [keyed.record.problem for keyed in block],
        }
        shards.write_table(records, f"{block[0].source}-{block[0].row}", pa.table(keys | content, _RECORDS))
        entries = [{"source": keyed.source, "status": "kept"} for keyed in block]
        yield pa.Table.from_pylist(entries, _STATUS)
    if errors:
        yield pa.Table.from_pylist(errors, _STATUS)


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
        yield index_table(entries, "bytes")


def _keyed(stored: dict[str, Any]) -> KeyedRecord:
    record = Record(stored["place"], stored["text"].decode(errors="surrogateescape"), stored["problem"])
    return KeyedRecord(stored["source"], stored["row"], stored["key"], record)
