"""Rows that are no plain examples: a preference pair, and a prompt whose answer is yet to be sampled."""

from dataclasses import replace
from itertools import takewhile
from typing import Any

from workers.data.cells import as_json
from workers.data.columns import Pieces
from workers.data.example import BadRow
from workers.data.messages import chat_in, is_transcript, read_message
from workers.data.shapes import Conversation, shape
from workers.spec import Columns

PLACEHOLDER = "…"  # for an answer
ANSWER_COLUMN = "\0answer"

Row = dict[str, Any]
Formats = dict[str, Pieces]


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
    return [replace(side, replies=[index for index in side.replies if index >= shared]) for side in sides]


def _side(row: Row, name: str, columns: Columns, formats: Formats, system: str | None) -> Conversation:
    if is_transcript(row.get(name)):
        whole = Columns(messages=name, system=columns.system, tools=columns.tools)
        return _conversation(row, whole, formats, system)
    if not (columns.prompt or columns.messages or "prompt" in formats):
        cause = f'there is no prompt, and column "{name}" is not a whole conversation'
        raise BadRow("malformed", cause, "Name the prompt's column in data.columns")
    if columns.messages and not chat_in(row.get(columns.messages), is_reply=False):
        cause = f'column "{columns.messages}" is not messages that await a reply'
        raise BadRow("malformed", cause, 'Write [{"role": "user", "content": …}]')
    mapping = {"prompt": columns.prompt or columns.messages, "messages": None, "completion": name}
    return _conversation(row, columns.model_copy(update=mapping), formats, system)


def shape_prompt(
    row: Row, columns: Columns, formats: Formats, system: str | None
) -> tuple[Conversation, bool]:
    """Its last reply is the row's reference, if it has one, and else holds the answer's place."""
    has_reference = bool(columns.completion or "completion" in formats)
    if name := columns.messages:
        messages = as_json(row.get(name), f'column "{name}"')
        if isinstance(messages, list) and messages:
            has_reference = read_message(messages[-1], f"message {len(messages)}")[0]["role"] == "assistant"
            row = row | {
                name: messages + [{"role": "assistant", "content": PLACEHOLDER}] * (not has_reference)
            }
    elif not has_reference:
        row, columns = (
            row | {ANSWER_COLUMN: PLACEHOLDER},
            columns.model_copy(update={"completion": ANSWER_COLUMN}),
        )
    conversation = _conversation(row, columns, formats, system)
    return replace(conversation, replies=conversation.replies[-1:]), has_reference


def _conversation(row: Row, columns: Columns, formats: Formats, system: str | None) -> Conversation:
    content = shape(row, columns, formats, system)
    assert isinstance(content, Conversation)
    return content
