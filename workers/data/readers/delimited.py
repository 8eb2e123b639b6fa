"""CSV and TSV. The start of the file is read with each separator, and the best table wins.

`csv.Sniffer` goes by counts of characters, which titles and cells of prose defeat.
"""

import csv
import math
import re
from collections.abc import Iterator
from typing import Any

from workers.data.readers import table
from workers.data.readers.record import ReaderOptions, Record
from workers.data.readers.table import TableRow
from workers.data.readers.text import TextFile, without_compression
from workers.errors import InputError

_NAMES_SEPARATOR = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)  # Excel's first line
_SAMPLE_LINES = 2000


class _Layout:
    """The start of a file, as one separator splits it."""

    def __init__(self, start: list[str], options: ReaderOptions, **dialect: Any) -> None:
        self.dialect = dialect
        rows = table.first_rows(TableRow("", cells) for cells in csv.reader(start, **dialect))
        self.skip, self.is_wanted = table.find_header(rows, options)
        self.header, *self.body = [row.cells for row in rows[self.skip :]] or [[]]
        fitting = 1 + sum(len(cells) == len(self.header) for cells in self.body)
        self.evenness = fitting / (1 + len(self.body)) if len(self.header) > 1 else 0
        self.follows_blank = bool(rows) and rows[self.skip].follows_blank

    def is_surely_a_table(self, own_separator: str) -> bool:
        """Tells a table from a single column whose cells happen to have a semicolon or a pipe."""
        is_even = self.evenness > 0.5 and len(self.body) >= self.skip and not table.is_prose(self.header)
        return is_even and (self.follows_blank or self.dialect["delimiter"] in (own_separator, "\t"))


def read_delimited(text: TextFile, options: ReaderOptions) -> Iterator[Record]:
    csv.field_size_limit(2**31 - 1)
    start, lines = text.first_lines(_SAMPLE_LINES), text.lines()
    separators = "\t,;|" if without_compression(text.path).endswith(".tsv") else ",;\t|"
    if start and (named := _NAMES_SEPARATOR.fullmatch(start[0])):
        separators, start, text.line = named[1], start[1:], 2
        next(lines)
    layout = _best(
        [_Layout(start, options, delimiter=mark, quoting=_quoting(start, mark)) for mark in separators]
    )
    if layout.dialect["quoting"] == csv.QUOTE_NONE:
        options.note("has quotes inside its cells, so no quote is taken to enclose one")
    spaced = [cell.startswith(" ") for cell in layout.header]
    if len(spaced) > 1 and not spaced[0] and all(spaced[1:]):  # typed as `a, b`
        layout = _Layout(start, options, **layout.dialect, skipinitialspace=True)
        cause = "has a space after each separator in its header"
        options.note(f"{cause}, so spaces that start a cell are left out")
    # Some programs end each row with a separator, but not the header.
    ragged = bool(layout.body) and all(cells[len(layout.header) :] == [""] for cells in layout.body)
    rows = _rows(text, lines, layout.dialect)
    yield from table.records(text.path, rows, layout.skip, options, ragged, layout.dialect["delimiter"])


def _best(layouts: list[_Layout]) -> _Layout:
    """Prefers the wanted columns, unless they are found only inside the rows of a more even table."""
    own_separator = layouts[0].dialect["delimiter"]  # the one that the file's name suggests
    layouts = sorted(layouts, key=lambda layout: (-layout.evenness, layout.skip))
    if layouts[0].is_surely_a_table(own_separator):  # so a first line such as "Text" is its title
        layouts = [layout for layout in layouts if len(layout.header) > 1]
    table_start = layouts[0].skip if layouts[0].evenness > 0.5 else math.inf
    return next((layout for layout in layouts if layout.is_wanted and layout.skip <= table_start), layouts[0])


def _quoting(start: list[str], separator: str) -> int:
    """Tab-separated files often quote nothing, which shows where a cell starts with a quotation."""
    if separator == "\t" and len({line.count("\t") for line in start if line.strip()}) == 1:
        try:
            list(csv.reader(start, delimiter=separator, strict=True))
        except csv.Error:
            return csv.QUOTE_NONE
    return csv.QUOTE_MINIMAL


def _rows(text: TextFile, lines: Iterator[str], dialect: dict[str, Any]) -> Iterator[TableRow]:
    reader, first = csv.reader(lines, strict=True, **dialect), text.line
    try:
        for cells in reader:
            yield TableRow(f"line {text.line}", cells)
            text.line = first + reader.line_num
            if any(map(str.strip, cells)):
                text.end_row()
    except csv.Error as error:
        fix = "Close the quote, and double any quote inside a quoted cell"
        raise InputError(f"{text.path} line {text.line}: broken quoting ({error}). {fix}.") from None
