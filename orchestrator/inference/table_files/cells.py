"""What a cell may hold beside Python's own values, and how any cell is spelt as text or JSON."""

import datetime
import math
import re
from decimal import Decimal
from enum import Enum
from typing import Any

import numpy as np

from workers.data.readers.record import Formatted, image_uri
from workers.data.readers.written_numbers import WrittenFloat, to_json

_STARTS_A_FORMULA = re.compile("[\\s\0\ufeff]*[-+=@\uff0d\uff0b\uff1d\uff20]")  # full-width signs too
_CURRENCY = "[$€£¥₹]"
_NUMBER_OR_SIGN = re.compile(rf"\s*[-+]({_CURRENCY}?[.,]?\d[\d.,]*([eE][-+]?\d+)? ?(%|{_CURRENCY})?)?\s*")


class _Absent(Enum):
    ABSENT = "absent"


ABSENT = _Absent.ABSENT  # a key that a row lacks, which only JSON can tell from null


class Verbatim(str):
    """A CSV file's cell. Another CSV file gets it unchanged, since it means there what it meant before."""

    __slots__ = ()


def looks_like_formula(text: str) -> bool:
    """Whether a spreadsheet would compute this text, if it were typed or read from a CSV file."""
    return bool(_STARTS_A_FORMULA.match(text)) and not _NUMBER_OR_SIGN.fullmatch(text)


def plain(cell: Any) -> Any:
    """Returns a cell's value, for a format that has types but no number formats."""
    if isinstance(cell, Formatted):
        is_padded = isinstance(cell.value, int | float) and re.match(r"-?0\d", cell.shown)  # as 007 is
        return cell.shown if is_padded else cell.value
    if isinstance(cell, np.generic | np.ndarray):
        return cell.tolist()
    return None if cell is ABSENT else cell


def as_text(cell: Any) -> str:
    if isinstance(cell, Formatted):
        return cell.shown
    match value := plain(cell):
        case None:
            return ""
        case str():
            return value
        case WrittenFloat():
            return value.text
        case float() if math.isnan(value):
            return ""
        case bool() | list() | tuple() | dict():
            return as_json(value)
        case Decimal():
            return f"{value:f}"
        case datetime.datetime():
            return value.isoformat(" ")
        case bytes():
            try:
                return value.decode()
            except UnicodeDecodeError:
                return image_uri(value)
    return str(value)


def as_json(cell: Any) -> str:
    return to_json(_for_json(cell))


def _for_json(cell: Any) -> Any:
    match value := plain(cell):
        case dict():
            return {key: _for_json(item) for key, item in value.items()}
        case list() | tuple():
            return list(map(_for_json, value))
        case Decimal():
            return WrittenFloat(as_text(value))
        case float() if not (math.isfinite(value) or isinstance(value, WrittenFloat)):  # JSON has neither
            return as_text(value) or None
        case None | str() | int() | float():
            return value
    return as_text(cell)
