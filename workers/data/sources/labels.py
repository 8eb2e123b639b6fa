"""Writes class labels as their names, where only a data set's card has those."""

import re
from dataclasses import replace
from typing import Any

from workers.data.example import BadRow
from workers.data.readers import Record
from workers.data.readers.written_numbers import to_json

Labels = dict[str, Any]  # by column: its list of names or, for a column of objects, such a dict again


def with_label_names(record: Record, labels: Labels, is_table: bool) -> Record:
    try:
        text = to_json(_named(record.parse(), labels, is_table))
    except BadRow:  # which is reported with its row
        return record
    # A lone surrogate goes back to its JSON escape, so that the text can be stored.
    return replace(record, text=text.encode(errors="backslashreplace").decode())


def _named(cell: Any, names: Labels | list[str] | None, is_table: bool) -> Any:
    """A number that has no name, such as the -1 of an unlabelled row, leaves the cell empty."""
    if not names:
        return cell
    if isinstance(cell, list):
        return [_named(item, names, is_table) for item in cell]
    if isinstance(names, dict):
        is_object = isinstance(cell, dict)
        return {key: _named(cell[key], names.get(key), is_table) for key in cell} if is_object else cell
    is_text_of_number = is_table and isinstance(cell, str) and re.fullmatch(r"-?[0-9]{1,9}", cell)
    if not (type(cell) is int or is_text_of_number):
        return cell
    return names[int(cell)] if 0 <= int(cell) < len(names) else None
