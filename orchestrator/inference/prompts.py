"""Reads prompts into conversations, by the code that reads training rows."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from orchestrator.dataprep.image_detection import refuse_unnamed_images
from orchestrator.dataprep.in_memory import as_cell
from orchestrator.inference.eval_data import column_mappings
from workers.data.example import BadRow
from workers.data.formats.column_names import image_column, is_metadata, usual_image_column
from workers.data.formats.columns import ColumnConfig, choose_columns, used_columns
from workers.data.formats.conversations import ANSWER_COLUMN, Conversation, Formats, Row, read_prompt
from workers.data.formats.left_out import refuse_left_out
from workers.data.formats.messages import chat_in, is_transcript
from workers.data.readers import ReaderOptions, kind_of, read
from workers.data.readers.record import REPEATED_HEADER
from workers.data.sources import files_of
from workers.errors import InputError
from workers.sections import HUB, Columns, Data, Entry
from workers.storage.encodings import codec_name
from workers.tasks.grpo import PROMPT_ONLY


def conversation_of(prompt: Any, system: str | None, images: Any = ()) -> Conversation:
    """Reads a text, a list of messages, or `{"messages": …, "tools": …}`, with an image or a list of them."""
    images = images if isinstance(images, list | tuple) else [images]
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    row = prompt if isinstance(prompt, dict) else {"messages": prompt}
    if any(isinstance(image, str) and not image.strip() for image in images):
        raise InputError("An image's path is empty. Name a file, or leave it out.")
    if images and isinstance(prompt, list) and prompt == [{"role": "user", "content": ""}]:
        row = {"messages": [{"role": "user", "content": [{"type": "image"}] * len(images)}]}
    try:
        columns = Columns(messages="messages", system="system", tools="tools", image="images")
        return _read_conversation(as_cell({"images": list(images)} | row), columns, {}, system)
    except BadRow as bad:
        raise InputError(f"The prompt cannot be used: {bad.cause}. {bad.fix}.") from None


def read_prompts(
    path: str,
    trained: Data | None,
    system: str | None,
    takes_images: bool,
    expects_images: bool,
    encoding: str | None,
) -> Iterator[Conversation]:
    """Reads a text file's lines, or rows like the run's. A model trained with images `expects_images`."""
    try:
        encoding = codec_name(encoding) if encoding is not None else trained.encoding if trained else None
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
                config = _prompt_config(row, trained)
                row = {name: cell for name, cell in row.items() if not config.ignores(name)}
                if kind_of(file) == ".txt":
                    yield from (conversation_of(line, system) for line in row["text"].split("\n"))
                    continue
                columns, formats = _prompt_columns(place, row, trained)
                if not columns.image and (expects_images or (takes_images and usual_image_column(row))):
                    columns = _with_image(place, row, columns, formats)
                refuse_left_out(place, row, columns, formats, config)
                yield replace(_read_conversation(row, columns, formats, system), folder=folder)
            except BadRow as bad:
                raise InputError(f"{place}: {bad.cause}. {bad.fix}.") from None


def _prompt_config(row: Row, trained: Data | None) -> ColumnConfig:
    """Lets a file of prompts leave out the columns that the run's spec did."""
    mapping = column_mappings(trained)[0] if trained else {}
    ignored = tuple(trained.ignore_columns) if trained else ()
    return ColumnConfig(**mapping, dataset_type=PROMPT_ONLY, ignored=ignored, first_names=frozenset(row))


def _with_image(place: str, row: Row, columns: Columns, formats: Formats) -> Columns:
    used = used_columns(columns, formats)
    unused = {name: cell for name, cell in row.items() if name not in used}
    if not image_column(list(unused)):
        refuse_unnamed_images(place, row, unused)
    name = image_column([name for name, cell in unused.items() if cell])
    return columns.model_copy(update={"image": name})


def _prompt_columns(place: str, row: Row, trained: Data | None) -> tuple[Columns, Formats]:
    """Finds the prompt's columns. Where the completion is missing, a made-up one lets them be recognised."""
    names, chats = list(row), [name for name, cell in row.items() if chat_in(cell, is_reply=False)]
    for mapping in column_mappings(trained) if trained else [{"columns": None, "format": None}]:
        unanswered = dict.fromkeys(("completion", "chosen", "rejected"))
        columns, format_ = (part.model_copy(update=unanswered) if part else None for part in mapping.values())
        paired = (columns or Columns()).model_copy(update={"completion": ANSWER_COLUMN})
        for config, extra in ((columns, []), (columns, ["completion"]), (paired, [ANSWER_COLUMN])):
            with suppress(InputError):
                return choose_columns(place, names + extra, ColumnConfig(config, format_), chats=chats)
    if (image := image_column(names)) and all(is_metadata(name) for name in names if name != image):
        return Columns(image=image), {}
    chosen = (trained.columns.chosen if trained and trained.columns else None) or "chosen"
    if is_transcript(row.get(chosen)):
        return Columns(messages=chosen, tools="tools"), {}
    raise InputError(
        f"{place}: cannot tell which of the columns {', '.join(names)} has the prompt. "
        'Name them as in training, or head one with "prompt".'
    )


def _read_conversation(row: Row, columns: Columns, formats: Formats, system: str | None) -> Conversation:
    """Reads the row's prompt. A reply that ends the row is taken for its reference, and plays no part."""
    renamed = {"prompt" if role == "text" else role: text for role, text in formats.items()}
    renamed.pop("completion", None)
    update = {"prompt": columns.prompt or columns.text, "text": None, "completion": None}
    return read_prompt(row, columns.model_copy(update=update), renamed, system)
