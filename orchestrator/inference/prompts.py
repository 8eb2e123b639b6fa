"""Reads a file of prompts."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from string import Formatter

from orchestrator.dataprep.image_detection import refuse_unnamed_images
from orchestrator.inference.model_source import ModelSource
from workers.data.example import BadRow
from workers.data.formats.column_names import (
    PROMPT_NAMES,
    first_match,
    image_column,
    matching_names,
    usual_image_column,
)
from workers.data.formats.columns import quoted, used_columns
from workers.data.formats.conversations import Conversation, Formats, Row
from workers.data.formats.image_cells import looks_like_images
from workers.data.formats.messages import is_chat
from workers.data.readers import ReaderOptions, Record, kind_of, read
from workers.data.readers.record import REPEATED_HEADER
from workers.data.sources import files_of
from workers.errors import InputError, nearest
from workers.generation.prompt_defaults import PromptDefaults
from workers.generation.prompts import conversation_of, read_prompt_row
from workers.sections import HUB, Columns, Entry
from workers.storage.encodings import codec_name

Note = Callable[[str], None]

_COLUMN_FIX = "To show the model one column alone, name it with --column."


@dataclass(frozen=True)
class FileRow:
    file: str
    record: Record
    folder: str | None  # that its images' paths start from

    @property
    def place(self) -> str:
        return f"{self.file} {self.record.place}"

    def parse(self) -> Row:
        try:
            return self.record.parse()
        except BadRow as bad:
            raise bad_row_error(self.place, bad) from None


@dataclass(frozen=True)
class PromptFiles:
    """The files that `--file` stands for, and how their rows are read."""

    path: str
    files: list[str]
    options: ReaderOptions

    def rows(self, note: Note = lambda _: None) -> Iterator[FileRow]:
        for file in self.files:
            folder = None if self.path.startswith(HUB) else file.rpartition("/")[0]
            for record in self._records(file, note):
                yield FileRow(file, record, folder)

    def _records(self, file: str, note: Note) -> Iterator[Record]:
        if kind_of(file) == ".txt":  # each line is a prompt, whether or not it is in a paragraph
            for paragraph in read(file, self.options):
                first = int(paragraph.place.removeprefix("line "))
                for number, line in enumerate(paragraph.parse()["text"].split("\n"), first):
                    yield Record(f"line {number}", json.dumps({"prompt": line}))
            return
        for record in read(file, replace(self.options, note=lambda words: note(f"{file} {words}."))):
            if record.problem == REPEATED_HEADER:
                note(f"{file} repeats its header, and such rows are left out.")
            else:
                yield record


def find_prompt_files(
    path: str,
    source: ModelSource,
    column: str | None,
    sheet: str | None,
    encoding: str | None,
    note: Note = lambda _: None,
) -> PromptFiles:
    """`encoding` is by default the run's `data.encoding`."""
    if encoding is None and source.origin:
        encoding = source.origin.spec.data.encoding
    try:
        encoding = codec_name(encoding) if encoding is not None else None
    except ValueError as error:
        raise InputError(f'--encoding "{encoding}" {error}.') from None
    for option, value in (("--file", path), ("--column", column), ("--sheet", sheet)):
        if value is not None and not value.strip():
            raise InputError(f"{option} is empty. Name one.")
    notes: list[str] = []
    files = files_of("--file", Entry(path=path), notes)
    if sheet and (others := [file for file in files if kind_of(file) != ".xlsx"]):
        raise InputError(f"{others[0]} is not a workbook, so it has no sheet. Remove --sheet.")
    for text in notes:
        note(text)
    wanted = [column] if column else [*_trained_names(source.saved), *PROMPT_NAMES, "text"]
    options = ReaderOptions(
        lambda names, _: first_match(names, *wanted) is not None,
        sheet,
        encoding,
        encoding_setting="--encoding",
        sheet_setting='--sheet "{}"',
    )
    return PromptFiles(path, files, options)


def _trained_names(defaults: PromptDefaults) -> Iterator[str]:
    """Yields the columns that the run's prompts were made of."""
    for mapping in defaults.columns:
        columns, template = mapping.columns or Columns(), mapping.format.prompt if mapping.format else None
        fields = [name for _, name, _, _ in Formatter().parse(template or "")]
        yield from filter(None, [columns.prompt, columns.messages, columns.text, columns.image, *fields])


@dataclass(frozen=True)
class PromptReader:
    """Makes a conversation of a row like the run's, or of one named column."""

    defaults: PromptDefaults
    takes_images: bool
    expects_images: bool  # as a model does that was trained with them
    column: str | None = None

    def read(self, given: FileRow, row: Row, shown: set[str] | None = None) -> Conversation:
        """Raises `BadRow` for a fault of this row alone.

        A column that seems to belong to the prompt, and is no part of it, is refused. It is left out instead
        for a caller who gives `shown`, to be told of the columns that the model sees.
        """
        if kind_of(given.file) == ".txt":
            if shown is not None:
                shown.add("prompt")
            return conversation_of(row["prompt"], self.defaults)
        defaults, names = self.defaults, {name: name for name in row}
        if self.column:
            names = self._by_role(row, find_column(given.place, self.column, list(row)))
            defaults = defaults.model_copy(update={"columns": [], "ignore_columns": []})
        cells, used = {key: row[name] for key, name in names.items()}, set[str]()

        def find_images(row: Row, columns: Columns, formats: Formats) -> Columns:
            columns = self._with_image(given.place, row, columns, formats)
            formats = {role: text for role, text in formats.items() if role != "completion"}
            in_prompt = used_columns(columns.model_copy(update={"completion": None}), formats)
            used.update(key for key in row if key in in_prompt)
            return columns

        try:
            conversation = read_prompt_row(given.place, cells, defaults, find_images)
        except InputError as error:
            if shown is None or not used:
                raise InputError(f"{error} {_COLUMN_FIX}" if len(row) > 1 else str(error)) from None
            cells = {key: cell for key, cell in cells.items() if key in used}
            conversation = read_prompt_row(given.place, cells, defaults, find_images)
        if shown is not None:
            shown.update(names[key] for key in used)
        return replace(conversation, folder=given.folder)

    def _by_role(self, row: Row, chosen: str) -> dict[str, str]:
        """Gives the chosen column its role, beside the column of the row's images."""
        if self.takes_images and looks_like_images(row[chosen]):
            return {"image": chosen}
        trained = [mapping.columns.image for mapping in self.defaults.columns if mapping.columns]
        others = [name for name in row if name != chosen]
        image = first_match(others, *filter(None, trained)) or image_column(others)
        names = {"messages" if is_chat(row[chosen]) else "prompt": chosen}
        return names | {"image": image} if image and self.takes_images else names

    def _with_image(self, place: str, row: Row, columns: Columns, formats: Formats) -> Columns:
        if columns.image or not (self.expects_images or (self.takes_images and usual_image_column(row))):
            return columns
        used = used_columns(columns, formats)
        unused = {name: cell for name, cell in row.items() if name not in used}
        if not image_column(list(unused)):
            refuse_unnamed_images(place, row, unused)
        name = image_column([name for name, cell in unused.items() if cell])
        return columns.model_copy(update={"image": name})


def find_column(place: str, wanted: str, names: list[str]) -> str:
    if len(matches := matching_names(names, wanted)) == 1:
        return matches[0]
    match = next(iter(matches), None) or nearest(wanted, names)
    fix = f'Did you mean "{match}"?' if match else "Name one of those."
    raise InputError(f'{place}: --column is "{wanted}", but the columns are {quoted(names)}. {fix}')


def bad_row_error(place: str, bad: BadRow) -> InputError:
    return InputError(f"{place}: {bad.cause}. {bad.fix}.")
