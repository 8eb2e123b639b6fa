"""A text file, compressed or not, in chunks or in lines. No row may take more than its limit."""

import bz2
import gzip
import io
import lzma
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyarrow as pa

from workers import limits
from workers.data.readers.record import ReaderOptions, Record, too_large
from workers.data.readers.signatures import check_signature
from workers.errors import InputError
from workers.storage import opened
from workers.storage.encodings import MARK_ERRORS, UNDECODABLE, has_utf8, marked_encoding, undecodable

COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
# By magic number, since a browser may unpack a download and leave its name.
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|P\*M\x18": partial(pa.CompressedInputStream, compression="zstd"),
}
_BARE_LINE_END = re.compile("(?<!\0)[\r\n](?!\0)")
_READ_BYTES = 1 << 20  # to an object store, each read is a request
_START_CHARACTERS = 1 << 16


def without_compression(path: str) -> str:
    """Returns the path in lower case, up to the ending that names its format."""
    stem, dot, ending = path.lower().rpartition(".")
    return stem if dot + ending in COMPRESSIONS else path.lower()


class TextFile:
    def __init__(self, path: str, stream: io.BufferedReader, options: ReaderOptions) -> None:
        head = stream.peek()
        check_signature(path, head)
        self.path, self.line = path, 1  # where the row that is being read starts; its reader keeps this up
        self._encoding, self._fix = _encoding(path, head, options)
        self._text = io.TextIOWrapper(stream, self._encoding, MARK_ERRORS, newline="")
        # Enough to tell how the file is laid out. A character takes up to four bytes.
        self.start = head[: 4 * _START_CHARACTERS].decode(self._encoding, "ignore")[:_START_CHARACTERS]
        # UTF-16 without a mark can pass for UTF-8, but for the NUL beside each ASCII character.
        if "\0" in self.start[:2] or ("\0" in self.start and not _BARE_LINE_END.search(self.start)):
            fix = f"If it is UTF-16, set {options.encoding_setting} to utf-16-le or utf-16-be"
            raise undecodable(path, 1, self._encoding, f"Save it as UTF-8. {fix}")
        self._row_characters = 0

    def first_lines(self, count: int) -> list[str]:
        """Returns the first lines that are whole in `start`."""
        lines = io.StringIO(self.start, newline="").readlines()
        is_last_partial = len(self.start) >= _START_CHARACTERS and len(lines) > 1
        return (lines[:-1] if is_last_partial else lines)[:count]

    def chunks(self) -> Iterator[str]:
        """Yields the text with each line end as a newline. The caller must keep to the row limit."""
        self._text.reconfigure(newline=None)
        number = 1
        while chunk := self._text.read(_READ_BYTES):
            if (at := chunk.find(UNDECODABLE)) >= 0:
                raise undecodable(self.path, number + chunk.count("\n", 0, at), self._encoding, self._fix)
            number += chunk.count("\n")
            yield chunk

    def lines(self) -> Iterator[str]:
        """Yields each line with its end: LF, CRLF or CR. They count as one row until `end_row`."""
        for number, line in enumerate(iter(partial(self._text.readline, limits.ROW_CHARACTERS + 2), ""), 1):
            if UNDECODABLE in line:
                raise undecodable(self.path, number, self._encoding, self._fix)
            if self._row_characters + len(line.rstrip("\r\n")) > limits.ROW_CHARACTERS:
                raise too_large(f"{self.path} line {self.line}")
            self._row_characters += len(line)
            yield line

    def end_row(self) -> None:
        self._row_characters = 0


def read_text(
    parse: Callable[[TextFile, ReaderOptions], Iterator[Record]], path: str, options: ReaderOptions
) -> Iterator[Record]:
    with _decompressed(path) as stream:
        try:
            yield from parse(TextFile(path, stream, options), options)
        except UnicodeError as error:  # of the whole file, as when it is said to be UTF-16 and has no mark
            fix = f"Save it as UTF-8, or correct {options.encoding_setting}"
            raise InputError(f"{path} cannot be decoded ({error}). {fix}.") from None


def _encoding(path: str, head: bytes, options: ReaderOptions) -> tuple[str, str]:
    """Returns the file's encoding, and the fix for bytes that it does not have."""
    if marked := marked_encoding(head):
        return marked, "Correct that line, or save the file again"
    if not options.encoding:
        return "utf-8", f"Save it as UTF-8, or set {options.encoding_setting} to its encoding, such as cp1252"
    with _decompressed(path) as stream:  # a job may have Unicode files beside the others
        if has_utf8(iter(partial(stream.read, _READ_BYTES), b"")):
            options.note(f"is UTF-8, so it is not read as {options.encoding}")
            return "utf-8", "Other lines are, so no encoding fits the whole file. Correct that line"
    return options.encoding, f"Save it as UTF-8, or correct {options.encoding_setting}"


@contextmanager
def _decompressed(path: str) -> Iterator[io.BufferedReader]:
    with opened(path) as raw:
        stream = io.BufferedReader(raw, _READ_BYTES)
        start = stream.peek()
        for magic, decompress in _DECOMPRESSORS.items():
            if re.match(magic, start):
                stream = io.BufferedReader(decompress(stream), _READ_BYTES)
        yield stream
