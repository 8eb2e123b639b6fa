"""Rows of cells under a header, as CSV files and workbooks have them."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from statistics import median_low
from typing import NamedTuple

from workers.data.readers.record import REPEATED_HEADER, ReaderOptions, Record
from workers.errors import InputError

HEADER_WITHIN = 20  # rows that are not blank


class TableRow(NamedTuple):
    place: str
    cells: list[str]
    follows_blank: bool = False


class Header(NamedTuple):
    at: int  # among the rows that are not blank
    is_wanted: bool  # it has the columns that the job needs


def filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def without_blanks(rows: Iterable[TableRow]) -> Iterator[TableRow]:
    follows_blank = False
    for place, cells, _ in rows:
        if is_filled := any(map(str.strip, cells)):
            yield TableRow(place, cells, follows_blank)
        follows_blank = not is_filled


def first_rows(rows: Iterable[TableRow]) -> list[TableRow]:
    return list(islice(without_blanks(rows), HEADER_WITHIN))


def find_header(rows: list[TableRow], options: ReaderOptions) -> Header:
    """Takes the first full-width row, or a narrower one above it that has the wanted columns."""
    widths = [max(number for number, cell in enumerate(row.cells, 1) if cell.strip()) for row in rows]
    wide = [at for at, width in enumerate(widths) if width > 1]
    is_split = [len(row.cells) > 1 for row in rows[wide[0] :]] if wide else []
    is_one_column = 2 * sum(is_split) <= len(is_split)  # though some cell may have a separator
    # The lower rows give the width, since the upper ones may all be titles.
    full_width = 1 if is_one_column else median_low(widths[at] for at in wide[(len(wide) - 1) // 2 :])
    full = [at for at, width in enumerate(widths) if width >= full_width]
    if not full:
        return Header(0, False)
    candidates = list(range(_below_titles(rows, full) + 1))
    if 2 * len(full) > len(rows) and not is_prose(rows[full[0]].cells):
        candidates = [at for at in candidates if widths[at] > 1]  # a title may be "Text" too
    for at in sorted(candidates, key=lambda at: widths[at] == 1):
        if options.is_header(filled(rows[at].cells), [cell for row in rows[at + 1 :] for cell in row.cells]):
            return Header(at, True)
    return Header(full[0], False)


def is_prose(cells: list[str]) -> bool:
    """Tells whether each separator in a row is followed by a space, as a comma in a sentence is."""
    return all(cell.startswith(" ") for cell in filled(cells)[1:])


def _below_titles(rows: list[TableRow], full: list[int]) -> int:
    """Returns the first full-width row below any titles that have a separator, as "May 3, 2024" has."""
    prose = [at for at in full if is_prose(rows[at].cells)]
    if prose == full[: len(prose)] != full:  # only the top rows are prose
        has_phrases = all(any(" " in cell.strip() for cell in rows[at].cells) for at in prose)
        if has_phrases or rows[full[len(prose)]].follows_blank:
            return full[len(prose)]
    is_set_apart = full[0] in prose and len(full) > 1 and rows[full[1]].follows_blank
    return full[1] if is_set_apart else full[0]


def records(
    path: str, rows: Iterable[TableRow], skip: int, options: ReaderOptions, ragged: bool
) -> Iterator[Record]:
    """Yields the rows below the header. If they are `ragged`, empty cells at a row's end mean nothing."""
    table = islice(without_blanks(rows), skip, None)
    place, header, _ = next(table, TableRow("", []))
    if twice := [name for name, count in Counter(filled(header)).items() if count > 1]:
        raise InputError(f'{path} {place}: two columns are named "{twice[0]}". Rename one.')
    if skip:
        options.note(f"has its header at {place}, and what is above that is left out")
    for place, cells, _ in table:
        if ragged and not filled(cells[len(header) :]):
            cells = (cells + [""] * len(header))[: len(header)]
        if _repeats(header, cells):
            yield Record(place, "", REPEATED_HEADER)
        elif len(cells) != len(header):
            count = f"{len(cells)} cells" if len(cells) > 1 else "1 cell"
            yield Record(place, "", f"{count}, but the header has {len(header)}")
        else:
            pairs = enumerate(zip(header, cells, strict=True), 1)
            kept = ((number, name, cell) for number, (name, cell) in pairs if name.strip() or cell.strip())
            row = {name if name.strip() else f"column {number}": cell for number, name, cell in kept}
            yield Record(place, json.dumps(row))


def _repeats(header: list[str], cells: list[str]) -> bool:
    """Tells whether a row repeats the header, as in joined files. In a single column, it may be data."""
    if len(cells) < 2 or cells[1:] != header[1:]:
        return False
    return cells[0] in (header[0], f"\ufeff{header[0]}", f'\ufeff"{header[0]}"')  # with its file's mark
