"""Examples in Parquet shards, read back by position.

A shard has a row per example. Its `tokens` and `weights` columns hold the sequences back to back,
and `lengths` is the index of where each ends. Likewise, `media` names their images, and `image_counts`
says how many each has. The images are files in a folder beside the splits.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from workers.data.example import Example, ImageFile, TokenSequence
from workers.errors import StoreError
from workers.storage import Folder

SHARD_ROWS = 1024  # also the block size of an epoch's order, so a change alters every run

_COLUMNS = {
    "tokens": pa.list_(pa.int32()),
    "weights": pa.list_(pa.float32()),
    "lengths": pa.list_(pa.int32()),
    "reply_starts": pa.list_(pa.int32()),
    "prompt": pa.string(),
    "reply": pa.string(),
    "media": pa.list_(pa.string()),
    "image_counts": pa.list_(pa.int32()),
    "columns": pa.string(),
    "origin": pa.string(),
    "earlier_messages": pa.string(),
}
SCHEMA = pa.schema(_COLUMNS)
_TEXTS = ("prompt", "reply", "origin", "earlier_messages")


def read_table(folder: Folder, name: str) -> pa.Table:
    """Reads on this thread: an Arrow thread that holds Python's bytes at exit would abort the process."""
    content = pa.BufferReader(folder.read(name))
    try:
        return pq.ParquetFile(content, pre_buffer=False).read(use_threads=False)
    except (pa.ArrowInvalid, OSError) as error:
        fix = "If this lasts, delete it, and run the same command"
        raise StoreError(f"{folder.file(name)} is damaged. {fix}.") from error


def write_table(folder: Folder, name: str, table: pa.Table) -> None:
    """Writes without dictionaries, whose bit-packing would hide shared prefixes from the compressor."""
    buffer = pa.BufferOutputStream()
    pq.write_table(table, buffer, compression="zstd", use_dictionary=False)
    folder.write(name, buffer.getvalue().to_pybytes())


def to_row(example: Example) -> dict[str, Any]:
    return {
        "tokens": np.concatenate([sequence.ids for sequence in example.sequences]),
        "weights": np.concatenate([sequence.weights for sequence in example.sequences]),
        "lengths": [len(sequence) for sequence in example.sequences],
        "reply_starts": [sequence.reply_start for sequence in example.sequences],
        "prompt": example.prompt,
        "reply": example.reply,
        "media": [image.name for sequence in example.sequences for image in sequence.images],
        "image_counts": [len(sequence.images) for sequence in example.sequences],
        "columns": json.dumps(example.columns),
        "origin": example.origin,
        "earlier_messages": example.earlier_messages,
    }


def _from_row(shard: pa.Table, index: int, images: Folder) -> Example:
    row = {name: shard[name][index] for name in shard.column_names}
    ends = np.cumsum(row["lengths"].as_py())[:-1]
    ids, weights = (np.split(row[name].values.to_numpy(), ends) for name in ("tokens", "weights"))
    sequences = tuple(map(TokenSequence, ids, weights, row["reply_starts"].as_py()))
    if names := row["media"].as_py():
        files, counts = (ImageFile(name, images) for name in names), row["image_counts"].as_py()
        pairs = zip(sequences, counts, strict=True)
        sequences = tuple(replace(sequence, images=tuple(islice(files, count))) for sequence, count in pairs)
    texts = {name: row[name].as_py() for name in _TEXTS if name in row}  # format 1 has no earlier messages
    return Example(sequences, columns=json.loads(row["columns"].as_py()), **texts)


@dataclass(frozen=True)
class Split:
    """The training or the held-out examples. Every shard but the last is full."""

    folder: Folder
    rows: int

    @property
    def shards(self) -> range:
        return range(-(-self.rows // SHARD_ROWS))

    def write(self, shard: int, table: pa.Table) -> None:
        write_table(self.folder, shard_name(shard), table.select(SCHEMA.names).cast(SCHEMA))

    def is_whole(self) -> bool:
        return set(map(shard_name, self.shards)) <= set(self.folder.names())


def write_split(folder: Folder, examples: Iterable[Example]) -> Split:
    """Writes examples that are already in order, with one shard in memory at a time."""
    split, images = Split(folder, 0), images_folder(folder.parent)
    rows = (to_row(example.map_images(lambda image: image.saved_in(images))) for example in examples)
    while shard := list(islice(rows, SHARD_ROWS)):
        split.write(len(split.shards), pa.Table.from_pylist(shard, SCHEMA))
        split = Split(folder, split.rows + len(shard))
    return split


def images_folder(prepared: Folder) -> Folder:
    return prepared / "images"


def shard_name(shard: int) -> str:
    return f"{shard:06d}.parquet"


class SplitReader:
    """Holds two shards at most, which is enough for a step that crosses from one to the next."""

    def __init__(self, split: Split) -> None:
        self.rows, self._images = split.rows, images_folder(split.folder.parent)
        self._shard = lru_cache(maxsize=2)(lambda shard: read_table(split.folder, shard_name(shard)))

    def take(self, positions: Iterable[int]) -> list[Example]:
        return [_from_row(self._shard(p // SHARD_ROWS), p % SHARD_ROWS, self._images) for p in positions]
