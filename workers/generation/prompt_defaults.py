"""What all of a run's prompts had in common, which a prompt therefore gets unless it brings its own."""

from collections.abc import Iterator
from dataclasses import replace
from string import Formatter
from typing import Any

from pydantic import BaseModel, field_validator

from workers.data.formats.conversations import Conversation
from workers.data.formats.image_cells import SLOT
from workers.data.formats.messages import Message, Tool
from workers.data.readers.record import parse_json
from workers.sections import Columns, Data, Entry, Format
from workers.sections.base import Text

_IMAGE_MARK = "<image>"


class ColumnMapping(BaseModel):
    columns: Columns | None = None
    format: Format | None = None


class PromptDefaults(BaseModel):
    """Keys of generation.json. An export's chat template applies the first three too, in Jinja."""

    system: Text | None = None
    tools: Text | None = None  # as JSON, which keeps the order of keys and the spelling of numbers
    prompt_format: list[str] = []  # the texts around the one column of `data.format.prompt`
    columns: list[ColumnMapping] = []  # by which the run read its files
    ignore_columns: list[str] = []
    labels: tuple[Text, ...] = ()  # of a classifier

    @field_validator("tools")
    @classmethod
    def _is_a_list(cls, text: str | None) -> str | None:
        if text and not isinstance(parse_json(text), list):
            raise ValueError("is no list")
        return text

    @property
    def tool_list(self) -> list[Tool]:
        return list(parse_json(self.tools)) if self.tools else []

    @property
    def prompt_columns(self) -> Iterator[str]:
        """Yields the columns that the run's spec made prompts of."""
        for mapping in self.columns:
            columns, template = (
                mapping.columns or Columns(),
                mapping.format.prompt if mapping.format else None,
            )
            fields = [name for _, name, _, _ in Formatter().parse(template or "")]
            yield from filter(None, [columns.prompt, columns.messages, columns.text, columns.image, *fields])

    def with_tools(self, chat: Conversation) -> Conversation:
        return chat if chat.tools else replace(chat, tools=self.tool_list)

    def with_format(self, chat: Conversation) -> Conversation:
        return replace(chat, messages=list(map(self._formatted, chat.messages)))

    def _formatted(self, message: Message) -> Message:
        """Leaves alone a text that is in the format already, so that none is formatted twice."""
        if not (pieces := self.prompt_format) or message["role"] != "user":
            return message
        images, slot, text = message["content"].rpartition(SLOT)
        has_format = text.startswith(pieces[0]) and text.endswith(pieces[-1])
        if not text or (has_format and all(piece in text for piece in pieces)):
            return message
        return message | {"content": images + slot + text.join(pieces)}


def reading_defaults(data: Data) -> dict[str, Any]:
    """The keys of `PromptDefaults` that follow from how a spec reads its rows."""
    trained = [_mapping(entry) or _mapping(data) for entry in data.entries("train")]
    formats = {mapping.format.prompt if mapping and mapping.format else None for mapping in trained}
    sections: list[Data | Entry] = [data, *data.entries("eval"), *data.entries("train")]
    return {
        "prompt_format": _pieces(formats.pop()) if len(formats) == 1 else [],
        "columns": [mapping.model_dump(exclude_none=True) for mapping in map(_mapping, sections) if mapping],
        "ignore_columns": list(data.ignore_columns),
    }


def _mapping(section: Data | Entry) -> ColumnMapping | None:
    if not (section.columns or section.format):
        return None
    return ColumnMapping(columns=section.columns, format=section.format)


def _pieces(format_string: str | None) -> list[str]:
    """Splits a format string at its column. One text cannot fill several columns, so that gives nothing."""
    pieces, names = [""], set()
    for text, name, _, _ in Formatter().parse((format_string or "").removeprefix(_IMAGE_MARK)):
        pieces[-1] += text
        if name:
            pieces.append("")
            names.add(name)
    return pieces if len(names) == 1 and _IMAGE_MARK not in "".join(pieces) and any(pieces) else []
