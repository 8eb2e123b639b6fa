"""Content parts, as OpenAI, Anthropic, Gemini and Bedrock write them."""

import json
from dataclasses import dataclass, field
from typing import Any

from workers.data.example import BadRow
from workers.data.formats.cells import as_text
from workers.data.formats.fields import Fields, fields_of, folded, has_content, refuse_unread, take
from workers.data.formats.image_cells import PARTS, SLOT, image_in
from workers.data.formats.tools import read_calls

# A part's "type", or for Gemini and Bedrock its key, by what it is read as.
_NAMES = {
    "text": ("text", "input_text", "output_text", "refusal", "json"),
    "reasoning": ("thinking", "reasoning", "reasoning_content"),
    "image": (*PARTS, "inline_data", "file_data"),
    "call": ("tool_use", "tool_call", "function_call"),
    "result": ("tool_result", "function_response", "function_call_output"),
    "unsupported": ("audio", "input_audio", "video", "document", "input_file", "redacted_thinking"),
}
_KINDS = {folded(name): kind for kind, names in _NAMES.items() for name in names}
_ROLES = {
    "text": ("system", "user", "assistant", "tool"),
    "reasoning": ("assistant",),
    "image": ("user",),
    "call": ("assistant",),
    "result": ("user", "tool"),
}
_TEXT_KEYS = ("text", "value", "content", "refusal", "json")
_REASONING_KEYS = (*_NAMES["reasoning"], "reasoning_text", "text", "value", "content", "summary")


@dataclass
class Content:
    text: str = ""  # with a `SLOT` for each image
    reasoning: str = ""
    images: list[str | None] = field(default_factory=list)  # None where the row's column names it
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[dict[str, Any]] = field(default_factory=list)  # each a tool's message


def is_typed_part(value: Any) -> bool:
    return isinstance(value, dict) and folded(str(value.get("type"))) in _KINDS


def is_keyed_part(value: Any) -> bool:
    """Gemini's and Bedrock's parts have no "type", but a key that says what they are."""
    return any(folded(key) in _KINDS for key in fields_of(value))


def read_parts(parts: Any, role: str, what: str) -> Content:
    content = Content()
    for part in parts if isinstance(parts, list) else [parts]:
        if not isinstance(part, dict):
            content.text += as_text(part, what)
            continue
        fields = fields_of(part)
        name, kind = _kind_of(fields)
        if role not in _ROLES.get(kind, ()):
            cause = f"{what} has a part of type {json.dumps(name)}"
            fix = f"Move it to a message of the {_ROLES[kind][0]}" if kind in _ROLES else "Remove it"
            raise BadRow("unsupported", cause, fix)
        if kind in ("call", "result") and "type" not in fields:
            body = take(fields, name)
            refuse_unread(fields, f"a part of {what}")
            fields = fields_of(body)
        if kind == "text":
            content.text += _text(fields, f"a part of {what}")
        elif kind == "reasoning":
            content.reasoning += _reasoning(fields, f"the reasoning in {what}")
        elif kind == "image":
            content.text += SLOT
            content.images.append(_image(fields, f"an image in {what}"))
        elif kind == "call":
            is_wrapped = fields.keys() == {"type", "value"}
            content.calls += read_calls(fields["value"] if is_wrapped else [fields], what)
        else:
            content.results.append(_result(fields, f"a result in {what}"))
    return content


def _kind_of(fields: Fields) -> tuple[str, str]:
    """Returns the part's name for itself, and what it is read as."""
    names = [str(fields["type"])] if "type" in fields else [key for key in fields if has_content(fields[key])]
    name = next((name for name in names if folded(name) in _KINDS), None)
    if name is None:  # a part with no content, such as a cache point, is empty text
        others = [name for name in names if folded(name) not in ("cachepoint", "thoughtsignature", "thought")]
        return (others[0], "unsupported") if others else ("text", "text")
    if media_type := take(fields_of(fields.get(name)), "mime_type"):
        return str(media_type), "image" if str(media_type).startswith("image/") else "unsupported"
    return name, "reasoning" if fields.get("thought") is True else _KINDS[folded(name)]


def _text(fields: Fields, what: str) -> str:
    take(fields, "thought")
    is_json = "json" in fields
    text = fields.pop("json") if is_json else take(fields, *_TEXT_KEYS)
    refuse_unread(fields, what)
    return _text(fields_of(text), what) if isinstance(text, dict) and not is_json else as_text(text, what)


def _reasoning(value: Any, what: str) -> str:
    if isinstance(value, list):
        return "\n\n".join(_reasoning(item, what) for item in value)
    if not isinstance(value, dict):
        return as_text(value, what)
    fields = fields_of(value)
    if text := _reasoning(take(fields, *_REASONING_KEYS), what):
        for copy in ("summary", "encrypted_content"):
            take(fields, copy)
    take(fields, "thought")
    refuse_unread(fields, what)
    return text


def _image(fields: Fields, what: str) -> str | None:
    image = image_in(take(fields, "inline_data", "file_data", "value") or fields, what)
    if fields.get("type") not in PARTS and not image:
        raise BadRow("image", f"{what} has no path, url or bytes", "Name an image file")
    if not image:  # so it is a place for one of the column's, and must not name another in some unknown way
        take(fields, "detail")
        refuse_unread(fields, what)
    elif fields.get("text"):
        raise BadRow("unsupported", f'{what} has "text" too', "Give that a part of its own")
    return image


def _result(fields: Fields, what: str) -> dict[str, Any]:
    has_failed = take(fields, "is_error") or fields.get("status") == "error"
    links = {
        "tool_call_id": take(fields, "tool_use_id", "call_id", "tool_call_id", "id"),
        "name": take(fields, "name", "tool_name"),
        "is_error": has_failed,
    }
    if (response := take(fields, "response")) is not None:
        text = as_text(_unwrapped_response(response), what)
    elif _are_parts(value := take(fields, "content", "output", "result", "value")):
        inner = read_parts(value, "tool", what)
        if inner.results:
            raise BadRow("malformed", f"{what} has another inside it", "Put them side by side")
        text = inner.text
    else:
        text = as_text(value, what)
    refuse_unread(fields, what)
    return {"role": "tool", "content": text} | {
        key: as_text(link, what) for key, link in links.items() if link
    }


def _are_parts(value: Any) -> bool:
    """Tells a result's parts from a result that is a list. Bedrock's parts are objects of one key."""
    items = value if isinstance(value, list) else []
    return any(is_typed_part(item) or (is_keyed_part(item) and len(fields_of(item)) == 1) for item in items)


def _unwrapped_response(response: Any) -> Any:
    """Gemini takes only objects as results, so its documentation and its SDK wrap the others."""
    if isinstance(response, dict) and len(response) == 1:
        ((key, value),) = response.items()
        if key == "output" or (key in ("result", "content") and isinstance(value, str)):
            return value
    return response
