"""Rows of cells under a header, as CSV files and workbooks have them."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator

from workers.data.readers.record import ReaderOptions, Record
from workers.errors import InputError

HEADER_WITHIN = 20  # rows that are not blank

TableRow = tuple[str, list[str]]  # its place, and its cells


def filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def wanted_header(rows: list[TableRow], options: ReaderOptions) -> int | None:
    for at, (_, cells) in enumerate(rows):
        if options.is_header(filled(cells), [cell for _, below in rows[at + 1 :] for cell in below]):
            return at
    return None


def likely_header(rows: list[TableRow]) -> int:
    """Skips title rows, which have one cell. If few rows have more, there is one column and no title."""
    wide = [at for at, (_, cells) in enumerate(rows) if len(filled(cells)) > 1]
    return wide[0] if wide and 2 * len(wide) > len(rows) - wide[0] else 0


def records(
    path: str, rows: Iterable[TableRow], skip: int, options: ReaderOptions, ragged: bool
) -> Iterator[Record]:
    """Yields the rows below the header. If they are `ragged`, empty cells at a row's end mean nothing."""
    header: list[str] = []
    for index, (place, cells) in enumerate(rows):
        if index == skip:
            header = cells
            if twice := [name for name, count in Counter(filled(header)).items() if count > 1]:
                raise InputError(f'{path} {place}: two columns are named "{twice[0]}". Rename one.')
            if skip:
                options.note(f"has its header at {place}, and what is above that is left out")
        elif index > skip and not _repeats(header, cells):
            if ragged and not filled(cells[len(header) :]):
                cells = (cells + [""] * len(header))[: len(header)]
            if len(cells) != len(header):
                count = f"{len(cells)} cells" if len(cells) > 1 else "1 cell"
                yield Record(place, "", f"{count}, but the header has {len(header)}")
                continue
            pairs = enumerate(zip(header, cells, strict=True), 1)
            kept = ((number, name, cell) for number, (name, cell) in pairs if name.strip() or cell.strip())
            row = {name if name.strip() else f"column {number}": cell for number, name, cell in kept}
            yield Record(place, json.dumps(row))


def _repeats(header: list[str], cells: list[str]) -> bool:
    """Tells whether a row repeats the header, as in joined files. In a single column, it may be data."""
    return len(cells) > 1 and cells[1:] == header[1:] and cells[0].removeprefix("\ufeff") == header[0]
