"""Finds the messages in a cell: a list of them, a logged request or response, or a system prompt's parts."""

import re
from typing import Any

from workers.data.example import BadRow
from workers.data.formats.cells import as_json, as_text
from workers.data.formats.fields import fields_of, unread
from workers.data.formats.parts import is_keyed_part, is_typed_part
from workers.data.formats.turns import read_turns, role_of

# role and content; also tool_calls, whose arguments are an object, and any other text that it came with.
# Until `place_images` takes them out, `images` lists what its image parts name.
Message = dict[str, Any]
Tool = dict[str, Any]

_STARTS_AS_JSON = re.compile(r'[\s\[]*\{\s*"')
_BODIES = ("body", "inputBodyJson", "outputBodyJson")  # as in OpenAI's batches and Bedrock's invocation logs
_REQUEST_KEYS = ("messages", "contents", "input")
_RESPONSE_KEYS = ("choices", "candidates", "output")
_OPENAI_MODEL = re.compile(r"(ft:)?(gpt-|o\d)")
_PART_KEYS = {"text", "value", "thinking", "image", "image_url", "url", "source"}


def parsed(cell: Any) -> Any:
    """Parses a cell that is the JSON text of objects, and returns any other as it is."""
    try:
        return as_json(cell, "") if isinstance(cell, str) and _STARTS_AS_JSON.match(cell) else cell
    except BadRow:
        return cell


def is_chat(cell: Any) -> bool:
    return bool(isinstance(cell, list) and cell and isinstance(cell[0], dict) and "role" in cell[0])


def payload_in(cell: Any) -> dict[str, Any]:
    """Returns the `messages` that a cell would hold, with the other fields of a request that has them."""
    cell = parsed(cell)
    fields = fields_of(cell)
    if body := next((key for key in _BODIES if isinstance(fields.get(key), dict)), None):
        cell = fields = fields_of(fields[body])
    if isinstance(fields.get("input"), str) and (body or _is_responses_request(fields)):
        fields["input"] = [{"role": "user", "content": fields["input"]}]
    if key := next((key for key in _REQUEST_KEYS if key in fields), None):
        cell = fields.pop(key)
    else:  # a response repeats its request's settings, so only its messages are wanted
        replies = (fields[key] for key in _RESPONSE_KEYS if isinstance(fields.get(key), list))
        cell, fields = next(replies, cell), {}
    messages = cell if isinstance(cell, list) else [cell]
    if (key or isinstance(cell, list)) and all(map(_has_gemini_parts, messages)):
        messages = [{"role": "user"} | fields_of(message) for message in messages]  # its default role
    return fields | {"messages": messages}


def _is_responses_request(fields: dict[str, Any]) -> bool:
    """A product's record may have a "model" and an "input" too."""
    return "model" in fields and ("instructions" in fields or bool(_OPENAI_MODEL.match(str(fields["model"]))))


def _has_gemini_parts(message: Any) -> bool:
    parts = fields_of(message).get("parts")
    return any(map(is_keyed_part, parts if isinstance(parts, list) else [parts]))


def chat_in(cell: Any, is_reply: bool) -> dict[str, Any]:
    """Returns the payload in a prompt or a completion, or nothing if that is text.

    A transcript that cannot be that half of a chat is text, as in rows that teach a model to judge one.
    """
    if isinstance(cell, str) and not _STARTS_AS_JSON.match(cell):
        return {}
    if is_chat(cell):
        return {"messages": cell}
    if _are_parts(parts := parsed(cell)):
        return {"messages": [{"role": "assistant" if is_reply else "user", "content": parts}]}
    payload = payload_in(parts)
    if not (roles := [role for role in map(role_of, payload["messages"]) if role]):
        return {}
    return payload if (roles[0] == "assistant" if is_reply else roles[-1] != "assistant") else {}


def _are_parts(value: Any) -> bool:
    """Tells content parts from other objects that have a "type", which a model may be taught to write."""
    items = value if isinstance(value, list) else []
    has_text = any(fields_of(item).get("type") in ("text", "input_text", "tool_use") for item in items)
    return has_text and all(
        is_typed_part(item) and (item["type"] == "tool_use" or unread(item).keys() <= _PART_KEYS)
        for item in items
    )


def roles_in(cell: Any) -> list[str]:
    """Returns the role of each message in a cell, and nothing if it holds none."""
    return [role for role in map(role_of, payload_in(cell)["messages"]) if role]


def is_transcript(cell: Any) -> bool:
    """Tells whether a cell holds messages from a conversation's start, and not only a reply."""
    roles = roles_in(cell)
    return len(roles) > 1 and roles[0] in ("system", "user")


def system_in(cell: Any, what: str) -> str:
    """Reads a system prompt that is text, parts or a message. Any other object is its JSON text."""
    value = parsed(cell)
    if isinstance(value, dict) and ("parts" in value or role_of(value)):
        messages = [value]
    elif isinstance(value, list) and any(map(role_of, value)):
        messages = value
    elif isinstance(cell, list) or any(
        _is_text_part(item) for item in (value if isinstance(value, list) else [value])
    ):
        messages = [{"parts": value}]
    else:
        return as_text(cell, what)
    try:
        # Gemini ignores the role of its system instruction, and its SDK writes "user".
        turns = read_turns([fields_of(message) | {"role": "system"} for message in messages])
    except BadRow as bad:
        raise BadRow(
            bad.reason, re.sub(r"message \d+", lambda _: what, bad.cause, count=1), bad.fix
        ) from None
    if key := next((key for message, _ in turns for key in message.keys() - {"role", "content"}), None):
        raise BadRow("unsupported", f'{what} has "{key}", which cannot be read', "Rename or remove it")
    return "".join(message["content"] for message, _ in turns)


def _is_text_part(value: Any) -> bool:
    return is_typed_part(value) or unread(fields_of(value)).keys() == {"text"}
