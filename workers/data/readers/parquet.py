"""Parquet, a few rows at a time."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from workers import limits
from workers.data.readers.record import (
    Cells,
    ReaderOptions,
    Record,
    bytes_as_text,
    drop_null_tool_keys,
    too_large,
)
from workers.data.readers.signatures import PARQUET, START_BYTES, check_signature
from workers.data.readers.written_numbers import WrittenFloat, to_json
from workers.errors import InputError, first_line
from workers.storage import is_remote, opened

_MAX_BATCH_ROWS = 256
_READ_BYTES = 1 << 20
_BYTES_OF_A_CHARACTER = 4  # at most


def read_parquet(path: str, options: ReaderOptions) -> Iterator[Record]:
    try:
        for number, (row, cells) in enumerate(_rows(path, options.keeps_cells), 1):
            if len(text := to_json(drop_null_tool_keys(row), _as_text)) > limits.ROW_CHARACTERS:
                raise too_large(f"{path} row {number}")
            yield Record(f"row {number}", text, cells=cells)
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not readable Parquet ({first_line(error)}). Export it again.") from None


def read_batches(path: str) -> Iterator[pa.RecordBatch]:
    with opened(path) as raw:
        check_signature(path, raw.read(START_BYTES), PARQUET)
        # Arrow keeps all that it has read ahead, which only pays where each read is a request.
        file = pq.ParquetFile(raw, pre_buffer=is_remote(path), buffer_size=_READ_BYTES)
        names = file.schema_arrow.names
        if twice := [name for name in names if names.count(name) > 1]:
            raise InputError(f'{path}: two columns are named "{twice[0]}". Rename one.')
        yield from file.iter_batches(batch_size=_rows_at_once(path, file.metadata))


def _rows(path: str, keeps_cells: bool) -> Iterator[tuple[dict[str, Any], Cells | None]]:
    features = None
    for batch in read_batches(path):
        features = _features(batch.schema) if features is None else features
        columns = {name: _values(batch[name], features.get(name)) for name in batch.schema.names}
        stored = {name: _stored(batch[name], None) for name in columns if keeps_cells}
        for row in range(len(batch)):
            cells = Cells({name: values[row] for name, values in stored.items()}) if keeps_cells else None
            yield {name: values[row] for name, values in columns.items()}, cells


def _rows_at_once(path: str, metadata: pq.FileMetaData) -> int:
    """Sizes a batch by the decompressed sizes that the file declares, and refuses huge rows unread."""
    largest, first = 1, 1
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        largest = max(largest, group.total_byte_size // max(1, group.num_rows))
        if largest > _BYTES_OF_A_CHARACTER * limits.ROW_CHARACTERS:
            raise too_large(f"{path} row {first} or later" if group.num_rows > 1 else f"{path} row {first}")
        first += group.num_rows
    return max(1, min(_MAX_BATCH_ROWS, limits.ROW_CHARACTERS // largest))


def _features(schema: pa.Schema) -> dict[str, Any]:
    """Returns the `datasets` library's description of each column that has class labels in it."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        return {name: feature for name, feature in features.items() if "ClassLabel" in json.dumps(feature)}
    except (KeyError, TypeError, ValueError, AttributeError):  # another program wrote the file
        return {}


def _values(column: pa.Array, feature: Any) -> list[Any]:
    if pa.types.is_float32(column.type):
        # Arrow spells a float32 as it was written, where Python would add digits.
        return [None if text == "nan" else text for text in column.cast(pa.string()).to_pylist()]
    return _stored(column, feature)


def _stored(column: pa.Array, feature: Any) -> list[Any]:
    try:
        values = list(column.to_pylist())
    except OverflowError:  # a date that Python has no room for, such as a database's "infinity"
        return list(column.cast(pa.string()).to_pylist())
    if feature or re.search("float|decimal", str(column.type)):  # a float64 is a "double"
        return [_as_written(value, column.type, feature) for value in values]
    return values


def _as_written(value: Any, kind: pa.DataType, feature: Any) -> Any:
    """Gives class labels their names, and short floats and decimals their own digits, at any depth."""
    if isinstance(feature, list):
        feature = feature[0]
    feature = feature if isinstance(feature, dict) else {}
    if feature.get("_type") in ("List", "LargeList", "Sequence"):
        return _as_written(value, kind, feature.get("feature"))
    match value:
        case list() if not pa.types.is_map(kind) and hasattr(kind, "value_type"):
            return [_as_written(item, kind.value_type, feature) for item in value]
        case dict() if pa.types.is_struct(kind):
            return {key: _as_written(item, kind[key].type, feature.get(key)) for key, item in value.items()}
        case int() if feature.get("_type") == "ClassLabel" and (names := feature.get("names")):
            return names[value] if 0 <= value < len(names) else None  # -1 marks a row with no label
        case float() if pa.types.is_float16(kind):
            return float(str(np.float16(value)))
        case float() if pa.types.is_float32(kind):
            return float(str(np.float32(value)))
        case Decimal():
            return WrittenFloat(f"{value:f}")
    return value


def _as_text(value: Any) -> str:
    return bytes_as_text(value) if isinstance(value, bytes) else str(value)
