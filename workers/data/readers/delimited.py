"""CSV and TSV. The start of the file decides the separator and where the header is."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from workers.data.readers import table
from workers.data.readers.record import ReaderOptions, Record
from workers.data.readers.table import HEADER_WITHIN, TableRow, filled
from workers.data.readers.text import TextFile
from workers.errors import InputError

_SEPARATORS = ",;\t|"
_NAMES_SEPARATOR = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)  # Excel's first line
_SAMPLE_LINES = 2000


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    skipinitialspace: bool = False
    quoting: Any = csv.QUOTE_MINIMAL


def read_delimited(text: TextFile, options: ReaderOptions) -> Iterator[Record]:
    csv.field_size_limit(2**31 - 1)
    start, lines = text.first_lines(_SAMPLE_LINES), text.lines()
    separators = _SEPARATORS if ".tsv" not in text.path.lower()[-7:] else "\t,;|"
    if start and (named := _NAMES_SEPARATOR.fullmatch(start[0])):
        separators, start, text.line = named[1], start[1:], 2
        next(lines)
    dialect, skip = _choose(start, separators, options)
    if dialect.quoting == csv.QUOTE_NONE:
        options.note("has quotes inside its cells, so no quote is taken to enclose one")
    (_, header), *rest = _sample(start, dialect)[skip:] or [("", [])]
    spaced = [cell.startswith(" ") for cell in header]
    if dialect.skipinitialspace or (len(header) > 1 and not spaced[0] and all(spaced[1:])):  # typed as `a, b`
        dialect = replace(dialect, skipinitialspace=True)
        cause = "has a space after each separator in its header"
        options.note(f"{cause}, so spaces that start a cell are left out")
    # Some programs end each row with a separator, but not the header.
    ragged = bool(rest) and all(len(cells) == len(header) + 1 and not cells[-1] for _, cells in rest)
    yield from table.records(text.path, _rows(text, lines, dialect), skip, options, ragged)


def _rows(text: TextFile, lines: Iterable[str], dialect: _Dialect) -> Iterator[TableRow]:
    reader, first = csv.reader(lines, strict=True, **vars(dialect)), text.line
    try:
        for cells in reader:
            if filled(cells):
                yield f"line {text.line}", cells
            text.line = first + reader.line_num
    except csv.Error as error:
        fix = "Close the quote, and double any quote inside a quoted cell"
        raise InputError(f"{text.path} line {text.line}: broken quoting ({error}). {fix}.") from None


def _sample(start: list[str], dialect: _Dialect) -> list[TableRow]:
    rows = (("", cells) for cells in csv.reader(start, **vars(dialect)) if filled(cells))
    return list(islice(rows, HEADER_WITHIN))


def _choose(start: list[str], separators: str, options: ReaderOptions) -> tuple[_Dialect, int]:
    """Picks the dialect that first finds the wanted columns, or else gives the most even table."""
    dialects = [_sniff_dialect(start, separator) for separator in separators]
    samples = {dialect: _sample(start, dialect) for dialect in dialects}
    wanted = {dialect: table.wanted_header(rows, options) for dialect, rows in samples.items()}
    if found := [(dialect, at) for dialect, at in wanted.items() if at is not None]:
        return min(found, key=lambda pair: pair[1])

    def evenness(dialect: _Dialect) -> tuple[float, int]:
        skip = table.likely_header(samples[dialect])
        widths = [len(cells) for _, cells in samples[dialect][skip:]]
        return (widths.count(widths[0]) / len(widths) if widths and widths[0] > 1 else 0), -skip

    best = max(samples, key=evenness)
    return best, table.likely_header(samples[best])


def _sniff_dialect(start: list[str], separator: str) -> _Dialect:
    plain = _Dialect(separator)
    rows = [cells for _, cells in _sample(start, plain) if len(cells) > 1]
    if rows and not rows[0][0].startswith(" ") and all(cells[1].startswith(" ") for cells in rows):
        return replace(plain, skipinitialspace=True)  # typed as `a, b`, from the header on
    if separator == "\t" and len({line.count("\t") for line in start if line.strip()}) == 1:
        try:
            list(csv.reader(start, delimiter=separator, strict=True))
        except csv.Error:
            return replace(plain, quoting=csv.QUOTE_NONE)
    return plain
