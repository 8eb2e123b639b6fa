"""Tool definitions and calls, from each provider's form to OpenAI's."""

from typing import Any

from workers.data.example import BadRow
from workers.data.formats.cells import as_json, as_text
from workers.data.formats.fields import fields_of, folded, refuse_unread, take

_SCHEMA_KEYS = ("parameters", "inputschema", "parametersjsonschema")
_GEMINI_TYPES = ("OBJECT", "ARRAY", "STRING", "NUMBER", "INTEGER", "BOOLEAN", "NULL")
_SCHEMA_VALUES = ("default", "example", "examples", "const", "enum")


def read_tools(cell: Any, what: str) -> list[dict[str, Any]]:
    tools = []
    for tool in _listed(cell, what):
        fields = fields_of(tool)
        # Bedrock's toolConfig and Gemini's tools hold lists, beside settings for decoding.
        settings = [take(fields, name) for name in ("tool_choice", "function_calling_config", "cache_point")]
        group = None if "name" in fields else take(fields, "tools", "function_declarations")
        if group or (any(settings) and not any(fields.values())):
            refuse_unread(fields, what)
            tools += read_tools(group, what)
        else:
            tools.append({"type": "function", "function": _function(fields, what)})
    return tools


def _function(fields: dict[str, Any], what: str) -> dict[str, Any]:
    if isinstance(inner := take(fields, "function", "tool_spec"), dict):
        take(fields, "strict")
        refuse_unread(fields, f"a tool in {what}")
        fields = inner
    if (kind := fields.get("type")) not in (None, "function", "custom"):
        cause = f'{what} has a tool of type "{as_text(kind, what)}", whose definition only its provider has'
        raise BadRow("unsupported", cause, "Describe it as a function")
    if not isinstance(fields.get("name"), str):
        raise BadRow("malformed", f"{what} has a tool with no name", 'Write {"name": …, "parameters": …}')
    function = {}
    for key, value in fields.items():  # in the order written, which templates keep
        if folded(key) in _SCHEMA_KEYS and value is not None:
            if "parameters" in function:
                raise BadRow("malformed", f"{what} has a tool with two schemas", "Keep one")
            is_wrapped = key == "inputSchema" and isinstance(value, dict) and value.keys() == {"json"}
            function["parameters"] = _json_schema(as_json(value["json"], what) if is_wrapped else value)
        elif value is not None and key not in ("type", "cache_control"):
            function[key] = value
    as_text(function, what)  # which refuses invalid UTF-8
    return function


def _json_schema(schema: Any, is_properties: bool = False) -> Any:
    """Lowers the names of types, which Gemini writes in capitals."""
    if isinstance(schema, list):
        return [_json_schema(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result = {}
    for key, value in schema.items():
        if key == "type" and value in _GEMINI_TYPES:
            result[key] = value.lower()
        elif key in _SCHEMA_VALUES and not is_properties:
            result[key] = value
        else:
            result[key] = _json_schema(value, key == "properties" and not is_properties)
    return result


def read_calls(value: Any, what: str) -> list[dict[str, Any]]:
    """Reads a call or a list of them, which may be JSON text."""
    return [_call(call, f"a call in {what}") for call in _listed(value, f"the call in {what}")]


def _call(written: Any, what: str) -> dict[str, Any]:
    fields = fields_of(written)
    if isinstance(fields.get("function"), dict):
        fields |= fields_of(fields.pop("function"))
    if not isinstance(name := take(fields, "name", "tool_name"), str):
        raise BadRow("malformed", f"{what} has no name", 'Write it as {"name": …, "arguments": …}')
    call_id = take(fields, "call_id", "tool_use_id", "tool_call_id", "id")
    arguments = as_json(take(fields, "arguments", "args", "input", "parameters"), f'"arguments" of {what}')
    if not isinstance(arguments, dict | None):
        raise BadRow("malformed", f'"arguments" of {what} is not a JSON object', "Encode it once at most")
    refuse_unread(fields, what)
    function = {"name": name, "arguments": arguments or {}}
    as_text(function, what)
    return {"type": "function", "function": function} | ({"id": call_id} if call_id else {})


def _listed(value: Any, what: str) -> list[Any]:
    value = as_json(value, what) or []
    return value if isinstance(value, list) else [value]
