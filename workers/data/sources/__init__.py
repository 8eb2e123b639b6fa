"""The files that a spec names, each with how it is read and which of its columns are used."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from workers.data.example import BadRow
from workers.data.formats.column_names import has_pairs, image_column, usual_image_column
from workers.data.formats.columns import ColumnConfig, choose_columns, used_columns
from workers.data.formats.conversations import FormatTemplate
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
    formats: dict[str, FormatTemplate] = field(default_factory=dict)
    asked: ColumnConfig = field(default_factory=ColumnConfig)
    entry: Entry | None = None  # that names it
    entry_number: int = 0
    notes: tuple[str, ...] = ()  # on choices made in reading it
    finds_images: bool = False  # in each row, under any usual name

    @property
    def size(self) -> int:
        return int(info(self.path).size)

    @property
    def folder(self) -> str | None:
        """Where its images' paths start. A stranger's file must not name the user's."""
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
        """What decides its examples, beyond its contents and the `data` section."""
        keys = {"share", "columns", "format", "sheet"}
        settings = self.entry.model_dump(include=keys, exclude_none=True) if self.entry else {}
        settings |= {"entry": self.entry_number} if self.share else {}
        return settings | ({"prose": True} if kind_of(self.path) == ".txt" else {})

    def for_row(self, row: dict[str, Any]) -> "Source":
        """In JSON, images may begin at any row, and one row may have "image" where another has "images"."""
        if not self.finds_images:
            return self
        used = used_columns(self.columns, self.formats)
        name = image_column([name for name, cell in row.items() if cell and name not in used])
        return replace(self, columns=self.columns.model_copy(update={"image": name})) if name else self

    def records(self) -> Iterator[Record]:
        """The one way in which rows are read, for a run as for a preview."""
        return read(self.path, ReaderOptions(self.asked.fits, self.entry.sheet if self.entry else None))


def find_sources(data: Data, dataset_type: DatasetType = SUPERVISED) -> list[Source]:
    """The training files, then the evaluation files. Reads only the start of each."""
    sources = []
    for key in ("train", "eval"):
        for number, entry in enumerate(data.entries(key)):
            notes: list[str] = []
            for path in files_of(f"data.{key}", entry, notes):
                source = _source(path, data, entry, f"data.{key}", dataset_type, notes)
                sources.append(replace(source, entry_number=number, notes=tuple(notes)))
                notes = []
    if data.system and all(source.is_plain_text for source in sources):
        raise InputError(
            f"{sources[0].path} is plain text, which has no place for data.system. Remove that key."
        )
    return sources


def files_of(key: str, entry: Entry, notes: list[str]) -> list[str]:
    """On this machine's disk, or in S3."""
    files = [
        file
        for path in entry.paths
        for file in (
            fetch_files(key, path, entry) if path.startswith(HUB) else find_files(key, path, notes.append)
        )
    ]
    if entry.sheet and (others := [file for file in files if kind_of(file) != ".xlsx"]):
        raise InputError(f"{key}: {others[0]} is not a workbook, so it has no sheet. Remove that key.")
    return files


def _source(
    path: str, data: Data, entry: Entry, key: str, dataset_type: DatasetType, notes: list[str]
) -> Source:
    own = entry.columns or entry.format
    asked = ColumnConfig(entry.columns, entry.format, key) if own else ColumnConfig(data.columns, data.format)
    asked = replace(asked, is_table=kind_of(path) in TABLES, dataset_type=dataset_type)
    records = read(
        path, ReaderOptions(asked.fits, entry.sheet, lambda words: notes.append(f"{path} {words}."))
    )
    row = _first_row(path, records, asked, data.bad_rows)
    names = list(row) if asked.is_table else list(dict.fromkeys([*row, *_later_names(records)]))
    chats = [name for name, cell in row.items() if chat_in(cell, False) or chat_in(cell, True)]
    columns, formats = choose_columns(path, list(row), asked, names, chats)
    columns = _without_namesakes(columns, row, asked)
    for role in asked.columns.named if asked.columns else ():
        if (name := columns.named[role]) not in names:
            notes.append(f'{path} has no "{name}" in its first rows. Check {asked.key}.columns.{role}.')
    used = used_columns(columns, formats)
    unused = tuple(name for name in names if name not in used)
    if dataset_type.is_supervised and has_pairs(list(unused)):
        notes.append(f"{path} has preference pairs. To learn from them, set task: dpo.")
    return Source(path, columns, unused, key == "data.eval", formats, asked, entry)


def _without_namesakes(columns: Columns, row: dict[str, Any], asked: ColumnConfig) -> Columns:
    """A column called history or functions may hold ordinary words, and is then not the model's to see."""
    for role in {"history", "tools"} - set(asked.columns.named if asked.columns else ()):
        cell = row.get(name := getattr(columns, role))
        if name != "tools" and isinstance(cell, str) and cell.strip()[:1] not in "[{":
            columns = columns.model_copy(update={role: None})
    return columns


def _first_row(path: str, records: Iterator[Record], asked: ColumnConfig, bad_rows: str) -> dict[str, Any]:
    """That has the columns."""
    complaint = ""
    doubt: InputError | None = None
    for index, record in enumerate(records):
        try:
            row = record.parse()
            choose_columns(path, list(row), asked, image=usual_image_column(row))
        except BadRow as bad:
            complaint = complaint or ("" if doubt else f"{path} {record.place}: {bad.cause}. {bad.fix}.")
        except InputError as error:  # in JSON, it may be only this row that lacks a column
            doubt = doubt or error
            if asked.is_table or index >= _ROWS_TO_TRY:
                break
        else:
            return row
    if doubt and not (complaint and bad_rows == "error"):
        raise doubt
    raise InputError(complaint or f"{path} has no rows. Add some, or take the file out of the spec.")


def _later_names(records: Iterator[Record]) -> Iterator[str]:
    """In JSON, any row may have columns that the first one lacks."""
    characters = 0
    with suppress(InputError):  # which is reported when the rows are read
        for record in islice(records, _ROWS_TO_TRY):
            with suppress(BadRow):
                yield from record.parse()
            if (characters := characters + len(record.text)) > _CHARACTERS_TO_TRY:
                return
