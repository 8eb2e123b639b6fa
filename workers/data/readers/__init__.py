"""Streams data files as records. No reader guesses a type or holds a whole file."""

import zlib
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath

from workers.data.readers.delimited import read_delimited
from workers.data.readers.json_rows import read_json
from workers.data.readers.paragraphs import read_prose
from workers.data.readers.parquet import read_parquet
from workers.data.readers.record import ReaderOptions, Record
from workers.data.readers.text import of_text
from workers.data.readers.workbook import read_workbook
from workers.errors import InputError, first_line

__all__ = ["READERS", "TABLES", "ReaderOptions", "Record", "kind_of", "read"]

READERS: dict[str, Callable[[str, ReaderOptions], Iterator[Record]]] = {
    ".csv": of_text(read_delimited),
    ".tsv": of_text(read_delimited),
    ".jsonl": of_text(read_json),
    ".ndjson": of_text(read_json),
    ".json": of_text(read_json),
    ".txt": of_text(read_prose),
    ".parquet": read_parquet,
    ".xlsx": read_workbook,
}
TABLES = (".csv", ".tsv", ".xlsx")  # whose rows all have the header's columns
_COMPRESSED_ALREADY = (".parquet", ".xlsx")


def kind_of(path: str) -> str | None:
    """The key in `READERS`."""
    name = path.lower()
    kind = PurePosixPath(name.removesuffix(".gz")).suffix
    return kind if kind in READERS and not (name.endswith(".gz") and kind in _COMPRESSED_ALREADY) else None


def read(path: str, hints: ReaderOptions | None = None) -> Iterator[Record]:
    try:
        yield from READERS[kind_of(path) or ""](path, hints or ReaderOptions())
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read ({first_line(error)}). Check the file.") from None
