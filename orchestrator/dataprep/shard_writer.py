"""Sorts examples into shards by way of the disk, so that no process holds more than a few dozen megabytes.

Ray Data's own shuffles keep all rows in the object store, and the memory of its tasks grows with the data.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.dataprep.split import Layout
from orchestrator.dataprep.subsample import Flags, Numbers
from workers.data.shards import SCHEMA, SHARD_ROWS, Split, read_table, shard_name, to_row
from workers.data.shards.blocks import blocks_of
from workers.errors import RunError
from workers.storage import Folder, opened

SPILL_BYTES = 2**25  # the most that a task gathers in memory
_ROW_GROUPS = 64  # in a spill file


@dataclass(frozen=True)
class ShardRange:
    """Neighbouring shards of a split, which one task writes."""

    split: Split
    held_out: bool
    shards: range


def write_spill(folder: Folder, name: str, examples: pa.Table) -> None:
    """Writes examples sorted by key, so that a range of keys is in a few row groups."""
    buffer, rows = pa.BufferOutputStream(), -(-len(examples) // _ROW_GROUPS)
    pq.write_table(examples.sort_by("key"), buffer, rows, compression="zstd", write_statistics=["key"])
    folder.write(name, buffer.getvalue().to_pybytes())


def shard_ranges(train: Split, evaluated: Split, row_bytes: float) -> list[ShardRange]:
    size = max(1, int(SPILL_BYTES / (row_bytes * SHARD_ROWS)))
    return [
        ShardRange(split, split is evaluated, split.shards[first : first + size])
        for split in (train, evaluated)
        for first in split.shards[::size]
    ]


def write_shards(spills: Folder, layout: Layout, from_eval_file: Flags, task: ShardRange) -> None:
    """Merges the range's examples from all spill files, and writes its shards."""
    ends, shards = layout.eval_ends if task.held_out else layout.train_ends, task.shards
    after, last = ends[shards[0] - 1] if shards[0] else -1, ends[shards[-1]]
    parts = []
    for name in spills.names():
        found = _read_row_groups(spills, name, after, last)
        keys, groups, source = (found[column].to_numpy() for column in ("key", "group", "source"))
        in_split = layout.is_held_out(groups, from_eval_file[source]) == task.held_out
        parts.append(
            found.filter(in_split & layout.sample.has(source, keys) & (keys > after) & (keys <= last))
        )
    table = pa.concat_tables(parts).sort_by("key")
    if len(table) != min(len(shards) * SHARD_ROWS, task.split.rows - shards[0] * SHARD_ROWS):
        raise RunError(f"Files in {spills.path} were removed while the data was prepared. Run it again.")
    for index, shard in enumerate(shards):
        task.split.write(shard, table.slice(index * SHARD_ROWS, SHARD_ROWS))


def _read_row_groups(spills: Folder, name: str, after: int, last: int) -> pa.Table:
    """Reads the row groups that may have a key in (after, last]."""
    with opened(spills.file(name)) as stream:
        file = pq.ParquetFile(stream, pre_buffer=False)
        column, groups = file.schema.names.index("key"), range(file.num_row_groups)
        ranges = [file.metadata.row_group(group).column(column).statistics for group in groups]
        wanted = [group for group, keys in enumerate(ranges) if keys.max > after and keys.min <= last]
        return file.read_row_groups(wanted, use_threads=False)


@dataclass(frozen=True)
class BlockSpan:
    """The tokens of one shard of pretraining blocks."""

    documents: Split
    slices: dict[int, slice]  # the tokens that it takes from each shard of documents
    blocks: Split
    shard: int
    length: int


def block_spans(documents: Split, sizes: Numbers, blocks: Split, length: int) -> list[BlockSpan]:
    """Plans each shard of blocks. `sizes` has the tokens of each document, in training order."""
    offsets = np.concatenate([[0], np.cumsum(sizes)])
    edges = np.append(offsets[:-1:SHARD_ROWS], offsets[-1])  # where each shard of documents starts
    stride, spans = SHARD_ROWS * (length - 1), []
    for shard in blocks.shards:
        start, end = shard * stride, min((shard + 1) * stride + 1, int(edges[-1]))
        touched = range(np.searchsorted(edges, start, "right") - 1, np.searchsorted(edges, end))
        slices = {at: slice(max(0, start - int(edges[at])), end - int(edges[at])) for at in touched}
        spans.append(BlockSpan(documents, slices, blocks, shard, length))
    return spans


def write_blocks(span: BlockSpan) -> None:
    def tokens(shard: int) -> pa.Array:
        return read_table(span.documents.folder, shard_name(shard))["tokens"].combine_chunks().flatten()

    pieces = (tokens(shard).to_numpy()[wanted] for shard, wanted in span.slices.items())
    rows = [to_row(block) for block in blocks_of(pieces, span.length)]
    span.blocks.write(span.shard, pa.Table.from_pylist(rows, SCHEMA))
