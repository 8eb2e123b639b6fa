"""Reads a row as a chosen and a rejected conversation."""

from dataclasses import replace
from itertools import takewhile

from workers.data.example import BadRow
from workers.data.formats.cells import as_json, as_text
from workers.data.formats.conversations import Conversation, Formats, Row, read_conversation, read_messages
from workers.data.formats.messages import Message, chat_in, is_transcript
from workers.sections import Columns


def read_pair(row: Row, columns: Columns, formats: Formats, system: str | None) -> list[Conversation]:
    """Returns the chosen and the rejected conversation. Only what follows their shared prefix is trained."""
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
    prompt_column = columns.prompt or columns.messages
    if is_transcript(row.get(name)):
        _check_has_prompt(row, name, prompt_column, formats)
        whole = Columns(messages=name, system=columns.system, tools=columns.tools, image=columns.image)
        return read_conversation(row, whole, formats, system)
    if not (prompt_column or "prompt" in formats):
        cause = f'there is no prompt, and column "{name}" is not a list of messages that has one'
        raise BadRow("malformed", cause, "Put the prompt in a column of its own, named in data.columns")
    before = _messages_in(row, prompt_column)
    if before[-1]["role"] == "assistant" if before else columns.messages:
        cause = f'column "{prompt_column}" is not messages that await a reply'
        raise BadRow("malformed", cause, 'End them with {"role": "user", "content": …}')
    mapping = {"prompt": prompt_column, "messages": None, "completion": name}
    return read_conversation(row, columns.model_copy(update=mapping), formats, system)


def _check_has_prompt(row: Row, name: str, prompt_column: str | None, formats: Formats) -> None:
    """Checks that a whole conversation includes what the prompt's column has, which it replaces."""
    if "prompt" in formats:
        cause = f'column "{name}" is a whole conversation, which leaves data.format.prompt no place'
        raise BadRow("unsupported", cause, "Remove that key")
    whole = read_messages(as_json(row[name], f'column "{name}"'))
    if before := _messages_in(row, prompt_column):
        before = before[:-1] if before[-1]["role"] == "assistant" else before
        has_it = whole[: len(before)] == before
    else:
        text = as_text(row.get(prompt_column or ""), f'column "{prompt_column}"').strip()
        has_it = any(text in message["content"] for message in whole)
    if not has_it:
        cause = f'column "{name}" is a whole conversation, without what is in "{prompt_column}"'
        raise BadRow("malformed", cause, "Begin it with that, or make it the reply alone")


def _messages_in(row: Row, name: str | None) -> list[Message]:
    return read_messages(chat_in(row.get(name or ""), is_reply=False).get("messages", []))
