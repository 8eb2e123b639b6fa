"""Turns a row into a conversation or a piece of plain text."""

from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from workers.data.example import BadRow
from workers.data.formats.cells import as_filled_text, as_json, as_text
from workers.data.formats.image_cells import SLOT, images_in, place_images
from workers.data.formats.messages import Message, Tool, chat_in, is_chat, read_message, read_tools
from workers.sections import Columns

ANSWER_COLUMN = "\0answer"  # added to a row that has a prompt and no completion

Row = dict[str, Any]
FormatTemplate = tuple[tuple[str, str | None], ...]  # of a format string: some text, then a column's name
Formats = dict[str, FormatTemplate]  # by role
_ChatTurn = tuple[Message, bool]  # and whether it is trained


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]  # ends with a reply that is trained
    replies: list[int]  # which of them are trained
    tools: list[Tool] = field(default_factory=list)
    images: list[str] = field(default_factory=list)  # a path or URI for each `SLOT` in the messages
    folder: str | None = ""  # as in `ImageRef`
    has_reference: bool = True  # False if the last reply only holds a completion's place

    @property
    def opening(self) -> list[str]:
        """Everything up to the user's first message: rows that share it are held out together."""
        roles = [message["role"] for message in self.messages]
        return [message["content"] for message in self.messages[: roles.index("user") + 1]]

    @property
    def is_weighted(self) -> bool:
        """Whether any reply is there only as context."""
        answered = self.messages[len(self.opening) :]
        return sum(message["role"] == "assistant" for message in answered) > len(self.replies)

    @property
    def prompt(self) -> str:
        return str(next(turn["content"] for turn in reversed(self.messages) if turn["role"] == "user"))


def texts_of(content: Conversation | str) -> list[str]:
    return [content] if isinstance(content, str) else [turn["content"] for turn in content.messages]


def read_row(row: Row, columns: Columns, formats: Formats, default_system: str | None) -> Conversation | str:
    if "text" in formats or columns.text:
        return _role_text(row, "text", columns, formats)
    offered = row.get(columns.tools or ""), columns.tools
    column = f'column "{columns.image}"' if columns.image else ""
    listed = images_in(row.get(columns.image), column) if columns.image else []
    if columns.messages:
        turns = _chat(as_json(_cell(row, columns.messages), f'column "{columns.messages}"'), columns.messages)
    else:
        prompt_chat = chat_in(row.get(columns.prompt), is_reply=False) if columns.prompt else {}
        offered = (prompt_chat["tools"], columns.prompt) if prompt_chat.get("tools") else offered
        turns = _history(row, columns.history) + _exchange(row, prompt_chat, columns, formats, bool(listed))

    system = _format(row, formats["system"]) if "system" in formats else _optional(row, columns.system)
    if turns and turns[0][0]["role"] == "system":
        if system.strip() and system != turns[0][0]["content"]:
            raise BadRow("malformed", "the row has two different system prompts", "Keep one")
    elif content := system if system.strip() else default_system:
        turns.insert(0, ({"role": "system", "content": content}, False))

    roles = [message["role"] for message, _ in turns]
    first_user = roles.index("user") if "user" in roles else len(roles)
    if not (replies := [index for index in range(first_user, len(turns)) if turns[index][1]]):
        if "assistant" in roles[first_user:]:
            raise BadRow("no_reply", 'every reply has the "weight" 0', "Give one the weight 1")
        raise BadRow("no_reply", "no assistant message follows a user message", "Add the reply")
    tools = read_tools(offered[0], f'column "{offered[1]}"') if offered[1] else []
    messages = [message for message, _ in turns]
    images = place_images(messages, listed, column)
    messages = messages[: replies[-1] + 1]  # nothing is learned from what follows the last reply
    shown = sum(message["content"].count(SLOT) for message in messages) if images else 0
    return Conversation(messages, replies, tools, images[:shown])


def _exchange(
    row: Row, prompt_chat: dict[str, Any], columns: Columns, formats: Formats, has_images: bool
) -> list[_ChatTurn]:
    """Reads a prompt and a completion. Either may be messages; only the completion's are trained."""
    if prompt_chat:
        turns = [(message, False) for message, _ in _chat(prompt_chat["messages"], columns.prompt)]
    elif not (columns.prompt or "prompt" in formats or has_images):
        raise BadRow("empty", f'column "{columns.image}" is empty, and there is no prompt', "Fill it in")
    else:
        may_be_empty = has_images and "prompt" not in formats
        text = _optional(row, columns.prompt) if may_be_empty else _role_text(row, "prompt", columns, formats)
        more = _optional(row, columns.input)
        turns = [({"role": "user", "content": f"{text}\n\n{more}" if more.strip() else text}, False)]
    if columns.completion and (reply := chat_in(row.get(columns.completion), is_reply=True)):
        return turns + _chat(reply["messages"], columns.completion)
    return [*turns, ({"role": "assistant", "content": _role_text(row, "completion", columns, formats)}, True)]


def _history(row: Row, name: str | None) -> list[_ChatTurn]:
    what = f'column "{name}"'
    pairs = (as_json(row.get(name), what) if name else None) or []
    if not (isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs)):
        raise BadRow("malformed", f"{what} is not a list of pairs", 'Write [["question", "answer"], …]')
    return [
        ({"role": role, "content": as_filled_text(text, f"a part of {what}")}, role == "assistant")
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _chat(value: Any, name: str | None) -> list[_ChatTurn]:
    if value is None:
        raise BadRow("empty", f'column "{name}" is empty', "Fill it in")
    if not isinstance(value, list):
        raise BadRow("malformed", f'column "{name}" is not a list', 'Write [{"role": …, "content": …}, …]')
    return _in_order_of_calls(_read_each(value))


def _read_each(messages: list[Any]) -> list[_ChatTurn]:
    return [read_message(message, f"message {number}") for number, message in enumerate(messages, 1)]


def _in_order_of_calls(turns: list[_ChatTurn]) -> list[_ChatTurn]:
    """Sorts tool results as their calls are, since most templates link the two by position alone."""
    ordered: list[_ChatTurn] = []
    for are_results, run in groupby(turns, key=lambda turn: turn[0]["role"] == "tool"):
        group = list(run)
        calls = ordered[-1][0].get("tool_calls", []) if are_results and ordered else []
        ids = [str(call["id"]) for call in calls if "id" in call]
        if all(message.get("tool_call_id") in ids for message, _ in group):
            group.sort(key=lambda turn: ids.index(turn[0]["tool_call_id"]))
        ordered += group
    return ordered


def _role_text(row: Row, role: str, columns: Columns, formats: Formats) -> str:
    if role in formats:
        if not (text := _format(row, formats[role])):
            names = " and ".join(dict.fromkeys(f'"{name}"' for _, name in formats[role] if name))
            raise BadRow("empty", f"the {role} is made of {names}, with nothing in it", "Fill it in")
        return text
    name = getattr(columns, role)
    if is_chat(value := _cell(row, name)):
        raise BadRow("malformed", f'column "{name}" holds chat messages', "Name it as the messages column")
    return as_filled_text(value, f'column "{name}"')


def _format(row: Row, pieces: FormatTemplate) -> str:
    """Fills in a format string. Returns nothing if all of its cells are empty."""
    cells = [as_text(_cell(row, name), f'column "{name}"') if name else "" for _, name in pieces]
    whole = "".join(text + cell for (text, _), cell in zip(pieces, cells, strict=True))
    return whole if "".join(cells).strip() else ""


def _cell(row: Row, name: str) -> Any:
    if name not in row:
        raise BadRow("empty", f'column "{name}" is missing', "Add it")
    return row[name]


def _optional(row: Row, name: str | None) -> str:
    return as_text(row.get(name), f'column "{name}"') if name else ""


def read_prompt(row: Row, columns: Columns, formats: Formats, system: str | None) -> Conversation:
    """Reads a prompt. The last reply is the row's reference completion, or else a placeholder."""
    given = as_text(row.get(columns.completion or ""), f'column "{columns.completion}"')
    has_reference = bool(given.strip()) or "completion" in formats
    if columns.messages:
        messages = as_json(row.get(columns.messages), f'column "{columns.messages}"')
        if isinstance(messages, list) and messages and read_messages(messages)[-1]["role"] != "assistant":
            row = row | {columns.messages: messages}
            columns = columns.model_copy(update={"prompt": columns.messages, "messages": None})
        else:
            has_reference = True
    if not has_reference:
        row = row | {ANSWER_COLUMN: "…"}
        columns = columns.model_copy(update={"completion": ANSWER_COLUMN})
    conversation = read_conversation(row, columns, formats, system)
    return replace(conversation, replies=conversation.replies[-1:], has_reference=has_reference)


def read_messages(messages: list[Any]) -> list[Message]:
    return [message for message, _ in _read_each(messages)]


def read_conversation(row: Row, columns: Columns, formats: Formats, system: str | None) -> Conversation:
    content = read_row(row, columns, formats, system)
    assert isinstance(content, Conversation)
    return content
