"""Chat messages and tools, from OpenAI's and ShareGPT's forms to the one that templates take."""

import json
import re
from typing import Any

from workers.data.example import BadRow
from workers.data.formats.cells import as_filled_text, as_json, as_text
from workers.data.formats.image_cells import PARTS, SLOT, image_in

# role and content; also tool_calls, whose arguments are an object, and any other text that it came with.
# Until `place_images` takes them out, `images` lists what its image parts name.
Message = dict[str, Any]
Tool = dict[str, Any]

_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model", "bot", "chatgpt", "function_call"),
    "tool": ("tool", "function", "observation"),
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names}
_TEXT_PARTS = ("text", "input_text", "output_text")
_BODIES = {"content", "value", "tool_calls", "function_call"}
_STARTS_AS_JSON = re.compile(r'[\s\[]*\{\s*"')


def is_chat(cell: Any) -> bool:
    return bool(isinstance(cell, list) and cell and isinstance(cell[0], dict) and "role" in cell[0])


def chat_in(cell: Any, is_reply: bool) -> dict[str, Any]:
    """Returns the `messages`, and any `tools`, in a prompt or a completion. Text has neither.

    A transcript that cannot be that half of a chat is text, as in rows that teach a model to judge one.
    """
    if is_chat(cell):
        return {"messages": cell}
    cell = _parsed(cell)
    chat = cell if isinstance(cell, dict) and "messages" in cell else {"messages": cell}
    messages = chat["messages"] if isinstance(chat["messages"], list) else [chat["messages"]]
    if not (messages and all(map(_role_of, messages))):
        return {}
    fits = _role_of(messages[0]) == "assistant" if is_reply else _role_of(messages[-1]) != "assistant"
    return chat | {"messages": messages} if fits else {}


def is_transcript(cell: Any) -> bool:
    """Tells whether a cell holds messages from a conversation's start, and not only a reply."""
    cell = _parsed(cell)
    return isinstance(cell, list) and len(cell) > 1 and _role_of(cell[0]) in ("system", "user")


def _parsed(cell: Any) -> Any:
    """Parses a cell that is the JSON text of objects, and returns any other as it is."""
    try:
        return as_json(cell, "") if isinstance(cell, str) and _STARTS_AS_JSON.match(cell) else cell
    except BadRow:
        return cell


def _role_of(value: Any) -> str | None:
    if not (isinstance(value, dict) and _BODIES & value.keys()):
        return None
    return _ROLE_OF.get(str(value.get("role", value.get("from"))).strip().lower())


def read_message(written: Any, what: str) -> tuple[Message, bool]:
    """Returns the message, and whether it is a reply that its `weight` lets be trained."""
    items = written.items() if isinstance(written, dict) else ()
    given = {key: value for key, value in items if value is not None}
    role_key, content_key = ("role", "content") if "role" in given else ("from", "value")
    if role_key not in given:
        raise BadRow("malformed", f"{what} has no role", 'Write it as {"role": …, "content": …}')
    name = given.pop(role_key)
    if not (role := _ROLE_OF.get(str(name).strip().lower())):
        cause = f"{what} has the role {json.dumps(as_text(name, what), ensure_ascii=False)}"
        raise BadRow("unsupported", cause, f"Use one of {', '.join(_ROLES)}")

    content, weight = given.pop(content_key, None), given.pop("weight", int(role == "assistant"))
    calls = given.pop("tool_calls", None) or given.pop("function_call", None)
    if str(name).strip().lower() == "function_call":
        calls, content = content, None
    if weight not in (0, 1) or (weight and role != "assistant"):
        cause = f'{what} has the "weight" {json.dumps(weight)}'
        raise BadRow("unsupported", cause, "Give 0 or 1, to replies only")
    if calls and role != "assistant":
        raise BadRow("unsupported", f"{what} calls a tool, as {role}", "Make it the assistant's")

    calls = [_call(call, f"a call in {what}") for call in _listed(calls, f"the call in {what}")]
    read = as_text if calls or role in ("system", "tool") else as_filled_text
    message: Message = {"role": role, "content": read(_joined(content, role, what), what)}
    parts = [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []
    if images := [image_in(part, f"an image in {what}") for part in parts if part.get("type") in PARTS]:
        message["images"] = images
    others = {key: as_text(value, what) for key, value in given.items() if value not in ("", [], {})}
    if "images" in others:
        raise BadRow("unsupported", f'{what} has "images"', 'Write each as a part: {"type": "image", …}')
    return message | ({"tool_calls": calls} if calls else {}) | others, bool(weight)


def read_tools(cell: Any, what: str) -> list[Tool]:
    tools = []
    for tool in _listed(cell, what):
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            cause = f"{what} has a tool with no name"
            raise BadRow("malformed", cause, 'Write it as {"name": …, "parameters": …}')
        as_text(function, what)  # which refuses invalid UTF-8
        tools.append({"type": "function", "function": {k: v for k, v in function.items() if k != "type"}})
    return tools


def _listed(value: Any, what: str) -> list[Any]:
    value = as_json(value, what) or []
    return value if isinstance(value, list) else [value]


def _joined(content: Any, role: str, what: str) -> Any:
    """Joins the text of content parts, with a `SLOT` for each image."""
    if not isinstance(content, list):
        return content
    kinds = [part.get("type") if isinstance(part, dict) else None for part in content]
    known = _TEXT_PARTS + PARTS if role == "user" else _TEXT_PARTS
    if all(kind in known for kind in kinds):
        return "".join(SLOT if part["type"] in PARTS else as_text(part.get("text"), what) for part in content)
    if role == "tool" and not any(kind in _TEXT_PARTS + PARTS for kind in kinds):
        return content  # a result that is a list
    kind = json.dumps(next(kind for kind in kinds if kind not in known))
    raise BadRow("unsupported", f"{what} has a part of type {kind}", "Keep only text, and the user's images")


def _call(call: Any, what: str) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise BadRow("malformed", f"{what} has no name", 'Write it as {"name": …, "arguments": …}')
    arguments = as_json(function.get("arguments", function.get("parameters")), f'"arguments" of {what}')
    if not isinstance(arguments, dict | None):
        raise BadRow("malformed", f'"arguments" of {what} is not a JSON object', "Encode it once at most")
    function = {"name": function["name"], "arguments": arguments or {}}
    as_text(function, what)
    return {"type": "function", "function": function} | ({"id": call["id"]} if call.get("id") else {})
