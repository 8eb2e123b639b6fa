"""Rows that are no plain examples: a preference pair, and a prompt whose answer is yet to be sampled."""

from dataclasses import replace
from itertools import takewhile
from typing import Any

from workers.data.cells import as_json, as_text
from workers.data.columns import Pieces
from workers.data.example import BadRow
from workers.data.messages import Message, chat_in, is_transcript, read_message
from workers.data.shapes import Conversation, shape
from workers.spec import Columns

PLACEHOLDER = "…"  # for an answer
ANSWER_COLUMN = "\0answer"

Row = dict[str, Any]
Formats = dict[str, Pieces]


def conversations(
    row: Row, columns: Columns, formats: Formats, system: str | None, task: str
) -> list[Conversation]:
    """Of a row that is not plain text."""
    if task == "dpo":
        return shape_pair(row, columns, formats, system)
    if task == "grpo":
        return [shape_prompt(row, columns, formats, system)[0]]
    return [_conversation(row, columns, formats, system)]


def shape_pair(row: Row, columns: Columns, formats: Formats, system: str | None) -> list[Conversation]:
    """The chosen conversation and the rejected one. What is trained begins where they part."""
    names = str(columns.chosen), str(columns.rejected)
    sides = [_side(row, name, columns, formats, system) for name in names]
    chosen, rejected = (side.messages for side in sides)
    both = f'"{names[0]}" and "{names[1]}"'
    if chosen == rejected:
        raise BadRow("no_preference", f"the columns {both} are the same", "Change one")
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(chosen, rejected, strict=False))))
    if not all(shared in side.replies for side in sides):
        raise BadRow("malformed", f"the columns {both} do not part at a reply", "Give them the same prompt")
    if sides[0].images != sides[1].images:
        raise BadRow("image", f"the columns {both} have different images", "Give them the same")
    return [replace(side, replies=[index for index in side.replies if index >= shared]) for side in sides]


def _side(row: Row, name: str, columns: Columns, formats: Formats, system: str | None) -> Conversation:
    asking = columns.prompt or columns.messages
    if is_transcript(row.get(name)):
        _check_has_prompt(row, name, asking, formats)
        whole = Columns(messages=name, system=columns.system, tools=columns.tools, image=columns.image)
        return _conversation(row, whole, formats, system)
    if not (asking or "prompt" in formats):
        cause = f'there is no prompt, and column "{name}" is not a list of messages that has one'
        raise BadRow("malformed", cause, "Put the prompt in a column of its own, named in data.columns")
    before = _messages_in(row, asking)
    if before[-1]["role"] == "assistant" if before else columns.messages:
        cause = f'column "{asking}" is not messages that await a reply'
        raise BadRow("malformed", cause, 'End them with {"role": "user", "content": …}')
    mapping = {"prompt": asking, "messages": None, "completion": name}
    return _conversation(row, columns.model_copy(update=mapping), formats, system)


def _check_has_prompt(row: Row, name: str, asking: str | None, formats: Formats) -> None:
    """A whole conversation stands for the prompt's column too, so that may hold nothing more."""
    if "prompt" in formats:
        cause = f'column "{name}" is a whole conversation, which leaves data.format.prompt no place'
        raise BadRow("unsupported", cause, "Remove that key")
    whole = _read(as_json(row[name], f'column "{name}"'))
    if before := _messages_in(row, asking):
        before = before[:-1] if before[-1]["role"] == "assistant" else before
        has_it = whole[: len(before)] == before
    else:
        text = as_text(row.get(asking or ""), f'column "{asking}"').strip()
        has_it = any(text in message["content"] for message in whole)
    if not has_it:
        cause = f'column "{name}" is a whole conversation, without what is in "{asking}"'
        raise BadRow("malformed", cause, "Begin it with that, or make it the reply alone")


def _messages_in(row: Row, name: str | None) -> list[Message]:
    return _read(chat_in(row.get(name or ""), is_reply=False).get("messages", []))


def _read(messages: list[Any]) -> list[Message]:
    return [read_message(one, f"message {number}")[0] for number, one in enumerate(messages, 1)]


def shape_prompt(
    row: Row, columns: Columns, formats: Formats, system: str | None
) -> tuple[Conversation, bool]:
    """Its last reply is the row's reference, if it has one, and else holds the answer's place."""
    given = as_text(row.get(columns.completion or ""), f'column "{columns.completion}"')
    has_reference = bool(given.strip()) or "completion" in formats
    if columns.messages:
        messages = as_json(row.get(columns.messages), f'column "{columns.messages}"')
        if isinstance(messages, list) and messages and _read(messages)[-1]["role"] != "assistant":
            row = row | {columns.messages: messages}
            columns = columns.model_copy(update={"prompt": columns.messages, "messages": None})
        else:
            has_reference = True
    if not has_reference:
        row = row | {ANSWER_COLUMN: PLACEHOLDER}
        columns = columns.model_copy(update={"completion": ANSWER_COLUMN})
    conversation = _conversation(row, columns, formats, system)
    return replace(conversation, replies=conversation.replies[-1:]), has_reference


def _conversation(row: Row, columns: Columns, formats: Formats, system: str | None) -> Conversation:
    content = shape(row, columns, formats, system)
    assert isinstance(content, Conversation)
    return content
