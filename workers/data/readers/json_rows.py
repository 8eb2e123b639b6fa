"""JSON Lines, an array of rows, or rows one after another. The contents decide, whatever the file's name."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice

from workers import limits
from workers.data.example import BadRow
from workers.data.readers.record import TOO_DEEP, ReaderOptions, Record, too_large
from workers.data.readers.text import TextFile, without_compression
from workers.errors import InputError

_NOT_SPACE = re.compile(r"\S|\Z")
_DECODER = json.JSONDecoder()
_SAMPLE_LINES = 20
_WRAPPERS = ("data", "rows", "records", "examples", "instances", "items", "train")


def read_json(text: TextFile, options: ReaderOptions) -> Iterator[Record]:
    records = _lines(text) if _has_a_row_per_line(text) else _values(text)
    start = list(islice(records, 1))
    if start and text.start.lstrip().startswith("{") and _is_like_a_table(start[0]):
        start += islice(records, 1)
        if len(start) == 1:
            fix = 'Write an array of objects, as pandas does with to_json(orient="records")'
            raise InputError(f"{text.path} has all its rows inside one object. {fix}.")
    return chain(start, records)


def _is_like_a_table(record: Record) -> bool:
    """Tells whether it has a list or an object for each column, or rows under a key such as "data"."""
    try:
        row = record.parse()
    except BadRow:
        return False
    if any(isinstance(row.get(key), list) and len(row[key]) > 1 for key in _WRAPPERS):
        return True
    columns = [[*cell.values()] if isinstance(cell, dict) else cell for cell in row.values()]
    if not all(isinstance(column, list) and len(column) == len(columns[0]) > 1 for column in columns):
        return False
    return any(not isinstance(column[0], dict) for column in columns)  # which would be a chat's message


def _has_a_row_per_line(text: TextFile) -> bool:
    """Tells whether the file can be read by lines, so that one bad row can be skipped."""
    lines = [line.strip() for line in text.first_lines(_SAMPLE_LINES) if line.strip()]
    whole = [_is_whole(line) for line in lines]
    if len(lines) > 1 and whole[0] and 2 * sum(whole) > len(lines):
        return True
    named_so = not without_compression(text.path).endswith(".json")
    return named_so and not (lines and (lines[0] == "{" or lines[0].startswith("[")))


def _is_whole(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def _lines(text: TextFile) -> Iterator[Record]:
    for line in text.lines():
        if (line := line.removeprefix("\ufeff")).strip():  # each of several joined files may have had one
            yield Record(f"line {text.line}", line)
            text.end_row()
        text.line += 1


class _Cursor:
    """Walks a JSON file a value at a time."""

    def __init__(self, text: TextFile) -> None:
        self._text, self._chunks, self._buffer, self._at = text, text.chunks(), "", 0

    def peek(self) -> str:
        """Returns the next character that is not white space, or nothing at the end of the file."""
        while True:
            self.take(_NOT_SPACE.search(self._buffer, self._at).start() - self._at)  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def take(self, length: int) -> str:
        taken = self._buffer[self._at : self._at + length]
        self._at += length
        self._text.line += taken.count("\n")
        return taken

    def take_row(self) -> Record:
        self.peek()
        while True:
            try:
                length = _DECODER.raw_decode(self._buffer, self._at)[1] - self._at
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if not (cut_short and self._read_more()):
                    self.take(error.pos - self._at)
                    raise ValueError(error.msg) from None
            else:
                self._check_size(length)
                if self._at + length < len(self._buffer) or not self._read_more():
                    return Record(f"line {self._text.line}", self.take(length))

    def _read_more(self) -> bool:
        """Doubles the buffer, since a long row is parsed from its start each time."""
        pieces, length = [self._buffer[self._at :]], len(self._buffer) - self._at
        self._check_size(length)
        enough = min(2 * length, limits.ROW_CHARACTERS)
        for more in self._chunks:
            pieces.append(more)
            if (length := length + len(more)) >= enough:
                break
        if len(pieces) > 1:
            self._buffer, self._at = "".join(pieces), 0
        return len(pieces) > 1

    def _check_size(self, length: int) -> None:
        if length > limits.ROW_CHARACTERS:
            raise too_large(f"{self._text.path} line {self._text.line}")


def _values(text: TextFile) -> Iterator[Record]:
    cursor = _Cursor(text)
    try:
        while start := cursor.peek():
            yield from _array(cursor) if start == "[" else [cursor.take_row()]
    except RecursionError:
        raise InputError(f"{text.path} line {text.line}: a row is {TOO_DEEP}. Flatten it.") from None
    except ValueError as error:
        cause = f"not valid JSON ({error})"
        raise InputError(f"{text.path} line {text.line}: {cause}. Write an array of objects.") from None


def _array(cursor: _Cursor) -> Iterator[Record]:
    cursor.take(1)
    while cursor.peek() != "]":
        yield cursor.take_row()
        if cursor.peek() not in (",", "]"):
            raise ValueError("Expecting ',' or ']'")
        cursor.take(1 if cursor.peek() == "," else 0)
    cursor.take(1)
