"""Streams data files as records. No reader guesses a type or holds a whole file."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from workers.data.example import BadRow
from workers.errors import InputError, first_line
from workers.storage import opened

_JSON_CHUNK = 1 << 16
_READ_BYTES = 1 << 20  # to an object store, each read is a request
_SPACE = re.compile(r"\s*")


class WrittenFloat(float):
    """A JSON number that remembers its spelling, so that 1.10 does not become 1.1."""

    def __init__(self, text: str) -> None:
        self.text = text


@dataclass(frozen=True)
class Record:
    """A row as JSON text, so that rows of any shape travel alike and are parsed in parallel."""

    place: str  # "line 41"
    text: str
    problem: str = ""  # why the reader could not make a row of it

    def parse(self) -> dict[str, Any]:
        if self.problem:
            raise BadRow("malformed", self.problem, "Put quotes around cells that contain commas")
        try:
            row = json.loads(self.text, parse_float=WrittenFloat)
        except (ValueError, RecursionError) as error:
            cause = error.msg if isinstance(error, json.JSONDecodeError) else first_line(error)
            raise BadRow("malformed", f"not valid JSON ({cause})", "Write one object per line") from None
        if not isinstance(row, dict):
            raise BadRow("malformed", "the row is not a JSON object", 'Write it as {"column": …}')
        return row


@contextmanager
def _open(path: str, newline: str) -> Iterator[TextIO]:
    with opened(path) as raw:
        if b"\0" in raw.read(4):
            raise InputError(f"{path} is UTF-16 or is not text. Save it as UTF-8.")
        raw.seek(0)
        # Bytes that are not UTF-8 get through, to be reported with their row.
        text = io.TextIOWrapper(io.BufferedReader(raw), "utf-8-sig", "surrogateescape", newline)
        text._CHUNK_SIZE = _READ_BYTES  # type: ignore[attr-defined]
        yield text


def _read_csv(path: str) -> Iterator[Record]:
    csv.field_size_limit(2**31 - 1)
    with _open(path, newline="") as file:
        rows = csv.reader(file, strict=True)
        header: list[str] = []
        line = 1
        try:
            for cells in rows:
                place, line = f"line {line}", rows.line_num + 1
                if not any(cell.strip() for cell in cells):
                    continue
                if not header:
                    header = cells
                    if twice := [name for name in header if name and header.count(name) > 1]:
                        raise InputError(f'{path} {place}: two columns are named "{twice[0]}". Rename one.')
                elif len(cells) != len(header):
                    yield Record(place, "", f"{len(cells)} cells, but the header has {len(header)}")
                else:
                    yield Record(place, json.dumps(dict(zip(header, cells, strict=True))))
        except csv.Error as error:
            raise InputError(
                f"{path} line {line}: broken quoting ({error}). Close the quote, and double any quote "
                "inside a quoted cell."
            ) from None


def _read_json_lines(path: str) -> Iterator[Record]:
    with _open(path, newline="\n") as file:
        for line, text in enumerate(file, 1):
            if text.strip():
                yield Record(f"line {line}", text)


class _JsonCursor:
    """Walks a JSON file a value at a time."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._text, self.line = file, "", 1

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end of the file."""
        while True:
            self.take(_SPACE.match(self._text).end())  # type: ignore[union-attr]
            if self._text or not self._read_more():
                return self._text[:1]

    def take(self, length: int) -> str:
        taken, self._text = self._text[:length], self._text[length:]
        self.line += taken.count("\n")
        return taken

    def take_value(self) -> str:
        while True:
            try:
                end = json.JSONDecoder().raw_decode(self._text)[1]
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if not (cut_short and self._read_more()):
                    self.line += error.lineno - 1
                    raise ValueError(error.msg) from None
            else:
                if end < len(self._text) or not self._read_more():
                    return self.take(end)

    def _read_more(self) -> bool:
        more = self._file.read(max(_JSON_CHUNK, len(self._text)))
        self._text += more
        return bool(more)


def _json_array(cursor: _JsonCursor) -> Iterator[Record]:
    cursor.take(1)
    more = cursor.peek() != "]"
    while more:
        cursor.peek()
        yield Record(f"line {cursor.line}", cursor.take_value())
        if cursor.peek() not in (",", "]"):
            raise ValueError("Expecting ',' or ']'")
        if more := cursor.peek() == ",":
            cursor.take(1)
    cursor.take(1)


def _read_json(path: str) -> Iterator[Record]:
    """An array of rows, or rows one after another."""
    with _open(path, newline="\n") as file:
        cursor = _JsonCursor(file)
        try:
            while start := cursor.peek():
                if start == "[":
                    yield from _json_array(cursor)
                else:
                    yield Record(f"line {cursor.line}", cursor.take_value())
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{path} line {cursor.line}: not valid JSON ({error}). Write an array of objects."
            ) from None


def _read_parquet(path: str) -> Iterator[Record]:
    try:
        with opened(path) as raw, pq.ParquetFile(raw) as file:
            number = 0
            for batch in file.iter_batches(batch_size=256):
                names, columns = batch.schema.names, [_values(column) for column in batch.columns]
                for cells in zip(*columns, strict=True):
                    number += 1
                    row = dict(zip(names, cells, strict=True))
                    yield Record(f"row {number}", json.dumps(row, default=_as_text))
    except pa.ArrowException as error:
        raise InputError(f"{path} is not readable Parquet ({first_line(error)}). Export it again.") from None


def _values(column: pa.Array) -> list[Any]:
    # Arrow spells a float32 as it was written, where Python would add digits.
    return list((column.cast(pa.string()) if pa.types.is_float32(column.type) else column).to_pylist())


def _as_text(value: Any) -> str:
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


READERS: dict[str, Callable[[str], Iterator[Record]]] = {
    ".csv": _read_csv,
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
    ".json": _read_json,
    ".parquet": _read_parquet,
}


def read(path: str) -> Iterator[Record]:
    try:
        yield from READERS[Path(path).suffix.lower()](path)
    except OSError as error:
        raise InputError(f"{path} cannot be read ({first_line(error)}). Check the file.") from None
