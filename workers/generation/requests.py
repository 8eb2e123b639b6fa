"""Lists the prompts in a request, in any shape that a caller or MLflow's server gives it."""

from collections.abc import Iterable, Mapping
from typing import Any

from workers.data.python_values import as_cell
from workers.errors import InputError

_SHAPES = 'Give a text, chat messages, a row with "prompt" or "messages", or a list or a table of those.'


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and any(map(_is_message, value))


def is_one_prompt(given: Any) -> bool:
    """A dict is one row, unless its prompts are a column, as in a slice of a Hugging Face dataset."""
    if not isinstance(given, dict):
        return isinstance(given, str) or is_conversation(given)
    names = given.keys() & {"prompt", "messages"} or given.keys()
    return not (names and all(_is_column(name, given[name]) for name in names))


def _is_message(value: Any) -> bool:
    """A row may have a column named "role" too."""
    return isinstance(value, dict) and "role" in value and not value.keys() & {"prompt", "messages"}


def list_prompts(given: Any) -> list[Any]:
    """Returns each prompt as a text, a list of messages or a row."""
    if hasattr(given, "columns"):
        given = given.to_dict("records")
    elif isinstance(given, Iterable) and not (isinstance(given, str | Mapping) or hasattr(given, "tolist")):
        given = list(given)
    if isinstance(given := as_cell(given), dict):
        given = _rows_of(given)
    if is_conversation(given) and all(map(_is_message, given)):
        # A table gives each message the columns of all the others.
        return [[{key: cell for key, cell in item.items() if cell is not None} for item in given]]
    return [_checked(item) for item in (given if isinstance(given, list) else [given])]


def _rows_of(mapping: dict[str, Any]) -> list[dict[str, Any]]:
    """Reads one row, or columns. Beside a column, a single value holds for every row."""
    columns = {name: cells for name, cells in mapping.items() if _is_column(name, cells)}
    if len(lengths := set(map(len, columns.values()))) > 1:
        raise InputError(
            f"The columns {', '.join(columns)} differ in length. Give each a cell for every row."
        )
    if not columns:
        return [mapping]
    return [mapping | {name: cells[row] for name, cells in columns.items()} for row in range(lengths.pop())]


def _is_column(name: str, value: Any) -> bool:
    """Messages, tools and content parts are lists too, but of objects."""
    if not isinstance(value, list) or name in ("stop", "history"):
        return False
    return not any(isinstance(item, dict) for item in value) if value else name not in ("messages", "tools")


def _checked(item: Any) -> Any:
    if isinstance(item, dict):
        # A number may have been any text before it was parsed as one, as 007 in CSV.
        cells = item.values() if len(item) == 1 else [item.get("prompt"), item.get("messages")]
        is_prompt = not _is_message(item) and not any(isinstance(cell, int | float) for cell in cells)
    else:
        is_prompt = isinstance(item, str) or is_conversation(item)
    if not (is_prompt and item != {}):
        raise InputError(f"{item!r:.60} is no prompt. {_SHAPES}")
    return item
