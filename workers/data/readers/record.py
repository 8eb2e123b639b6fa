"""What a reader is given, and what it yields."""

import base64
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from workers import limits
from workers.data.example import BadRow
from workers.data.readers.written_numbers import WrittenFloat
from workers.errors import InputError, first_line

REPEATED_HEADER = "repeated_header"  # a drop reason that stops no job, since joined files have such rows
TOO_DEEP = f"nested more than {limits.DEPTH} levels deep"
_TOOL_KEYS: tuple[str, ...] = ("tools", "functions", "tool_calls", "function_call", "function", "parameters")
_TOOL_KEYS += ("toolConfig", "toolUse", "toolResult", "functionCall", "functionResponse", "function_response")
_IMAGE_START = re.compile(rb"\x89PNG|\xff\xd8\xff|RIFF....WEBP|GIF8[79]a|BM....\0\0|II\*\0|MM\0\*", re.DOTALL)


@dataclass(frozen=True)
class ReaderOptions:
    # Whether these are the columns that are wanted, given some of the cells below them.
    is_header: Callable[[list[str], list[str]], bool] = lambda *_: False
    sheet: str | None = None
    encoding: str | None = None  # of text files that are not Unicode
    note: Callable[[str], None] = lambda _: None  # is told of each choice made, such as "is read as…"
    encoding_setting: str = "data.encoding"  # by which the user gives `encoding`
    sheet_setting: str = '{{path: …, sheet: "{}"}}'  # and `sheet`, as a format string
    # For a caller that writes the rows again. Records then have `cells`, and a table keeps its blank rows.
    keeps_cells: bool = False


@dataclass(frozen=True)
class Formatted:
    """A workbook's cell that is no text: a number, a date, a truth value or an error such as #N/A."""

    value: Any
    number_format: str
    shown: str


@dataclass(frozen=True)
class Cells:
    """A row as its file has it, with the file's own types."""

    values: dict[str, Any]
    headings: dict[str, str] = field(default_factory=dict)  # of columns whose own is blank or a duplicate
    separator: str | None = None  # of a CSV file


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuses a key with two values, of which `json` would keep only the last."""
    fields = dict(pairs)
    if len(fields) < len(pairs) and (twice := [key for key, value in pairs if value != fields[key]]):
        raise BadRow("malformed", f"an object has the key {json.dumps(twice[0])} twice", "Keep one")
    return fields


# NaN is how pandas writes an empty cell.
_DECODER = json.JSONDecoder(
    object_pairs_hook=_object,
    parse_float=WrittenFloat,
    parse_int=lambda text: WrittenFloat(text) if text == "-0" else int(text),
    parse_constant=lambda text: None if text == "NaN" else WrittenFloat(text),
)


@dataclass(frozen=True)
class Record:
    """A row as JSON text, so that rows of any shape travel alike and are parsed in parallel."""

    place: str  # "line 41"
    text: str
    problem: str = ""  # why the reader could not make a row of it
    cells: Cells | None = None  # on request, unless `text` says it all

    def parse(self) -> dict[str, Any]:
        if self.problem == REPEATED_HEADER:
            raise BadRow(REPEATED_HEADER, "the row repeats the header", "Remove it")
        if self.problem:
            raise BadRow("malformed", self.problem, "Put quotes around cells that contain the separator")
        try:
            row = parse_json(self.text)
        except ValueError as error:
            raise BadRow("malformed", f"not valid JSON ({error})", "Write one object per line") from None
        if not isinstance(row, dict):
            raise BadRow("malformed", "the row is not a JSON object", 'Write it as {"column": …}')
        return row


def parse_json(text: str) -> Any:
    """Parses JSON text, or raises `ValueError` with the bare cause."""
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise BadRow("malformed", f"the row is {TOO_DEEP}", "Flatten it") from None
    except ValueError as error:
        cause = error.msg if isinstance(error, json.JSONDecodeError) else first_line(error)
        raise ValueError(cause) from None
    if text.count("[") + text.count("{") > limits.DEPTH and limits.is_too_deep(value):
        raise BadRow("malformed", f"the row is {TOO_DEEP}", "Flatten it")
    return value


def bytes_as_text(content: bytes) -> str:
    """Returns a binary cell as text, from which its bytes can be had again."""
    return image_uri(content) if _IMAGE_START.match(content) else content.decode(errors="surrogateescape")


def image_uri(content: bytes) -> str:
    return f"data:;base64,{base64.b64encode(content).decode()}"


def too_large(place: str) -> InputError:
    cause = f"a row has more than {limits.ROW_CHARACTERS:,} characters, which is the limit"
    return InputError(f"{place}: {cause}. Split it, or close its quote or bracket.")


def drop_null_tool_keys(value: Any, in_tools: bool = False) -> Any:
    """Removes the null keys that Arrow gives each tool from the other objects in its column."""
    if isinstance(value, list):
        return [drop_null_tool_keys(item, in_tools) for item in value]
    if isinstance(value, dict):
        in_tools = in_tools or value.get("type") in ("tool_use", "tool_call")
        kept = (key for key in value if value[key] is not None or not in_tools)
        return {key: drop_null_tool_keys(value[key], in_tools or key in _TOOL_KEYS) for key in kept}
    return value
