"""Excel workbooks: one sheet, with each cell as it is shown."""

import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import IO, Any

from workers import limits
from workers.data.readers import table
from workers.data.readers.record import Formatted, ReaderOptions, Record, too_large
from workers.data.readers.signatures import START_BYTES, WORKBOOK, check_signature
from workers.data.readers.table import TableRow
from workers.errors import InputError, first_line
from workers.storage import opened

_READ_BYTES = 1 << 20
_ROW_OR_TEXT = re.compile(rb"[<:](?:row|si)[ >/]")
_OPENED_PARTS = re.compile("worksheets/|sharedStrings|styles|workbook|Content_Types|docProps")  # by openpyxl
_NUMBER_FORMAT = re.compile(r"(?P<grouped>#,##)?(?P<whole>0+)(?:\.(?P<decimals>0+))?(?P<percent>%?)")
_CONTROL_CHARACTER = re.compile(r"_x(00[01][0-9A-F])_")  # which XML cannot hold
_EXACT = Context(prec=400, rounding=ROUND_HALF_UP)


def read_workbook(path: str, options: ReaderOptions) -> Iterator[Record]:
    with _open_book(path) as book:
        sheet, start = _choose(path, book, options)
        skip = table.find_header(start, options).at
        rows = _rows(path, sheet, options.keeps_cells)
        yield from table.records(path, rows, skip, options, ragged=True)


def sheet_names(path: str) -> list[str]:
    """Lists the sheets that are not hidden."""
    with _open_book(path) as book:
        return [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"]


@contextmanager
def _open_book(path: str) -> Iterator[Any]:
    try:
        with opened(path) as raw:
            check_signature(path, raw.read(START_BYTES), WORKBOOK)
            _check_sizes(path, file := io.BufferedReader(raw, _READ_BYTES))
            yield _load(file, data_only=True)
    except (zipfile.BadZipFile, KeyError, IndexError, ValueError, TypeError, SyntaxError) as error:
        fix = "Save it as .xlsx, with no password"
        raise InputError(f"{path} is not a readable workbook ({first_line(error)}). {fix}.") from None


def _load(file: IO[bytes], data_only: bool) -> Any:
    import openpyxl

    with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it passes over
        return openpyxl.load_workbook(file, read_only=True, data_only=data_only, keep_links=False)


def _check_sizes(path: str, file: IO[bytes]) -> None:
    """Refuses a huge row or table of strings, which openpyxl would load whole."""
    with zipfile.ZipFile(file) as archive:
        for part in archive.infolist():
            if part.file_size <= limits.ROW_CHARACTERS or not part.filename.endswith((".xml", ".rels")):
                continue
            if "sharedStrings" in part.filename and part.file_size > limits.WORKBOOK_TEXT_BYTES:
                limit = f"{limits.WORKBOOK_TEXT_BYTES:,} bytes of text, which is the limit for a workbook"
                raise InputError(f"{path} has more than {limit}. Export it as CSV.")
            if not _OPENED_PARTS.search(part.filename):
                continue
            with archive.open(part) as stream:
                unbroken = 0
                while chunk := stream.read(_READ_BYTES):
                    unbroken = 0 if _ROW_OR_TEXT.search(chunk) else unbroken + len(chunk)
                    if unbroken > limits.ROW_CHARACTERS:
                        raise too_large(path)


def _choose(path: str, book: Any, options: ReaderOptions) -> tuple[Any, list[TableRow]]:
    """Returns the sheet to read, and its first rows."""
    names = ", ".join(f'"{sheet.title}"' for sheet in book.worksheets)
    if options.sheet and options.sheet not in [sheet.title for sheet in book.worksheets]:
        raise InputError(f'{path} has no sheet "{options.sheet}". Name one of {names}.')
    visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    sheets = [book[options.sheet]] if options.sheet else visible
    starts = [(sheet, table.first_rows(_rows(path, sheet))) for sheet in sheets]
    used = [(sheet, start) for sheet, start in starts if start]
    if len(used) < 2:
        return used[0] if used else (book.worksheets[0], [])
    fitting = [(sheet, start) for sheet, start in used if table.find_header(start, options).is_wanted]
    if len(fitting) != 1:
        example = options.sheet_setting.format((fitting or used)[0][0].title)
        raise InputError(f"{path} has the sheets {names}. Choose one, as in {example}.")
    options.note(f'is read from the sheet "{fitting[0][0].title}", since no other has the columns')
    return fitting[0]


def _rows(path: str, sheet: Any, keeps_cells: bool = False) -> Iterator[TableRow]:
    sheet.reset_dimensions()  # some programs declare fewer rows than they write
    with_formulas = enumerate(_with_formulas(path, sheet.title), 1)  # which is read only as far as needed
    for number, row in enumerate(sheet.iter_rows(), 1):
        if sum(map(len, cells := [_shown(cell) for cell in row])) > limits.ROW_CHARACTERS:
            raise too_large(f"{path} row {number}")
        values = list(map(_as_stored, row, cells)) if keeps_cells else None
        if values and any(map(_may_be_uncomputed, row)):
            formulas = next(again for at, again in with_formulas if at == number)
            for column, cell in enumerate(formulas):
                if cell.data_type == "f" and _may_be_uncomputed(row[column]):
                    values[column] = getattr(cell.value, "text", cell.value)  # an array formula has a text
        yield TableRow(f"row {number}", cells, values=values)


def _as_stored(cell: Any, shown: str) -> Any:
    if cell.value is None:
        return None
    if cell.data_type == "s":
        return shown
    return Formatted(cell.value, cell.number_format, cell.value if cell.data_type == "e" else shown)


def _may_be_uncomputed(cell: Any) -> bool:
    """A formula that a program wrote has no value until a spreadsheet has saved it, and reads as blank."""
    return cell.value is None and cell.data_type == "n" and hasattr(cell, "row")  # a gap has no row


def _with_formulas(path: str, title: str) -> Iterator[Any]:
    with opened(path) as raw:
        sheet = _load(io.BufferedReader(raw, _READ_BYTES), data_only=False)[title]
        sheet.reset_dimensions()
        yield from sheet.iter_rows()


def _shown(cell: Any) -> str:
    match value := cell.value:
        case None:
            return ""
        case str() if cell.data_type == "e":  # a formula that failed, such as #N/A
            return ""
        case str():
            return _CONTROL_CHARACTER.sub(lambda found: chr(int(found[1], 16)), value)
        case bool():
            return str(value).upper()
        case int() | float():
            return _number(value, cell.number_format or "")
        case datetime.datetime() if value.time() == datetime.time():
            return value.date().isoformat()
    return str(value)


def _number(value: float, number_format: str) -> str:
    """Formats a number as Excel shows it, so that 007 and 1.10 keep their zeros."""
    digits = str(value) if isinstance(value, int) else f"{value:.15g}"  # as many as Excel keeps
    if not (form := _NUMBER_FORMAT.fullmatch(number_format)):
        return f"{Decimal(digits):f}" if 1e-20 < abs(value) < 1e20 else digits
    places = len(form["decimals"] or "")
    number = _EXACT.quantize(Decimal(digits).scaleb(2 * len(form["percent"])), Decimal(1).scaleb(-places))
    width = len(form["whole"]) + places + bool(places) + (number < 0)
    return f"{number:0{width}{',' if form['grouped'] else ''}f}{form['percent']}"
