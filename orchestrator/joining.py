"""From shards of documents to shards of pretraining's blocks. Each is written by a task of its own."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from orchestrator.sampling import Numbers
from workers.data.blocks import blocks_of
from workers.data.shards import SCHEMA, SHARD_ROWS, Split, read_table, shard_name, to_row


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
