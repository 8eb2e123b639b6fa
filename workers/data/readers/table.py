"""Rows of cells under a header, as CSV files and workbooks have them."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice, repeat
from statistics import median_low
from typing import Any, NamedTuple

from workers.data.readers.record import REPEATED_HEADER, Cells, ReaderOptions, Record
from workers.errors import InputError

HEADER_WITHIN = 20  # rows that are not blank


class TableRow(NamedTuple):
    place: str
    cells: list[str]
    follows_blank: bool = False
    values: list[Any] | None = None  # a workbook's cells, before they were made text


class Header(NamedTuple):
    at: int  # among the rows that are not blank
    is_wanted: bool  # it has the columns that the job needs


def filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def without_blanks(rows: Iterable[TableRow]) -> Iterator[TableRow]:
    follows_blank = False
    for place, cells, _, values in rows:
        if is_filled := any(map(str.strip, cells)):
            yield TableRow(place, cells, follows_blank, values)
        follows_blank = not is_filled


def first_rows(rows: Iterable[TableRow]) -> list[TableRow]:
    return list(islice(without_blanks(rows), HEADER_WITHIN))


def find_header(rows: list[TableRow], options: ReaderOptions) -> Header:
    """Takes the first full-width row, or a narrower one above it that has the wanted columns."""
    widths = [_width(row.cells) for row in rows]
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
    path: str,
    rows: Iterator[TableRow],
    skip: int,
    options: ReaderOptions,
    ragged: bool,
    separator: str | None = None,
) -> Iterator[Record]:
    """Yields the rows below the header. If they are `ragged`, empty cells at a row's end mean nothing."""
    table = islice(without_blanks(rows), skip, None)
    place, header, *_ = next(table, TableRow("", []))
    if skip:
        options.note(f"has its header at {place}, and what is above that is left out")
    if options.keeps_cells:
        yield from _with_cells(header, rows, ragged, separator)
        return
    if twice := [name for name, count in Counter(filled(header)).items() if count > 1]:
        raise InputError(f'{path} {place}: two columns are named "{twice[0]}". Rename one.')
    for place, cells, *_ in table:
        cells = _fitted(cells, len(header)) if ragged else cells
        if problem := _problem(header, cells):
            yield Record(place, "", problem)
        else:
            pairs = enumerate(zip(header, cells, strict=True), 1)
            kept = ((number, name, cell) for number, (name, cell) in pairs if name.strip() or cell.strip())
            row = {name if name.strip() else f"column {number}": cell for number, name, cell in kept}
            yield Record(place, json.dumps(row))


def _with_cells(
    header: list[str], rows: Iterator[TableRow], ragged: bool, separator: str | None
) -> Iterator[Record]:
    """Keeps every column, and every blank row above the last filled one, so that no row moves."""
    if separator is None:  # a sheet's rows end anywhere, and a cell may be right of the last heading
        header = header[: _width(header)]
    names, blanks, first_blank = _distinct(header), 0, ""
    for place, cells, _, values in rows:
        if not filled(cells):
            if len(cells) > 1 or separator is None or len(header) == 1:  # and is not just an empty line
                blanks, first_blank = blanks + 1, first_blank if blanks else place
            continue
        if separator is None and _width(cells) > len(header):
            names = _distinct(header := _fitted(header, _width(cells)))
        headings = {name: heading for name, heading in zip(names, header, strict=True) if name != heading}
        if blanks:
            blank = Cells(dict.fromkeys(names, "" if separator else None), headings, separator)
            yield from repeat(Record(first_blank, "{}", cells=blank), blanks)
        blanks, cells = 0, _fitted(cells, len(header)) if ragged else cells
        if problem := _problem(header, cells):
            yield Record(place, "", problem)
            continue
        pairs = zip(names, header, cells, strict=True)
        row = {name: cell for name, heading, cell in pairs if heading.strip() or cell.strip()}
        kept = dict(zip(names, [*(values or cells), *[None] * len(names)], strict=False))
        yield Record(place, json.dumps(row), cells=Cells(kept, headings, separator))


def _distinct(header: list[str]) -> list[str]:
    names: list[str] = []
    for number, heading in enumerate(header, 1):
        name = stem = heading if heading.strip() else f"column {number}"
        copies = 1
        while name in names or (name != heading and name in header):
            name = f"{stem}_{(copies := copies + 1)}"
        names.append(name)
    return names


def _width(cells: list[str]) -> int:
    return max((number for number, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _fitted(cells: list[str], width: int) -> list[str]:
    """Adds or removes empty cells at a row's end."""
    return cells if filled(cells[width:]) else (cells + [""] * width)[:width]


def _problem(header: list[str], cells: list[str]) -> str:
    if _repeats(header, cells):
        return REPEATED_HEADER
    count = f"{len(cells)} cells" if len(cells) > 1 else "1 cell"
    return "" if len(cells) == len(header) else f"{count}, but the header has {len(header)}"


def _repeats(header: list[str], cells: list[str]) -> bool:
    """Tells whether a row repeats the header, as in joined files. In a single column, it may be data."""
    if len(cells) < 2 or cells[1:] != header[1:]:
        return False
    return cells[0] in (header[0], f"\ufeff{header[0]}", f'\ufeff"{header[0]}"')  # with its file's mark
