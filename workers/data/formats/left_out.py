"""Finds the unused columns that change what a row means, so that none is left out unless the spec says so."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from workers.data.example import BadRow
from workers.data.formats.cells import as_text, texts_in
from workers.data.formats.column_names import (
    LIKELY_ANSWERS,
    first_match,
    is_metadata,
    plain_name,
)
from workers.data.formats.columns import ColumnConfig, used_columns
from workers.data.formats.conversations import Formats, Row
from workers.data.formats.fields import has_content
from workers.data.formats.image_cells import looks_like_images
from workers.data.formats.meanings import (
    ANSWER,
    CHAT,
    IMAGE,
    LABEL,
    PAIR,
    PROMPT_PART,
    RATING,
    RECORDING,
    REPLY,
    Meaning,
    meanings_of,
)
from workers.data.formats.messages import parsed, roles_in
from workers.errors import InputError
from workers.sections import Columns

_RECORDING = re.compile(
    r"(?is)data:(audio|video)/.*|\S.*\.(wav|mp3|flac|ogg|opus|m4a|aac|mp4|mov|avi|mkv|webm)(\?.*)?"
)
_MARK = re.compile(r"<(image|audio|video)>")


def refuse_left_out(
    place: str, row: Row, columns: Columns, formats: Formats, config: ColumnConfig, fix: str = ""
) -> None:
    """`fix` is for a caller who has no spec to change."""
    for name, meaning in left_out(row, columns, formats, config):
        if not _is_left_out_by_mapping(name, meaning, row, config):
            if fix:
                raise InputError(f"{place}: {_cause(name, meaning)}. {fix}.")
            raise left_out_error(place, name, meaning, columns, config)


def left_out_error(
    place: str, name: str, meaning: Meaning, columns: Columns, config: ColumnConfig
) -> InputError:
    is_homeless = columns.messages and meaning.role in ("input", "history")
    fix = "Move it into the messages" if is_homeless else meaning.fix
    fix = fix.format(key=config.key, name=name, messages=columns.messages)
    cause = _cause(name, meaning)
    return InputError(f"{place}: {cause}. {fix}. To leave it out, list it in data.ignore_columns.")


def _cause(name: str, meaning: Meaning) -> str:
    return f'column "{name}" seems to hold {meaning.holds}, which the model would not see'


def _is_left_out_by_mapping(name: str, meaning: Meaning, row: Row, config: ColumnConfig) -> bool:
    """Tells whether the spec chose the other columns, from first rows that have this one too.

    Nobody is taken to mean that of an answer marked false, or of media that the text refers to.
    """
    builds_prompt = config.format and config.format.prompt and meaning.role in ("input", "history")
    is_false = meaning is LABEL and as_text(row[name], "").strip().lower() == "false"
    is_referred_to = meaning in (IMAGE, RECORDING) and any(map(_MARK.search, texts_in(row)))
    is_chosen = name in config.first_names and (config.lists_columns or builds_prompt)
    return bool(is_chosen) and not (is_false or is_referred_to)


def left_out(
    row: Row, columns: Columns, formats: Formats, config: ColumnConfig
) -> Iterator[tuple[str, Meaning]]:
    """Yields each unused column whose cell changes the row's meaning, unless the spec ignores it."""
    is_plain_text = columns.text or "text" in formats
    if is_plain_text and (config.lists_columns or formats or not config.dataset_type.is_supervised):
        return
    used = used_columns(columns, formats)
    for name, cell in row.items():
        if name in used or not has_content(cell) or config.ignores(name):
            continue
        if is_plain_text:  # by the first row, which had no such column
            if first_match([name], *LIKELY_ANSWERS):
                yield name, ANSWER
            continue
        with suppress(BadRow):  # a cell that is not text, and is not needed
            fitting = (
                meaning
                for meaning in meanings_of(name)
                if _applies(meaning, row, columns, config) and meaning.fits(cell)
            )
            meaning = next(fitting, None) or _media_in(name, cell)
            if meaning and not _adds_nothing(cell, meaning, [row[key] for key in row if key in used]):
                yield name, meaning


def _applies(meaning: Meaning, row: Row, columns: Columns, config: ColumnConfig) -> bool:
    if meaning.is_about_reply and not config.dataset_type.is_supervised:
        return False
    if meaning in (REPLY, PAIR):
        return roles_in(row.get(columns.messages or ""))[-1:] in (["user"], ["tool"])
    return not (columns.messages and meaning in (PROMPT_PART, CHAT))


def _media_in(name: str, cell: Any) -> Meaning | None:
    """Recognises media under any name by a file's extension, and a bare URL in a column named for images."""
    if is_metadata(name):
        return None
    cell = parsed(cell)
    if any(
        _RECORDING.fullmatch(item)
        for item in (cell if isinstance(cell, list) else [cell])
        if isinstance(item, str)
    ):
        return RECORDING
    is_named = bool(
        {*plain_name(name).split()} & {"image", "images", "img", "picture", "photo", "screenshot"}
    )
    if not is_named:
        as_text(cell, name)  # which refuses bytes of no known kind
    return IMAGE if looks_like_images(cell, or_any_url=is_named) else None


def _adds_nothing(cell: Any, meaning: Meaning, used_cells: list[Any]) -> bool:
    """Tells whether the model sees all of a cell's text anyway, or the cell is the whole row in one text."""
    if meaning in (LABEL, RATING, REPLY, PAIR):
        return False
    texts, shown = texts_in(parsed(cell)), [text for used in used_cells for text in texts_in(parsed(used))]
    whole, all_shown = " ".join(texts), " ".join(shown)
    is_rendering = meaning is PROMPT_PART and all(text in whole for text in shown)
    return is_rendering or all(text in all_shown for text in texts)
