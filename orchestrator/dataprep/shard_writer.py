"""Sorts examples into shards by way of the disk, so that no process holds more than a few dozen megabytes.

Ray Data's own shuffles keep all rows in the object store, and the memory of its tasks grows with the data.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.dataprep.cache import Prepared
from orchestrator.dataprep.split import Layout
from orchestrator.dataprep.subsample import Flags, Numbers
from workers.data.shards import SCHEMA, SHARD_ROWS, Split, read_table, shard_name, to_row
from workers.data.shards.blocks import blocks_of
from workers.errors import RunError
from workers.storage import Folder, opened

PILE_BYTES = 2**25  # the most that a task gathers
_GROUPS_IN_A_PILE = 64


@dataclass(frozen=True)
class ShardRange:
    """Neighbouring shards, which one task writes."""

    held_out: bool
    first: int
    count: int


def write_pile(folder: Folder, name: str, examples: pa.Table) -> None:
    """In the order of their keys, so that a range of keys is in a few row groups."""
    buffer, rows = pa.BufferOutputStream(), -(-len(examples) // _GROUPS_IN_A_PILE)
    pq.write_table(examples.sort_by("key"), buffer, rows, compression="zstd", write_statistics=["key"])
    folder.write(name, buffer.getvalue().to_pybytes())


def stretches(layout: Layout, row_bytes: float) -> list[ShardRange]:
    size = max(1, int(PILE_BYTES / (row_bytes * SHARD_ROWS)))
    return [
        ShardRange(held_out, first, min(size, len(ends) - first))
        for held_out, ends in ((False, layout.train_ends), (True, layout.eval_ends))
        for first in range(0, len(ends), size)
    ]


def write_shards(
    piles: Folder, layout: Layout, from_eval_file: Flags, prepared: Prepared, stretch: ShardRange
) -> None:
    ends = layout.eval_ends if stretch.held_out else layout.train_ends
    after, last = ends[stretch.first - 1] if stretch.first else -1, ends[stretch.first + stretch.count - 1]
    parts = []
    for name in piles.names():
        found = _rows_near(piles, name, after, last)
        keys, groups, source = (found[column].to_numpy() for column in ("key", "group", "source"))
        side = layout.is_held_out(groups, from_eval_file[source]) == stretch.held_out
        parts.append(found.filter(side & layout.sample.has(source, keys) & (keys > after) & (keys <= last)))
    table = pa.concat_tables(parts).sort_by("key")
    split = prepared.eval if stretch.held_out else prepared.train
    expected = min(stretch.count * SHARD_ROWS, split.rows - stretch.first * SHARD_ROWS)
    if len(table) != expected:
        raise RunError(f"Files in {piles.path} were removed while the data was prepared. Run it again.")
    for index in range(stretch.count):
        split.write(stretch.first + index, table.slice(index * SHARD_ROWS, SHARD_ROWS))


def _rows_near(piles: Folder, name: str, after: int, last: int) -> pa.Table:
    with opened(piles.file(name)) as stream:
        file = pq.ParquetFile(stream, pre_buffer=False)
        column = file.schema.names.index("key")
        ranges = [
            file.metadata.row_group(group).column(column).statistics for group in range(file.num_row_groups)
        ]
        wanted = [group for group, keys in enumerate(ranges) if keys.max > after and keys.min <= last]
        return file.read_row_groups(wanted, use_threads=False)


@dataclass(frozen=True)
class Span:
    """The tokens of one shard of blocks."""

    documents: Split
    cuts: dict[int, slice]  # what it takes from each of their shards
    blocks: Split
    shard: int
    length: int


def spans(documents: Split, sizes: Numbers, blocks: Split, length: int) -> list[Span]:
    """`sizes` has the tokens of each document, in their order."""
    edges = np.concatenate([[0], np.cumsum(sizes)])
    edges, stride, found = np.append(edges[:-1:SHARD_ROWS], edges[-1]), SHARD_ROWS * (length - 1), []
    for shard in range(-(-blocks.rows // SHARD_ROWS)):
        start, end = shard * stride, min((shard + 1) * stride + 1, int(edges[-1]))
        touched = range(np.searchsorted(edges, start, "right") - 1, np.searchsorted(edges, end))
        cuts = {at: slice(max(0, start - int(edges[at])), end - int(edges[at])) for at in touched}
        found.append(Span(documents, cuts, blocks, shard, length))
    return found


def write_blocks(span: Span) -> None:
    pieces = (
        read_table(span.documents.folder, shard_name(shard))["tokens"]
        .combine_chunks()
        .flatten()
        .to_numpy()[cut]
        for shard, cut in span.cuts.items()
    )
    rows = [to_row(block) for block in blocks_of(pieces, span.length)]
    span.blocks.write(span.shard, pa.Table.from_pylist(rows, SCHEMA))
