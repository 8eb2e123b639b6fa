"""Chat messages, from each provider's form to the one that templates take, which is OpenAI's."""

import json
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from workers.data.example import BadRow
from workers.data.formats.cells import as_filled_text, as_text
from workers.data.formats.fields import Fields, fields_of, folded, has_content, take, unread
from workers.data.formats.parts import Content, is_typed_part, read_parts
from workers.data.formats.tools import read_calls

Turn = tuple[Fields, bool]  # a message, and whether it is trained

REASONING = "reasoning_content"  # the key that a reply's reasoning is kept under
REASONING_KEYS = (REASONING, "thinking", "reasoning")

_CALL_ROLES = ("function_call", "tool_call")  # whose content is the call
_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model", "bot", "chatgpt", "ai", *_CALL_ROLES),
    "tool": ("tool", "function", "observation", "tool_response", "ipython"),
}
ROLE_OF = {name: role for role, names in _ROLES.items() for name in names}
_BODIES = {"content", "value", "parts", "tool_calls", "function_call"}
# Items of OpenAI's Responses API that have no role: a key that each has, and the role that it stands for.
_ITEMS = {
    "reasoning": ("summary", "assistant"),
    "function_call": ("call_id", "assistant"),
    "function_call_output": ("call_id", "tool"),
}
_CUT_OFF = ("length", "maxtokens", "incomplete", "contentfilter", "contentfiltered", "safety", "recitation")


@dataclass
class _Draft:
    what: str
    role: str
    content: Content
    others: Fields
    is_trained: bool
    is_fragment: bool  # a call or reasoning, written apart from the rest of its reply


def role_of(written: Any) -> str | None:
    """Returns the role of a value that is a message in any known form."""
    fields = _unwrapped(written)
    name = fields.get("role", fields.get("from"))
    return ROLE_OF.get(str(name).strip().lower()) if _BODIES & fields.keys() else None


def _unwrapped(written: Any) -> Fields:
    """Returns the fields of a message that is inside a response or a LangChain record, or has no "role"."""
    if not isinstance(written, dict) or written.get("role") or written.get("from"):
        return dict(written) if isinstance(written, dict) else {}
    fields, kind = fields_of(written), str(written.get("type"))
    if kind in _ITEMS and _ITEMS[kind][0] in fields:
        return {"role": _ITEMS[kind][1], "parts": [fields], "type": kind, "status": fields.get("status")}
    if kind == "constructor" and isinstance(path := fields.get("id"), list) and path:
        fields["type"] = str(path[-1]).removesuffix("Message").lower()
    for key in ("message", "data", "kwargs", "output", "content"):
        if isinstance(fields.get(key), dict):
            inner = fields_of(fields.pop(key))
            return _unwrapped(fields | inner)
    return (
        fields | {"role": kind}
        if "content" in fields and kind in ("human", "ai", "system", "tool")
        else fields
    )


def read_turns(messages: list[Any]) -> list[Turn]:
    drafts: list[_Draft] = []
    for number, written in enumerate(messages, 1):
        draft = _draft(written, f"message {number}")
        if drafts and _continues(drafts[-1], draft):
            last = drafts[-1]
            last.content.text += draft.content.text
            last.content.reasoning += draft.content.reasoning
            last.content.calls += draft.content.calls
            last.others |= draft.others
        else:
            drafts.append(draft)
    return _linked_to_calls([turn for draft in drafts for turn in _finished(draft)])


def _draft(written: Any, what: str) -> _Draft:
    fields = fields_of(_unwrapped(written))
    extra = fields_of(take(fields, "additional_kwargs"))  # LangChain's
    fields = extra | {key: value for key, value in fields.items() if has_content(value)}
    name = take(fields, "role", "from")
    if name is None and "parts" in fields:
        name = "user"  # which is Gemini's default
    if name is None:
        kind = f', of type "{as_text(fields["type"], what)}",' if "type" in fields else ""
        raise BadRow("malformed", f"{what}{kind} has no role", 'Write it as {"role": …, "content": …}')
    name = as_text(name, what).strip()
    if not (role := ROLE_OF.get(name.lower())):
        cause = f"{what} has the role {json.dumps(name, ensure_ascii=False)}"
        raise BadRow("unsupported", cause, f"Use one of {', '.join(_ROLES)}")
    weight = fields.pop("weight", int(role == "assistant"))
    if weight not in (0, 1) or (weight and role != "assistant"):
        cause = f'{what} has the "weight" {json.dumps(weight)}'
        raise BadRow("unsupported", cause, "Give 0 or 1, to replies only")
    if weight:
        _check_is_the_whole_reply(fields, what)

    if is_call := name.lower() in _CALL_ROLES:
        content = Content(calls=read_calls(take(fields, "content", "value"), what))
    else:
        content = _content(fields, role, what)
    for key in ("tool_calls", "function_call"):
        known = [call["function"] for call in content.calls]  # LangChain keeps a call in two forms
        content.calls += [
            call for call in read_calls(take(fields, key), what) if call["function"] not in known
        ]
    if content.calls and role != "assistant":
        raise BadRow("unsupported", f"{what} calls a tool, as {role}", "Make it the assistant's")
    if role == "tool" and not content.results:
        has_failed = take(fields, "is_error") or fields.get("status") == "error"
        fields |= {
            "tool_call_id": take(fields, "tool_call_id", "call_id", "id"),
            "is_error": has_failed or None,
        }
    others = {key: as_text(value, what) for key, value in unread(fields).items()}
    if "images" in others:
        raise BadRow("unsupported", f'{what} has "images"', 'Write each as a part: {"type": "image", …}')
    return _Draft(what, role, content, others, bool(weight), is_call or str(fields.get("type")) in _ITEMS)


def _check_is_the_whole_reply(fields: Fields, what: str) -> None:
    """Refuses a logged reply that would teach the model to stop early, or is one of several choices."""
    record = fields_of(fields.get("response_metadata")) | fields
    for key in ("finish_reason", "stop_reason", "status"):
        if folded(reason := str(take(record, key))) in _CUT_OFF:
            raise BadRow("unsupported", f'{what} was cut off ("{reason}")', "Complete it")
    if fields.get("index") and any(folded(key) == "finishreason" for key in fields):
        raise BadRow("unsupported", f"{what} is one of several choices", "Keep one")


def _content(fields: Fields, role: str, what: str) -> Content:
    if (parts := take(fields, "parts")) is not None:
        return read_parts(parts, role, what)
    value = take(fields, "content", "value", "refusal")
    if isinstance(value, dict) and unread(value).keys() in ({"parts"}, {"role", "parts"}):
        return read_parts(value["parts"], role, what)
    # A tool's result may be any list, and any message may be an object.
    if isinstance(value, list):
        has_parts = role != "tool" or any(map(is_typed_part, value))
    else:
        has_parts = role != "tool" and is_typed_part(value)
    return read_parts(value, role, what) if has_parts else Content(as_text(value, what))


def _continues(last: _Draft, draft: _Draft) -> bool:
    """Tells whether both are one reply, which the Responses API and ShareGPT write in several pieces."""
    if not (last.role == draft.role == "assistant") or last.others.keys() & draft.others.keys():
        return False
    is_only_reasoning = last.is_fragment and not (last.content.text or last.content.calls)
    is_call = draft.is_fragment and bool(draft.content.calls)
    return (is_only_reasoning or is_call) and last.is_trained == draft.is_trained


def _finished(draft: _Draft) -> list[Turn]:
    """Returns the message, after one for each tool result that it holds."""
    content, others = draft.content, draft.others
    if content.results and not content.text.strip():
        if draft.role == "user":
            others.pop("name", None)  # a speaker's, where a result's is its tool's
        return [(others | result, False) for result in content.results]
    if not (content.calls or draft.role in ("system", "tool")):
        as_filled_text(content.text, draft.what)
    keys = REASONING_KEYS if draft.role == "assistant" else ()
    if len(texts := {content.reasoning, *(others.pop(key, "") for key in keys)} - {""}) > 1:
        raise BadRow("malformed", f"{draft.what} has its reasoning twice", "Keep one")
    if texts:
        others[REASONING] = texts.pop()
    lists = {
        key: items for key, items in (("images", content.images), ("tool_calls", content.calls)) if items
    }
    message = {"role": draft.role, "content": content.text} | lists | others
    return [*((result, False) for result in content.results), (message, draft.is_trained)]


def _linked_to_calls(turns: list[Turn]) -> list[Turn]:
    """Sorts tool results as their calls are, and names them: templates link the two in either way."""
    ordered: list[Turn] = []
    for are_results, run in groupby(turns, key=lambda turn: turn[0]["role"] == "tool"):
        group = list(run)
        calls = ordered[-1][0].get("tool_calls", []) if are_results and ordered else []
        if calls and (matches := _matching_calls([message for message, _ in group], calls)):
            for (message, _), index in zip(group, matches, strict=True):
                message.setdefault("name", calls[index]["function"]["name"])
            group = [group[place] for place in sorted(range(len(group)), key=matches.__getitem__)]
        ordered += group
    return ordered


def _matching_calls(results: list[Fields], calls: list[dict[str, Any]]) -> list[int] | None:
    """Finds each result's call: by its id, else by its name, else by its place."""
    ids, names = [str(call.get("id")) for call in calls], [call["function"]["name"] for call in calls]
    for key, values in (("tool_call_id", ids), ("name", names)):
        free: list[Any] = list(values)
        matches = []
        for result in results:
            if key in result and result[key] in free:
                matches.append(free.index(result[key]))
                free[matches[-1]] = None
        if len(matches) == len(results):
            return matches
    return list(range(len(calls))) if len(results) == len(calls) else None
