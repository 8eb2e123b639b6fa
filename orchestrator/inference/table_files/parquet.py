"""Parquet. A column gets the type that holds all of its cells unchanged, and is text if there is none."""

import io
import math
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import chain
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.inference.table_files.cells import as_text, plain
from workers.data.readers.written_numbers import WrittenFloat

GROUP_ROWS = 2048
_GROUP_BYTES = 2**24
_MISFITS = (pa.ArrowException, OverflowError, TypeError, ValueError)

Columns = list[tuple[Any, ...]]


def write_parquet(file: Path, names: Sequence[str], rows: Iterable[Sequence[Any]]) -> list[str]:
    """The last row may still change a column's type, so the rows wait on the disk until it has been seen."""
    types: list[pa.DataType | None] = [pa.null()] * len(names)
    with tempfile.TemporaryFile(dir=file.parent) as spill:
        for group in _in_groups(rows):
            columns = list(zip(*group, strict=True))
            types = [_widened(kind, cells) for kind, cells in zip(types, columns, strict=True)]
            pickle.dump(columns, spill)
        for columns in _spilled(spill):
            types = [
                kind if _holds(kind, cells) else None for kind, cells in zip(types, columns, strict=True)
            ]
        schema = pa.schema(zip(names, [kind or pa.string() for kind in types], strict=True))
        with pq.ParquetWriter(file, schema) as writer:
            for columns in _spilled(spill):
                writer.write_batch(pa.record_batch(list(map(_array, types, columns)), schema=schema))
    mixed = [f'"{name}"' for name, kind in zip(names, types, strict=True) if kind is None]
    return [f"Wrote {', '.join(mixed)} as text, since no type of Parquet holds every cell."] if mixed else []


def write_batches(file: Path, batches: Iterable[pa.RecordBatch]) -> None:
    """Writes one or more batches of the same schema, joined into row groups."""
    remaining = iter(batches)
    first = next(remaining)
    group: list[pa.RecordBatch] = []
    with pq.ParquetWriter(file, first.schema) as writer:
        for batch in chain([first], remaining):
            if sum(map(len, group)) >= GROUP_ROWS or sum(held.nbytes for held in group) >= _GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                group = []
            group.append(batch)
        writer.write_table(pa.Table.from_batches(group))


def _spilled(spill: IO[bytes]) -> Iterator[Columns]:
    end = spill.seek(0, io.SEEK_END)
    spill.seek(0)
    while spill.tell() < end:
        yield pickle.load(spill)


def _in_groups(rows: Iterable[Sequence[Any]]) -> Iterator[list[Sequence[Any]]]:
    group, size = [], 0
    for row in rows:
        group.append(row)
        size += len(repr(row))
        if len(group) == GROUP_ROWS or size >= _GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _widened(kind: pa.DataType | None, cells: Sequence[Any]) -> pa.DataType | None:
    if kind is None:
        return None
    try:
        schemas = [pa.schema({"cell": own}) for own in (kind, pa.array(map(plain, cells)).type)]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except _MISFITS:
        return None


def _holds(kind: pa.DataType | None, cells: Sequence[Any]) -> bool:
    if kind is None or "struct<>" in str(kind):  # which Arrow has, and Parquet has not
        return False
    try:
        return all(map(_is_same, map(plain, cells), _array(kind, cells).to_pylist()))
    except _MISFITS:
        return False


def _is_same(given: Any, stored: Any) -> bool:
    match given:
        case dict():
            return given.keys() == stored.keys() and all(_is_same(given[key], stored[key]) for key in given)
        case list() | tuple():
            return all(map(_is_same, given, stored))
        case WrittenFloat():  # which may have more digits than a float
            return Decimal(given.text) == Decimal(repr(stored))
        case float() if math.isnan(given):
            return True
    return bool(given == stored) and isinstance(given, bool) == isinstance(stored, bool)


def _array(kind: pa.DataType | None, cells: Sequence[Any]) -> pa.Array:
    if kind is not None:
        return pa.array(list(map(plain, cells)), kind)
    texts = [
        None if plain(cell) is None else as_text(cell).encode(errors="backslashreplace") for cell in cells
    ]
    return pa.array(texts, pa.string())
