"""Turns a row into a conversation or a piece of plain text."""

from dataclasses import dataclass, field, replace
from typing import Any

from workers.data.example import BadRow
from workers.data.formats.cells import as_filled_text, as_json, as_text, verdict_in
from workers.data.formats.column_names import OPTIONAL_NAMES, first_match
from workers.data.formats.fields import has_content
from workers.data.formats.image_cells import SLOT, images_in, place_images, refuse_missing_media
from workers.data.formats.messages import Message, Tool, chat_in, is_chat, payload_in, roles_in, system_in
from workers.data.formats.tools import read_tools
from workers.data.formats.turns import REASONING, Turn, read_turns
from workers.sections import Columns

ANSWER_COLUMN = "\0answer"  # added to a row that has a prompt and no completion
MARKED_BAD = "marked_bad"  # the reason for a drop that `data.columns.label` asks for, which is no error
# Fields of a logged request that gave the model text which the log does not have among its messages.
_UNREAD_IN_REQUESTS = ("context", "documents", "previous response id", "cachedContent", "cached content")

Row = dict[str, Any]
FormatTemplate = tuple[tuple[str, str | None], ...]  # of a format string: some text, then a column's name
Formats = dict[str, FormatTemplate]  # by role


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]  # ends with a reply that is trained
    replies: list[int]  # which of them are trained
    tools: list[Tool] = field(default_factory=list)
    images: list[str] = field(default_factory=list)  # a path or URI for each `SLOT` in the messages
    folder: str | None = ""  # as in `ImageRef`
    has_reference: bool = True  # False if the last reply only holds a completion's place
    written_label: str | None = None  # a classifier's, with any spaces that the last reply has lost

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
    column = f'column "{columns.image}"' if columns.image else ""
    listed = images_in(row.get(columns.image), column) if columns.image else []
    if columns.messages:
        request = _request(_cell(row, columns.messages), f'column "{columns.messages}"')
        turns = read_turns(request["messages"])
    else:
        request = chat_in(row.get(columns.prompt), is_reply=False) if columns.prompt else {}
        turns = _exchange(row, request, columns, formats, bool(listed))
        opening = 1 if turns[0][0]["role"] == "system" else 0
        turns[opening:opening] = _history(row, columns.history)
    if name := first_match([key for key in request if has_content(request[key])], *_UNREAD_IN_REQUESTS):
        raise BadRow(
            "unsupported", f'the request has "{name}", which cannot be read', "Move it into the messages"
        )

    systems = [system_in(cell, what) for cell, what in _cells("system", row, columns, request)]
    systems += [_format(row, formats["system"])] if "system" in formats else []
    systems = [system for system in systems if system.strip()]
    if turns and turns[0][0]["role"] == "system":
        _only([turns[0][0]["content"], *systems], "system prompts")
    elif content := _only(systems, "system prompts") or default_system:
        turns.insert(0, ({"role": "system", "content": content}, False))

    roles = [message["role"] for message, _ in turns]
    first_user = roles.index("user") if "user" in roles else len(roles)
    if not (replies := [index for index in range(first_user, len(turns)) if turns[index][1]]):
        if "assistant" in roles[first_user:]:
            raise BadRow("no_reply", 'every reply has the "weight" 0', "Give one the weight 1")
        raise BadRow("no_reply", "no assistant message follows a user message", "Add the reply")
    offers = [read_tools(cell, what) for cell, what in _cells("tools", row, columns, request)]
    tools = _only([offer for offer in offers if offer], "sets of tools") or []
    messages = [message for message, _ in turns]
    images = place_images(messages, listed, column)
    messages = messages[: replies[-1] + 1]  # nothing is learned from what follows the last reply
    shown = sum(message["content"].count(SLOT) for message in messages) if images else 0
    return Conversation(messages, replies, tools, images[:shown])


def _request(cell: Any, what: str) -> dict[str, Any]:
    """Reads the messages column, which is a list or a whole request."""
    if (value := as_json(cell, what)) is None:
        raise BadRow("empty", f"{what} is empty", "Fill it in")
    if isinstance(value, list):
        return {"messages": value}
    if not roles_in(value):
        raise BadRow("malformed", f"{what} is not a list", 'Write [{"role": …, "content": …}, …]')
    return payload_in(value)


def _cells(role: str, row: Row, columns: Columns, request: dict[str, Any]) -> list[tuple[Any, str]]:
    """Returns what the row and the request in it have for a role, each with its description."""
    names = (first_match([*request], usual) for usual in OPTIONAL_NAMES[role]) if len(request) > 1 else ()
    cells = [(request[name], f'the request\'s "{name}"') for name in names if name]
    return [*cells, (row.get(name), f'column "{name}"')] if (name := getattr(columns, role)) else cells


def _only(values: list[Any], what: str) -> Any:
    if any(value != values[0] for value in values):
        raise BadRow("malformed", f"the row has two different {what}", "Keep one")
    return values[0] if values else None


def _exchange(
    row: Row, request: dict[str, Any], columns: Columns, formats: Formats, has_images: bool
) -> list[Turn]:
    """Reads a prompt and a completion. Either may be messages; only the completion's are trained."""
    if request:
        turns = [(message, False) for message, _ in read_turns(request["messages"])]
    elif not (columns.prompt or "prompt" in formats or has_images):
        raise BadRow("empty", f'column "{columns.image}" is empty, and there is no prompt', "Fill it in")
    else:
        may_be_empty = has_images and "prompt" not in formats
        text = _optional(row, columns.prompt) if may_be_empty else _role_text(row, "prompt", columns, formats)
        turns = [({"role": "user", "content": text}, False)]
    if (more := _optional(row, columns.input)).strip():
        if turns[-1][0]["role"] != "user":
            cause = f'column "{columns.input}" has no message of the user to follow'
            raise BadRow("malformed", cause, "Move it into the messages")
        turns[-1][0]["content"] += f"\n\n{more}"
    if columns.completion and (reply := chat_in(row.get(columns.completion), is_reply=True)):
        return turns + read_turns(reply["messages"])
    return [*turns, ({"role": "assistant", "content": _role_text(row, "completion", columns, formats)}, True)]


def _history(row: Row, name: str | None) -> list[Turn]:
    what = f'column "{name}"'
    pairs = (as_json(row.get(name), what) if name else None) or []
    if isinstance(pairs, list) and pairs and roles_in(pairs):
        return read_turns(pairs)
    if not (isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs)):
        fix = 'Write [["question", "answer"], …], or list it in data.ignore_columns'
        raise BadRow("malformed", f"{what} is not a list of pairs or of messages", fix)
    return [
        ({"role": role, "content": as_filled_text(text, f"a part of {what}")}, role == "assistant")
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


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
        request = _request(_cell(row, columns.messages), f'column "{columns.messages}"')
        if (messages := read_messages(request["messages"])) and messages[-1]["role"] != "assistant":
            row = row | {columns.messages: request}
            columns = columns.model_copy(update={"prompt": columns.messages, "messages": None})
        else:
            has_reference = True
    if not has_reference:
        row = row | {ANSWER_COLUMN: "…"}
        columns = columns.model_copy(update={"completion": ANSWER_COLUMN})
    conversation = read_conversation(row, columns, formats, system)
    return replace(conversation, replies=conversation.replies[-1:], has_reference=has_reference)


def read_messages(messages: list[Any]) -> list[Message]:
    return [message for message, _ in read_turns(messages)]


def read_conversation(row: Row, columns: Columns, formats: Formats, system: str | None) -> Conversation:
    content = read_row(row, columns, formats, system)
    assert isinstance(content, Conversation)
    refuse_missing_media(content.messages)
    return content


def read_supervised(
    row: Row, columns: Columns, formats: Formats, system: str | None
) -> list[Conversation | str]:
    """Reads a row whose replies are imitated, with the columns that say more of the last one."""
    if "text" in formats or columns.text:
        return [read_row(row, columns, formats, system)]
    if label := _optional(row, columns.label).strip():
        if (is_good := verdict_in(label)) is None:
            cause = f'column "{columns.label}" says neither good nor bad'
            raise BadRow("unsupported", cause, "Write true or false")
        if not is_good:
            raise BadRow(MARKED_BAD, f'column "{columns.label}" marks the answer as bad', "Remove the row")
    conversation = read_conversation(row, columns, formats, system)
    if (reasoning := _optional(row, columns.reasoning)).strip():
        reply = conversation.messages[-1]
        _only([reply.setdefault(REASONING, reasoning), reasoning], "texts of reasoning")
    return [conversation]
