"""Excel workbooks. A text is stored as a text, and so is any value that Excel would change."""

import datetime
import math
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from itertools import chain
from pathlib import Path
from typing import Any

from orchestrator.inference.table_files.cells import as_text, looks_like_formula, plain
from orchestrator.text import counted
from workers.data.readers.record import Formatted
from workers.data.readers.written_numbers import WrittenFloat
from workers.errors import InputError

MAX_ROWS, MAX_COLUMNS, MAX_CHARACTERS = 2**20, 2**14, 2**15 - 1
OTHER_FORMATS = "Write CSV, JSON Lines or Parquet"
_DIGITS = 15  # that Excel keeps
_CUT = " [cut]"
# What XML cannot hold is spelt as in _x000D_, and so is the underscore of a text that reads like that.
_ESCAPED = re.compile("[\0-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def write_workbook(file: Path, names: Sequence[str], rows: Iterable[Sequence[Any]]) -> list[str]:
    import openpyxl

    book, cut = openpyxl.Workbook(write_only=True), 0
    sheet = book.create_sheet("Sheet1")
    try:
        for count, row in enumerate(chain([names], rows)):
            check_size(count, len(names))
            cut += sum(map(is_too_long, row))
            sheet.append([_cell(sheet, cell) for cell in row])
    finally:
        sheet.close()
    book.save(file)
    if not cut:
        return []
    change = (
        f'Cut {counted(cut, "text")} to the {MAX_CHARACTERS:,} characters of a cell, ending in "{_CUT[1:]}"'
    )
    return [f"{change}. {OTHER_FORMATS} to keep all."]


def check_size(rows: int, columns: int) -> None:
    if rows >= MAX_ROWS or columns > MAX_COLUMNS:
        limit = f"{MAX_ROWS - 1:,} rows of {MAX_COLUMNS:,} columns"
        raise InputError(f"The table is larger than the {limit} that a workbook holds. {OTHER_FORMATS}.")


def is_too_long(cell: Any) -> bool:
    return not _fits(as_text(cell))


def _fits(text: str) -> bool:
    """Excel counts an emoji as two characters, and openpyxl counts those of an escape."""
    return len(_escaped(text).encode("utf-16-le")) <= 2 * MAX_CHARACTERS


def _escaped(text: str) -> str:
    return _ESCAPED.sub(lambda found: f"_x{ord(found[0]):04X}_", text)


def _cell(sheet: Any, given: Any) -> Any:
    from openpyxl.cell import WriteOnlyCell

    if not (text := as_text(given)):
        return None
    cell: Any = WriteOnlyCell(sheet)
    value = given.value if isinstance(given, Formatted) else plain(given)
    if isinstance(given, Formatted):
        cell.value, cell.number_format = value, given.number_format
    elif isinstance(value, bool) or _is_a_time(value):
        cell.value = value
    elif _is_a_number(value, text):
        cell.value = value
        if zeros := re.fullmatch(r"-?\d+\.(\d*0)", text if isinstance(value, WrittenFloat | Decimal) else ""):
            cell.number_format = "0." + "0" * len(zeros[1])
        elif isinstance(value, int) and abs(value) >= 1e11:  # or Excel would show 1.2E+11
            cell.number_format = "0"
    else:
        cell.value = _escaped(text if _fits(text) else _shortened(text))
        cell.data_type = "s"  # where openpyxl has taken it for a formula or an error
        if looks_like_formula(text):
            cell.quotePrefix = True  # so that it is still a text after someone has edited it
    if cell.data_type == "n":  # openpyxl would write 16 digits, of the 17 that a float may need
        cell.value, cell.data_type = str(value), "n"
    return cell


def _is_a_number(value: Any, text: str) -> bool:
    if isinstance(value, int):
        return len(str(abs(value))) <= _DIGITS
    if not (isinstance(value, float | Decimal) and math.isfinite(value)):
        return False
    return Decimal(text) == Decimal(repr(float(value)))


def _is_a_time(value: Any) -> bool:
    """Excel has no time zones, nothing finer than a millisecond, and a wrong calendar before March 1900."""
    is_finer = getattr(value, "microsecond", 0) % 1000 or getattr(value, "nanosecond", 0)
    if getattr(value, "tzinfo", None) or is_finer:
        return False
    if isinstance(value, datetime.date):
        return (value.year, value.month) >= (1900, 3)
    return isinstance(value, datetime.time)


def _shortened(text: str) -> str:
    text = text[: MAX_CHARACTERS - len(_CUT)]
    while not _fits(text + _CUT):
        text = text[:-100]
    return text + _CUT
