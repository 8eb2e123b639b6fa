"""Streams data files as records. No reader guesses a type or holds a whole file."""

import lzma
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import PurePosixPath

from workers.data.readers.delimited import read_delimited
from workers.data.readers.json_rows import read_json
from workers.data.readers.paragraphs import read_paragraphs
from workers.data.readers.parquet import read_parquet
from workers.data.readers.record import ReaderOptions, Record
from workers.data.readers.text import COMPRESSIONS, read_text, without_compression
from workers.data.readers.workbook import read_workbook
from workers.errors import InputError, first_line

__all__ = ["COMPRESSIONS", "READERS", "TABLES", "ReaderOptions", "Record", "kind_of", "read"]

READERS: dict[str, Callable[[str, ReaderOptions], Iterator[Record]]] = {
    **dict.fromkeys((".csv", ".tsv"), partial(read_text, read_delimited)),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), partial(read_text, read_json)),
    ".txt": partial(read_text, read_paragraphs),
    ".parquet": read_parquet,
    ".xlsx": read_workbook,
}
TABLES = (".csv", ".tsv", ".xlsx")  # whose rows all have the header's columns
_COMPRESSED_ALREADY = (".parquet", ".xlsx")


def kind_of(path: str) -> str | None:
    """Returns the file's key in `READERS`, if it has one."""
    kind = PurePosixPath(without_compression(path)).suffix
    is_compressed_twice = kind in _COMPRESSED_ALREADY and path.lower().endswith(COMPRESSIONS)
    return kind if kind in READERS and not is_compressed_twice else None


def read(path: str, options: ReaderOptions | None = None) -> Iterator[Record]:
    try:
        yield from READERS[kind_of(path) or ""](path, options or ReaderOptions())
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{path} cannot be read ({first_line(error)}). Check the file.") from None
