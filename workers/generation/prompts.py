"""Reads a prompt into a conversation, by the code that reads training rows."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from workers.data.example import BadRow
from workers.data.formats.cells import texts_in
from workers.data.formats.column_names import image_column, is_metadata, plain_name
from workers.data.formats.columns import ColumnConfig, choose_columns, used_columns
from workers.data.formats.conversations import ANSWER_COLUMN, Conversation, Formats, Row, read_prompt
from workers.data.formats.image_cells import looks_like_images
from workers.data.formats.left_out import refuse_left_out
from workers.data.formats.messages import chat_in, is_transcript
from workers.data.python_values import as_cell
from workers.errors import InputError
from workers.generation.prompt_defaults import ColumnMapping, PromptDefaults
from workers.sections import Columns
from workers.tasks.classify import LABEL_NAMES, LABELLED
from workers.tasks.grpo import PROMPT_ONLY

_BESIDE_A_PROMPT = ("system", "tools")
_PLACE = "The prompt cannot be used"
_LEFT_OUT_FIX = "Move it into the prompt, name it as in training, or drop it"


def conversation_of(prompt: Any, defaults: PromptDefaults, images: Any = ()) -> Conversation:
    """Reads a text, a list of messages or a row, with an image or a list of them."""
    images = images if isinstance(images, list | tuple) else [images]
    if any(isinstance(image, str) and not image.strip() for image in images):
        raise InputError("An image's path is empty. Name a file, or leave it out.")
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if images and isinstance(prompt, list) and prompt == [{"role": "user", "content": ""}]:
        prompt = [{"role": "user", "content": [{"type": "image"}] * len(images)}]
    given = as_cell(prompt if isinstance(prompt, dict) else {"messages": prompt})
    row = {name: cell for name, cell in given.items() if cell is not None}
    if isinstance(text := row.get("messages"), str) and not text.lstrip().startswith(("[", "{")):  # no JSON
        row["messages"] = [{"role": "user", "content": text}]
    # Many data sets repeat a message in "prompt".
    if "messages" in row and not set(texts_in(row.pop("prompt", []))) <= set(texts_in(row["messages"])):
        raise InputError(f'{_PLACE}: it has both "prompt" and "messages", which differ. Keep one.')
    if images:
        row["images"] = as_cell(images)
    try:
        return read_prompt_row(_PLACE, row, defaults, _with_images)
    except BadRow as bad:
        raise InputError(f"{_PLACE}: {bad.cause}. {bad.fix}.") from None


def _with_images(row: Row, columns: Columns, _formats: Formats) -> Columns:
    return columns.model_copy(update={"image": "images" if "images" in row else columns.image or "images"})


def read_prompt_row(
    place: str, row: Row, defaults: PromptDefaults, find_images: Callable[[Row, Columns, Formats], Columns]
) -> Conversation:
    """Reads a row like the run's. A reply that ends it is taken for its reference, and plays no part."""
    mapping, ignored = next(iter(defaults.columns), ColumnMapping()), tuple(defaults.ignore_columns)
    config = ColumnConfig(
        mapping.columns, mapping.format, dataset_type=PROMPT_ONLY, ignored=ignored, first_names=frozenset(row)
    )
    if len(row) > 1:
        row = {name: cell for name, cell in row.items() if not config.ignores(name)}
    columns, formats = _prompt_columns(place, row, defaults.columns)
    taken = {*used_columns(columns, formats), *formats, *columns.named}
    columns = columns.model_copy(update={role: role for role in _BESIDE_A_PROMPT if role not in taken})
    columns = find_images(row, columns, formats)
    refuse_left_out(place, row, columns, formats, config, _LEFT_OUT_FIX)

    formats = {"prompt" if role == "text" else role: text for role, text in formats.items()}
    formats.pop("completion", None)
    update = {"prompt": columns.prompt or columns.text, "text": None, "completion": None}
    chat = read_prompt(row, columns.model_copy(update=update), formats, defaults.system)
    if row.get(columns.tools or "") != []:  # which asks for none
        chat = defaults.with_tools(chat)
    return chat if "prompt" in formats else defaults.with_format(chat)


def _prompt_columns(place: str, row: Row, mappings: list[ColumnMapping]) -> tuple[Columns, Formats]:
    """Finds the prompt's columns. Where the completion is missing, a made-up one lets them be recognised."""
    names, chats = list(row), [name for name, cell in row.items() if chat_in(cell, is_reply=False)]
    if "messages" in row and row.keys() <= {"messages", "images", *_BESIDE_A_PROMPT}:
        return Columns(messages="messages"), {}
    for mapping in [*mappings, ColumnMapping()]:
        unanswered = dict.fromkeys(("completion", "chosen", "rejected"))
        columns = mapping.columns.model_copy(update=unanswered) if mapping.columns else None
        format_ = mapping.format.model_copy(update=unanswered) if mapping.format else None
        paired = (columns or Columns()).model_copy(update={"completion": ANSWER_COLUMN})
        for config, extra in ((columns, []), (columns, ["completion"]), (paired, [ANSWER_COLUMN])):
            with suppress(InputError):
                return choose_columns(place, names + extra, ColumnConfig(config, format_), chats=chats)
    if role := next((role for role in ("prompt", "messages") if role in row), None):
        return Columns(**{role: role}), {}
    if (image := image_column(names)) and all(is_metadata(name) for name in names if name != image):
        return Columns(image=image), {}
    trained = mappings[0].columns if mappings else None
    if is_transcript(row.get(chosen := (trained.chosen if trained else None) or "chosen")):
        return Columns(messages=chosen), {}
    if len(names) == 1 and names[0] not in (*_BESIDE_A_PROMPT, "role"):
        return Columns(prompt=names[0]), {}
    # A classifier's run may have found its text's column by these rules, and so saved no mapping.
    unlabelled = [name for name in names if plain_name(name) not in (*LABEL_NAMES, *_BESIDE_A_PROMPT, "role")]
    text = (LABELLED.detect_columns(unlabelled, {"completion"}) or {}).get("prompt")
    if text and not looks_like_images(row[text]):
        return Columns(prompt=text), {}
    raise InputError(
        f"{place}: cannot tell which of the columns {', '.join(names)} has the prompt. "
        'Name them as in training, or head one with "prompt".'
    )
