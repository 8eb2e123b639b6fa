"""Prompts as conversations that await their last reply, made by the code that reads training rows."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from orchestrator.dataprep.image_detection import refuse_unnamed_images
from orchestrator.dataprep.in_memory import as_cell
from orchestrator.inference.eval_data import mappings
from workers.data.example import BadRow
from workers.data.formats.column_names import image_column, is_metadata, usual_image_column
from workers.data.formats.columns import ColumnConfig, choose_columns, used_columns
from workers.data.formats.conversations import ANSWER_COLUMN, Conversation, FormatTemplate, read_prompt
from workers.data.formats.messages import chat_in, is_transcript
from workers.data.readers import kind_of, read
from workers.data.sources import files_of
from workers.errors import InputError
from workers.sections import HUB, Columns, Data, Entry


def conversation_of(prompt: Any, system: str | None, images: Sequence[Any] = ()) -> Conversation:
    """From a text, a list of messages, or `{"messages": …, "tools": …}`."""
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    row = prompt if isinstance(prompt, dict) else {"messages": prompt}
    if any(isinstance(image, str) and not image.strip() for image in images):
        raise InputError("An image's path is empty. Name a file, or leave it out.")
    if images and isinstance(prompt, list) and prompt == [{"role": "user", "content": ""}]:
        row = {"messages": [{"role": "user", "content": [{"type": "image"}] * len(images)}]}
    try:
        columns = Columns(messages="messages", tools="tools", image="images")
        return _awaiting(as_cell({"images": list(images)} | row), columns, {}, system)
    except BadRow as bad:
        raise InputError(f"The prompt cannot be used: {bad.cause}. {bad.fix}.") from None


def read_prompts(
    path: str, trained: Data | None, system: str | None, sees: bool, expects: bool
) -> Iterator[Conversation]:
    """Each line of a text file, or rows like the run's, with or without their answers.

    A model that `sees` images `expects` them if it was trained with some.
    """
    for file in files_of("--file", Entry(path=path), []):
        for record in read(file):
            try:
                row = record.parse()
                if kind_of(file) == ".txt":
                    yield from (conversation_of(line, system) for line in row["text"].split("\n"))
                else:
                    columns, formats = _parts(f"{file} {record.place}", row, trained)
                    if not columns.image and (expects or (sees and usual_image_column(row))):
                        columns = _with_image(f"{file} {record.place}", row, columns, formats)
                    asked = _awaiting(row, columns, formats, system)
                    folder = None if path.startswith(HUB) else file.rpartition("/")[0]
                    yield replace(asked, folder=folder)
            except BadRow as bad:
                raise InputError(f"{file} {record.place}: {bad.cause}. {bad.fix}.") from None


def _with_image(
    place: str, row: dict[str, Any], columns: Columns, formats: dict[str, FormatTemplate]
) -> Columns:
    used = used_columns(columns, formats)
    unused = {name: cell for name, cell in row.items() if name not in used}
    if not image_column(list(unused)):
        refuse_unnamed_images(place, row, unused)
    name = image_column([name for name, cell in unused.items() if cell])
    return columns.model_copy(update={"image": name})


def _parts(
    place: str, row: dict[str, Any], trained: Data | None
) -> tuple[Columns, dict[str, FormatTemplate]]:
    """Where the answer is missing, a made-up column lets the rest be recognised."""
    names, chats = list(row), [name for name, cell in row.items() if chat_in(cell, is_reply=False)]
    for mapping in mappings(trained) if trained else [{"columns": None, "format": None}]:
        unanswered = dict.fromkeys(("completion", "chosen", "rejected"))
        columns, format_ = (one and one.model_copy(update=unanswered) for one in mapping.values())
        paired = (columns or Columns()).model_copy(update={"completion": ANSWER_COLUMN})
        for asked, more in ((columns, []), (columns, ["completion"]), (paired, [ANSWER_COLUMN])):
            with suppress(InputError):
                return choose_columns(place, names + more, ColumnConfig(asked, format_), chats=chats)
    if (image := image_column(names)) and all(is_metadata(name) for name in names if name != image):
        return Columns(image=image), {}
    chosen = trained.columns.chosen if trained and trained.columns else None
    if is_transcript(row.get(chosen := chosen or "chosen")):
        return Columns(messages=chosen, tools="tools"), {}
    raise InputError(
        f"{place}: cannot tell which of the columns {', '.join(names)} has the prompt. "
        'Name them as in training, or head one with "prompt".'
    )


def _awaiting(
    row: dict[str, Any], columns: Columns, formats: dict[str, FormatTemplate], system: str | None
) -> Conversation:
    """A reply that ends the row is taken for its reference, and plays no part."""
    formats = {
        "prompt" if role == "text" else role: pieces
        for role, pieces in formats.items()
        if role != "completion"
    }
    update = {"prompt": columns.prompt or columns.text, "text": None, "completion": None}
    return read_prompt(row, columns.model_copy(update=update), formats, system)
