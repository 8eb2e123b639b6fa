"""Reads a file of prompts."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from orchestrator.dataprep.image_detection import refuse_unnamed_images
from workers.data.example import BadRow
from workers.data.formats.column_names import image_column, usual_image_column
from workers.data.formats.columns import used_columns
from workers.data.formats.conversations import Conversation, Formats, Row
from workers.data.readers import ReaderOptions, kind_of, read
from workers.data.readers.record import REPEATED_HEADER
from workers.data.sources import files_of
from workers.errors import InputError
from workers.generation.prompt_defaults import PromptDefaults
from workers.generation.prompts import conversation_of, read_prompt_row
from workers.sections import HUB, Columns, Entry
from workers.storage.encodings import codec_name


def read_prompts(
    path: str,
    defaults: PromptDefaults,
    takes_images: bool,
    expects_images: bool,
    encoding: str | None,
) -> Iterator[Conversation]:
    """Reads a text file's lines, or rows like the run's. A model trained with images `expects_images`."""
    try:
        encoding = codec_name(encoding) if encoding is not None else None
    except ValueError as error:
        raise InputError(f'--encoding "{encoding}" {error}.') from None
    options = ReaderOptions(encoding=encoding, encoding_setting="--encoding")
    for file in files_of("--file", Entry(path=path), []):
        folder = None if path.startswith(HUB) else file.rpartition("/")[0]
        for record in read(file, options):
            if record.problem == REPEATED_HEADER:
                continue
            place = f"{file} {record.place}"
            try:
                row = record.parse()
                if kind_of(file) == ".txt":
                    yield from (conversation_of(line, defaults) for line in row["text"].split("\n"))
                    continue
                find_images = partial(_with_image, place, takes_images, expects_images)
                yield replace(read_prompt_row(place, row, defaults, find_images), folder=folder)
            except BadRow as bad:
                raise InputError(f"{place}: {bad.cause}. {bad.fix}.") from None


def _with_image(
    place: str, takes_images: bool, expects_images: bool, row: Row, columns: Columns, formats: Formats
) -> Columns:
    if columns.image or not (expects_images or (takes_images and usual_image_column(row))):
        return columns
    used = used_columns(columns, formats)
    unused = {name: cell for name, cell in row.items() if name not in used}
    if not image_column(list(unused)):
        refuse_unnamed_images(place, row, unused)
    name = image_column([name for name, cell in unused.items() if cell])
    return columns.model_copy(update={"image": name})
