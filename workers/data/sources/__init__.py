"""The files that a spec names, each with how it is read and which of its columns are used."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from workers.data.example import BadRow
from workers.data.formats.column_names import has_pairs, image_column, usual_image_column
from workers.data.formats.columns import ColumnConfig, choose_columns, used_columns
from workers.data.formats.conversations import Formats, Row
from workers.data.formats.dataset_type import SUPERVISED, DatasetType
from workers.data.formats.messages import chat_in
from workers.data.readers import TABLES, ReaderOptions, Record, kind_of, read
from workers.data.sources.files import find_files
from workers.data.sources.hub import fetch_files
from workers.errors import InputError
from workers.sections import HUB, Columns, Data, Entry
from workers.storage import info

_ROWS_TO_TRY = 1000
_CHARACTERS_TO_TRY = 1 << 19  # within one read of the file


@dataclass(frozen=True)
class Source:
    path: str
    columns: Columns
    unused: tuple[str, ...] = ()  # the other columns of its first rows
    held_out: bool = False  # named by data.eval
    formats: Formats = field(default_factory=dict)
    config: ColumnConfig = field(default_factory=ColumnConfig)
    entry: Entry | None = None  # that names it
    entry_number: int = 0
    notes: tuple[str, ...] = ()  # on choices made in reading it
    finds_images: bool = False  # in each row, under any usual name

    @property
    def size(self) -> int:
        return int(info(self.path).size)

    @property
    def folder(self) -> str | None:
        """The folder that its image paths start from. A Hub data set has none: it may name no local file."""
        is_foreign = self.entry and any(path.startswith(HUB) for path in self.entry.paths)
        return None if is_foreign else self.path.rpartition("/")[0]

    @property
    def is_plain_text(self) -> bool:
        return bool(self.columns.text or "text" in self.formats)

    @property
    def share(self) -> float | None:
        return self.entry.share if self.entry else None

    @property
    def own_settings(self) -> dict[str, Any]:
        """The settings that decide its examples, beyond its contents and the `data` section."""
        keys = {"share", "columns", "format", "sheet"}
        settings = self.entry.model_dump(include=keys, exclude_none=True) if self.entry else {}
        settings |= {"entry": self.entry_number} if self.share else {}
        return settings | ({"prose": True} if kind_of(self.path) == ".txt" else {})

    def for_row(self, row: Row) -> "Source":
        """Finds this row's image column, since JSON rows may differ in having one and in its name."""
        if not self.finds_images:
            return self
        used = used_columns(self.columns, self.formats)
        name = image_column([name for name, cell in row.items() if cell and name not in used])
        return replace(self, columns=self.columns.model_copy(update={"image": name})) if name else self

    def records(self) -> Iterator[Record]:
        return read(self.path, ReaderOptions(self.config.fits, self.entry.sheet if self.entry else None))

    def count_rows(self) -> int:
        return sum(1 for _ in self.records())


def find_sources(data: Data, dataset_type: DatasetType = SUPERVISED) -> list[Source]:
    """Opens the training files, then the evaluation files. Reads only the start of each."""
    sources = []
    for key in ("train", "eval"):
        for number, entry in enumerate(data.entries(key)):
            notes: list[str] = []
            for path in files_of(f"data.{key}", entry, notes):
                source = _source(path, data, entry, f"data.{key}", dataset_type, notes)
                sources.append(replace(source, entry_number=number, notes=tuple(notes)))
                notes = []
    if data.system and all(source.is_plain_text for source in sources):
        path = sources[0].path
        raise InputError(f"{path} is plain text, which has no place for data.system. Remove that key.")
    return sources


def files_of(key: str, entry: Entry, notes: list[str]) -> list[str]:
    """Lists an entry's files, on this machine's disk or in S3. Those on the Hub are downloaded."""
    files = []
    for path in entry.paths:
        is_on_hub = path.startswith(HUB)
        files += fetch_files(key, path, entry) if is_on_hub else find_files(key, path, notes.append)
    if entry.sheet and (others := [file for file in files if kind_of(file) != ".xlsx"]):
        raise InputError(f"{key}: {others[0]} is not a workbook, so it has no sheet. Remove that key.")
    return files


def _source(
    path: str, data: Data, entry: Entry, key: str, dataset_type: DatasetType, notes: list[str]
) -> Source:
    section, where = (entry, key) if entry.columns or entry.format else (data, "data")
    config = ColumnConfig(section.columns, section.format, where, kind_of(path) in TABLES, dataset_type)
    options = ReaderOptions(config.fits, entry.sheet, lambda words: notes.append(f"{path} {words}."))
    records = read(path, options)
    row = _first_row(path, records, config, data.bad_rows)
    names = list(row) if config.is_table else list(dict.fromkeys([*row, *_later_names(records)]))
    chats = [name for name, cell in row.items() if chat_in(cell, False) or chat_in(cell, True)]
    columns, formats = choose_columns(path, list(row), config, names, chats)
    columns = _without_false_matches(columns, row, config)
    for role in config.columns.named if config.columns else ():
        if (name := columns.named[role]) not in names:
            notes.append(f'{path} has no "{name}" in its first rows. Check {config.key}.columns.{role}.')
    used = used_columns(columns, formats)
    unused = tuple(name for name in names if name not in used)
    if dataset_type.is_supervised and has_pairs(list(unused)):
        notes.append(f"{path} has preference pairs. To learn from them, set task: dpo.")
    return Source(path, columns, unused, key == "data.eval", formats, config, entry)


def _without_false_matches(columns: Columns, row: Row, config: ColumnConfig) -> Columns:
    """Unmaps a column that is called history or functions, but holds ordinary text."""
    for role in {"history", "tools"} - set(config.columns.named if config.columns else ()):
        cell = row.get(name := getattr(columns, role))
        if name != "tools" and isinstance(cell, str) and cell.strip()[:1] not in "[{":
            columns = columns.model_copy(update={role: None})
    return columns


def _first_row(path: str, records: Iterator[Record], config: ColumnConfig, bad_rows: str) -> Row:
    """Returns the first row whose columns can be mapped to roles."""
    row_error = ""
    column_error: InputError | None = None
    for index, record in enumerate(records):
        try:
            row = record.parse()
            choose_columns(path, list(row), config, image=usual_image_column(row))
        except BadRow as bad:
            if not (row_error or column_error):
                row_error = f"{path} {record.place}: {bad.cause}. {bad.fix}."
        except InputError as error:  # in JSON, it may be only this row that lacks a column
            column_error = column_error or error
            if config.is_table or index >= _ROWS_TO_TRY:
                break
        else:
            return row
    if column_error and not (row_error and bad_rows == "error"):
        raise column_error
    raise InputError(row_error or f"{path} has no rows. Add some, or take the file out of the spec.")


def _later_names(records: Iterator[Record]) -> Iterator[str]:
    """Yields the column names of the next rows, since in JSON any row may add some."""
    characters = 0
    with suppress(InputError):  # which is reported when the rows are read
        for record in islice(records, _ROWS_TO_TRY):
            with suppress(BadRow):
                yield from record.parse()
            if (characters := characters + len(record.text)) > _CHARACTERS_TO_TRY:
                return
