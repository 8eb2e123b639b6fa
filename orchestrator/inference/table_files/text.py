"""CSV, TSV and JSON."""

import codecs
import csv
import tempfile
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from orchestrator.inference.table_files.cells import (
    ABSENT,
    Verbatim,
    as_json,
    as_text,
    looks_like_formula,
    plain,
)
from orchestrator.text import counted

_ERRORS = "backslashreplace"  # half of a surrogate pair, which JSON may have, is spelt as it is there


def write_delimited(
    file: Path, names: Sequence[str], rows: Iterable[Sequence[Any]], separator: str
) -> list[str]:
    """Writes UTF-8. Excel reads that only after a byte order mark, which a file of ASCII does without."""
    is_ascii, escaped = True, 0
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors=_ERRORS, newline="", dir=file.parent) as body:
        writer = csv.writer(body, delimiter=separator)
        for row in chain([names], rows):
            texts = list(map(as_text, row))
            for column, cell in enumerate(row):
                if _needs_apostrophe(cell, texts[column]):
                    texts[column], escaped = f"'{texts[column]}", escaped + 1
            is_ascii = is_ascii and all(map(str.isascii, texts))
            writer.writerow(texts)
        body.seek(0)
        with file.open("wb") as whole:
            whole.write(b"" if is_ascii else codecs.BOM_UTF8)
            whole.writelines(map(str.encode, body))
    if not escaped:
        return []
    change = (
        f"Put an apostrophe before {counted(escaped, 'text')} that a spreadsheet would take for a formula"
    )
    return [f"{change}. JSON Lines, Parquet and xlsx need none."]


def _needs_apostrophe(cell: Any, text: str) -> bool:
    return looks_like_formula(text) and not (isinstance(cell, Verbatim) or isinstance(plain(cell), float))


def write_json(file: Path, names: Sequence[str], rows: Iterable[Sequence[Any]], as_array: bool) -> None:
    """Writes an object on each line."""
    with file.open("w", encoding="utf-8", errors=_ERRORS, newline="") as stream:
        stream.write("[" if as_array else "")
        for number, row in enumerate(rows):
            line = as_json({name: cell for name, cell in zip(names, row, strict=True) if cell is not ABSENT})
            for end in "\x85\u2028\u2029":  # at which some programs split lines
                line = line.replace(end, f"\\u{ord(end):04x}")
            stream.write(f"{',' if number else ''}\n{line}" if as_array else f"{line}\n")
        stream.write("\n]\n" if as_array else "")
