"""Parquet, a few rows at a time."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from workers import limits
from workers.data.readers.record import ReaderOptions, Record, bytes_as_text, drop_null_tool_keys, too_large
from workers.errors import InputError, first_line
from workers.storage import opened

_MAX_BATCH_ROWS = 256
_BYTES_OF_A_CHARACTER = 4  # at most


def read_parquet(path: str, options: ReaderOptions) -> Iterator[Record]:
    to_json = partial(json.dumps, default=_as_text)
    try:
        with opened(path) as raw, pq.ParquetFile(raw) as file:
            number, limit = 0, limits.ROW_CHARACTERS
            for batch in file.iter_batches(batch_size=_rows_at_once(path, file.metadata)):
                names, columns = batch.schema.names, [_values(column) for column in batch.columns]
                for cells in zip(*columns, strict=True):
                    number += 1
                    row = drop_null_tool_keys(dict(zip(names, cells, strict=True)))
                    if len(text := to_json(row)) > limit and len(to_json(row, ensure_ascii=False)) > limit:
                        raise too_large(f"{path} row {number}")
                    yield Record(f"row {number}", text)
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not readable Parquet ({first_line(error)}). Export it again.") from None


def _rows_at_once(path: str, metadata: pq.FileMetaData) -> int:
    """Sizes a batch by the decompressed sizes that the file declares, and refuses huge rows unread."""
    largest, first = 1, 1
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        largest = max(largest, group.total_byte_size // max(1, group.num_rows))
        if largest > _BYTES_OF_A_CHARACTER * limits.ROW_CHARACTERS:
            raise too_large(f"{path} row {first} or later" if group.num_rows > 1 else f"{path} row {first}")
        first += group.num_rows
    return max(1, min(_MAX_BATCH_ROWS, limits.ROW_CHARACTERS // largest))


def _values(column: pa.Array) -> list[Any]:
    if not pa.types.is_float32(column.type):
        try:
            return list(column.to_pylist())
        except OverflowError:  # a date that Python has no room for, such as a database's "infinity"
            return list(column.cast(pa.string()).to_pylist())
    # Arrow spells a float32 as it was written, where Python would add digits.
    return [None if text == "nan" else text for text in column.cast(pa.string()).to_pylist()]


def _as_text(value: Any) -> str:
    return bytes_as_text(value) if isinstance(value, bytes) else str(value)
