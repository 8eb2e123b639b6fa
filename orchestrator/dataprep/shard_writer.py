"""Sorts examples into shards by way of the disk, so that no process holds more than a few dozen megabytes.

Ray Data's own shuffles keep all rows in the object store, and the memory of its tasks grows with the data.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.dataprep.split import Layout
from orchestrator.dataprep.subsample import Numbers
from workers.data.shards import SCHEMA, SHARD_ROWS, Split, read_table, shard_name, to_row
from workers.data.shards.blocks import blocks_of
from workers.errors import RunError
from workers.storage import Folder, opened

SPILL_BYTES = 2**25  # the most that a task gathers in memory
_ROW_GROUPS = 64  # in a spill file

ShardRange = tuple[Split, bool, range]  # a split, whether it is held out, and the shards that one task writes


def write_spill(folder: Folder, name: str, examples: pa.Table) -> None:
    """Writes examples sorted by key, so that a range of keys is in a few row groups."""
    buffer, rows = pa.BufferOutputStream(), -(-len(examples) // _ROW_GROUPS)
    pq.write_table(examples.sort_by("key"), buffer, rows, compression="zstd", write_statistics=["key"])
    folder.write(name, buffer.getvalue().to_pybytes())


def shard_ranges(train: Split, evaluated: Split, row_bytes: float) -> list[ShardRange]:
    size = max(1, int(SPILL_BYTES / (row_bytes * SHARD_ROWS)))
    return [
        (split, split is evaluated, split.shards[first : first + size])
        for split in (train, evaluated)
        for first in split.shards[::size]
    ]


def write_shards(spills: Folder, layout: Layout, task: ShardRange) -> None:
    """Merges the range's examples from all spill files, and writes its shards."""
    split, held_out, shards = task
    ends = layout.eval_ends if held_out else layout.train_ends
    after, last = ends[shards[0] - 1] if shards[0] else -1, ends[shards[-1]]
    parts = []
    for name in spills.names():
        found = _read_row_groups(spills, name, after, last)
        keys, source = found["key"].to_numpy(), found["source"].to_numpy()
        in_split = layout.is_held_out(keys) == held_out
        in_range = (keys > after) & (keys <= last)
        parts.append(found.filter(in_split & in_range & layout.sample.has(source, keys)))
    table = pa.concat_tables(parts).sort_by("key")
    if len(table) != min(len(shards) * SHARD_ROWS, split.rows - shards[0] * SHARD_ROWS):
        raise RunError(f"Files in {spills.path} were removed while the data was prepared. Run it again.")
    for index, shard in enumerate(shards):
        split.write(shard, table.slice(index * SHARD_ROWS, SHARD_ROWS))


def _read_row_groups(spills: Folder, name: str, after: int, last: int) -> pa.Table:
    """Reads the row groups that may have a key in (after, last]."""
    with opened(spills.file(name)) as stream:
        file = pq.ParquetFile(stream, pre_buffer=False)
        column, groups = file.schema.names.index("key"), range(file.num_row_groups)
        ranges = [file.metadata.row_group(group).column(column).statistics for group in groups]
        wanted = [group for group, keys in enumerate(ranges) if keys.max > after and keys.min <= last]
        return file.read_row_groups(wanted, use_threads=False)


def block_tasks(documents: Split, sizes: Numbers, blocks: Split, length: int) -> list[Callable[[], None]]:
    """Returns a task for each shard of pretraining blocks. `sizes` has each document's tokens, in order."""
    offsets = np.concatenate([[0], np.cumsum(sizes)])
    edges = np.append(offsets[:-1:SHARD_ROWS], offsets[-1])  # where each shard of documents starts
    stride = SHARD_ROWS * (length - 1)
    tasks: list[Callable[[], None]] = []
    for shard in blocks.shards:
        start, end = shard * stride, min((shard + 1) * stride + 1, int(edges[-1]))
        touched = range(np.searchsorted(edges, start, "right") - 1, np.searchsorted(edges, end))
        slices = {at: slice(max(0, start - int(edges[at])), end - int(edges[at])) for at in touched}
        tasks.append(partial(_write_blocks, documents, slices, blocks, shard, length))
    return tasks


def _write_blocks(documents: Split, slices: dict[int, slice], blocks: Split, shard: int, length: int) -> None:
    """Writes a shard of blocks. `slices` has the tokens that it takes from each shard of documents."""
    columns = (read_table(documents.folder, shard_name(at))["tokens"].combine_chunks() for at in slices)
    pieces = (ids.flatten().to_numpy()[part] for ids, part in zip(columns, slices.values(), strict=True))
    blocks.write(shard, pa.Table.from_pylist([to_row(block) for block in blocks_of(pieces, length)], SCHEMA))
