"""Opens a data file: its first rows decide which columns are used."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice

from workers.data.example import BadRow
from workers.data.formats.column_names import PROMPT_NAMES, first_match, has_pairs, image_column
from workers.data.formats.columns import ColumnConfig, UnknownColumns, choose_columns, used_columns
from workers.data.formats.conversations import Row
from workers.data.formats.dataset_type import DatasetType
from workers.data.formats.guesses import with_guesses
from workers.data.formats.image_cells import looks_like_images
from workers.data.formats.messages import chat_in, roles_in
from workers.data.readers import TABLES, ReaderOptions, Record, kind_of, read
from workers.data.readers.record import REPEATED_HEADER
from workers.data.readers.table import HEADER_WITHIN, filled
from workers.data.sources.source import Source
from workers.errors import InputError
from workers.sections import Columns, Data, Entry

_ROWS_TO_TRY = 1000
_CHARACTERS_TO_TRY = 1 << 19  # within one read of the file
_NOT_A_NAME = re.compile(r"\s*\d|.*:\s*$")  # as in the titles `Exported,2024` and `By:,Ann`


def open_source(
    path: str, data: Data, entry: Entry, key: str, dataset_type: DatasetType, notes: list[str]
) -> Source:
    section, where = (entry, key) if entry.columns or entry.format else (data, "data")
    is_table, ignored = kind_of(path) in TABLES, tuple(data.ignore_columns)
    config = ColumnConfig(section.columns, section.format, where, is_table, dataset_type, ignored)
    options = ReaderOptions(
        config.fits, entry.sheet, data.encoding, lambda words: notes.append(f"{path} {words}.")
    )
    records = read(path, options)
    row = _first_row(path, records, config, data.bad_rows)
    names = list(row) if config.is_table else list(dict.fromkeys([*row, *_later_names(records)]))
    config = replace(config, first_names=frozenset(names))
    columns, formats = choose_columns(path, list(row), config, names, _chats(row))
    columns = _without_false_matches(columns, row, config)
    if dataset_type.has_labels and not config.lists_columns:
        _refuse_images_as_text(path, columns, row, config.key)
    for role in config.columns.named if config.columns else ():
        if (name := columns.named[role]) not in names:
            notes.append(f'{path} has no "{name}" in its first rows. Check {config.key}.columns.{role}.')
    used = used_columns(columns, formats)
    unused = tuple(name for name in names if name not in used and not config.ignores(name))
    if dataset_type.is_supervised and has_pairs(list(unused)):
        notes.append(f"{path} has preference pairs. To learn from them, set task: dpo.")
    return Source(path, columns, unused, key == "data.eval", formats, config, entry, encoding=data.encoding)


def _chats(row: Row) -> list[str]:
    return [name for name, cell in row.items() if roles_in(cell) or chat_in(cell, is_reply=True)]


def _without_false_matches(columns: Columns, row: Row, config: ColumnConfig) -> Columns:
    """Unmaps a column that is called history or functions, but holds ordinary text."""
    for role in {"history", "tools"} - set(config.columns.named if config.columns else ()):
        cell = row.get(name := getattr(columns, role))
        if name != "tools" and isinstance(cell, str) and cell.strip()[:1] not in "[{":
            columns = columns.model_copy(update={role: None})
    return columns


def _refuse_images_as_text(path: str, columns: Columns, row: Row, key: str) -> None:
    """A classifier's text may be any column beside its labels, and file names often give the label away."""
    if not (name := columns.prompt) or first_match([name], *PROMPT_NAMES):
        return
    if looks_like_images(row[name], or_any_url=bool(image_column([name]))):
        fix = f"Set {key}.columns to {{image: {name}, completion: {columns.completion}}}"
        raise InputError(f'{path}: column "{name}" seems to hold images. {fix}, for a vision-language model.')


def _first_row(path: str, records: Iterator[Record], config: ColumnConfig, bad_rows: str) -> Row:
    """Returns the first row whose columns can be mapped to roles."""
    row_error = ""
    column_error: InputError | None = None
    for index, record in enumerate(records):
        try:
            row = record.parse()
            choose_columns(path, list(row), config, chats=_chats(row))
        except BadRow as bad:
            if not (row_error or column_error or bad.reason == REPEATED_HEADER):
                row_error = f"{path} {record.place}: {bad.cause}. {bad.fix}."
        except InputError as error:  # in JSON, it may be only this row that lacks a column
            if not column_error:
                column_error = (
                    with_guesses(error, row, config) if isinstance(error, UnknownColumns) else error
                )
                if config.is_table:
                    lower = _lower_header(chain([record], records), config)
                    column_error = _doubting_header(column_error, list(row), lower)
            if config.is_table or index >= _ROWS_TO_TRY:
                break
        else:
            return row
    if column_error and not (row_error and bad_rows == "error"):
        raise column_error
    raise InputError(row_error or f"{path} has no rows. Add some, or take the file out of the spec.")


def _lower_header(records: Iterator[Record], config: ColumnConfig) -> Record | None:
    """Finds a row near the top whose cells are the names that the header lacks."""
    with suppress(InputError):  # the first fault is the one to report
        for record in islice(records, HEADER_WITHIN):
            with suppress(BadRow):
                if config.fits(filled(list(record.parse().values())), []):
                    return record
    return None


def _doubting_header(error: InputError, names: list[str], lower: Record | None) -> InputError:
    """Says so if the header may be a title. With both signs of that, `init` is left nothing to guess from."""
    is_odd = any(map(_NOT_A_NAME.match, names))
    if not (lower or is_odd):
        return error
    doubt = "The header is the first row that is as wide as the table. "
    doubt += (
        f"If {lower.place} is meant, delete the rows above it" if lower else "If it is a title, delete it"
    )
    if not isinstance(error, UnknownColumns) or (lower and is_odd):
        return InputError(f"{error} {doubt}.")
    error.args, error.doubt = (f"{error} {doubt}.",), doubt
    return error


def _later_names(records: Iterator[Record]) -> Iterator[str]:
    """Yields the column names of the next rows, since in JSON any row may add some."""
    characters = 0
    with suppress(InputError):  # which is reported when the rows are read
        for record in islice(records, _ROWS_TO_TRY):
            with suppress(BadRow):
                yield from record.parse()
            if (characters := characters + len(record.text)) > _CHARACTERS_TO_TRY:
                return
