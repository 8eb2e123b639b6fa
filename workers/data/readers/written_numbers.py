"""Keeps each number in JSON as it was written, so that 1.10 does not become 1.1, nor 1e400 Infinity."""

import json
import re
import secrets
from collections.abc import Callable
from typing import Any

# `json.dumps`, and so a template's `tojson`, cannot be told how to spell a float. A whole number of this form
# stands in for one meanwhile. Its mark is random, so that no row's own text can have it.
_MARK = str(10**24 + secrets.randbelow(10**24))
_STAND_IN = re.compile(rf"{_MARK}(\d+?){_MARK}")
_LONGEST = 1000  # characters; Python prints whole numbers of up to 4,300 digits


class WrittenFloat(float):
    """A JSON number that remembers its spelling."""

    def __init__(self, text: str) -> None:
        self.text = text


def to_json(value: Any, default: Callable[[Any], Any] | None = None) -> str:
    """Returns JSON text, with each number as it was written."""
    return restore_numbers(json.dumps(mask_numbers(value), ensure_ascii=False, default=default))


def mask_numbers(value: Any) -> Any:
    """Copies a value, with a stand-in for each number that Python would spell otherwise."""
    if isinstance(value, dict):
        return {key: mask_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [mask_numbers(item) for item in value]
    if isinstance(value, WrittenFloat) and value.text != repr(value) and len(value.text) <= _LONGEST:
        return int(f"{_MARK}{int.from_bytes(value.text.encode())}{_MARK}")
    return value


def restore_numbers(text: str) -> str:
    """Spells out the stand-ins in a text that was made from a masked value."""
    return _STAND_IN.sub(lambda found: int(found[1]).to_bytes(_LONGEST).lstrip(b"\0").decode(), text)
