"""Reads a cell as text, or as the JSON that it holds."""

from typing import Any

from workers.data.example import BadRow
from workers.data.readers.record import parse_json
from workers.data.readers.written_numbers import to_json

_GOOD = "true 1 1.0 +1 yes good correct right positive desirable accepted chosen safe pass up thumbs_up"
_BAD = "false 0 0.0 -1 -1.0 no bad incorrect wrong negative undesirable rejected unsafe fail down thumbs_down"
_VERDICTS = dict.fromkeys(_GOOD.split(), True) | dict.fromkeys(_BAD.split(), False)


def as_text(value: Any, what: str) -> str:
    """Returns text as it is, a number as it was written, and anything else as JSON."""
    if value is None:
        return ""
    text = value if isinstance(value, str) else to_json(value)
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


def verdict_in(cell: Any) -> bool | None:
    """Returns whether a label says good or bad, or None if it says neither."""
    return _VERDICTS.get(str(cell).strip().lower().replace(" ", "_"))


def texts_in(value: Any) -> list[str]:
    """Lists the texts and numbers in a value, with white space collapsed. A message's role is no text."""
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in ("role", "from", "type", "id")]
    if isinstance(value, list):
        return [text for item in value for text in texts_in(item)]
    text = "" if value is None else " ".join(str(value).split())
    return [text] if text and text not in ("[]", "{}") else []
