"""Reads a cell as text, or as the JSON that it holds."""

import json
from typing import Any

from workers.data.example import BadRow
from workers.data.readers.record import WrittenFloat, parse_json


def as_text(value: Any, what: str) -> str:
    """Returns text as it is, a number as it was written, and anything else as JSON."""
    if value is None:
        return ""
    if isinstance(value, WrittenFloat):
        return value.text
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadRow("malformed", f"{what} is not valid UTF-8", "Save the file as UTF-8") from None
    return text


def as_filled_text(value: Any, what: str) -> str:
    if not (text := as_text(value, what)).strip():
        raise BadRow("empty", f"{what} is empty", "Fill it in")
    return text


def as_json(value: Any, what: str) -> Any:
    """Returns the value, whether it was stored as itself or as JSON text. An empty cell is None."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value) if value.strip() else None
    except ValueError as error:
        is_python = value.lstrip("[ ").startswith(("{'", "'"))
        fix = "It is Python's text: write it with json.dumps" if is_python else "Correct it"
        raise BadRow("malformed", f"{what} is not valid JSON ({error})", fix) from None
