"""A text file, compressed or not, in chunks or in lines. No row may take more than its limit."""

import gzip
import io
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain

from workers import limits
from workers.data.readers.record import ReaderOptions, Record, too_large
from workers.storage import opened
from workers.storage.encodings import decoded

_READ_BYTES = 1 << 20  # to an object store, each read is a request
_START_CHARACTERS = 1 << 16
_GZIP = b"\x1f\x8b"


class TextFile:
    def __init__(self, path: str, chunks: Iterator[str]) -> None:
        self.path = path
        self.line = 1  # where the row that is being read starts; its reader keeps this up
        self.row_characters = 0  # characters read since the last row ended
        self.start = ""  # enough to tell how the file is laid out
        while len(self.start) < _START_CHARACTERS and (chunk := next(chunks, None)) is not None:
            self.start += chunk
        self._chunks = chunks

    def first_lines(self, count: int) -> list[str]:
        """Returns the first lines that are whole in `start`."""
        lines = io.StringIO(self.start, newline="").readlines()
        is_last_partial = len(self.start) >= _START_CHARACTERS and len(lines) > 1
        return (lines[:-1] if is_last_partial else lines)[:count]

    def chunks(self) -> Iterator[str]:
        for chunk in chain([self.start], self._chunks):
            if self.row_characters > limits.ROW_CHARACTERS:
                raise too_large(f"{self.path} line {self.line}")
            self.row_characters += len(chunk)
            yield chunk

    def lines(self) -> Iterator[str]:
        """Yields each line with its end: LF, CRLF or CR."""
        last = ""
        for chunk in self.chunks():
            *whole, last = io.StringIO(last + chunk, newline="").readlines() or [""]
            yield from whole
        if last:
            yield last


def read_text(
    parse: Callable[[TextFile, ReaderOptions], Iterator[Record]], path: str, options: ReaderOptions
) -> Iterator[Record]:
    with opened(path) as raw:
        is_gzip = raw.read(2) == _GZIP
        raw.seek(0)
        stream = gzip.GzipFile(fileobj=io.BufferedReader(raw, _READ_BYTES)) if is_gzip else raw
        text = TextFile(path, decoded(path, iter(partial(stream.read, _READ_BYTES), b""), options.note))
        for record in parse(text, options):
            text.row_characters = 0
            yield record
