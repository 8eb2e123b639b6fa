"""Reads tool calls as a chat template writes them, which made-up calls reveal.

A call is a head with the tool's name, then its arguments: as a JSON object, or as keys and values between
texts of the template's own.
"""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from orchestrator.serving.arguments import Pairs
from workers.data.example import BadRow
from workers.data.formats.conversations import Conversation
from workers.data.formats.messages import Tool
from workers.data.tokenize.chat_template import CALL_ID, CALLING, QUESTION, TAG, TOOL
from workers.data.tokenize.render import Renderer
from workers.generation.replies import Replies

_NAME, _SECOND_ID = "Called", "call00001"
_VARIABLE = re.compile(rf"{_NAME}|{CALL_ID}|{_SECOND_ID}|\b\d+\b")  # a template may number its calls
_NUMBERS, _TEXTS = {"alpha": 7001, "beta": 7002}, {"alpha": "Text1", "beta": "Text2"}


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class CallFormat:
    """The texts are the template's, for a tool named `_NAME`."""

    lead: str  # what it puts before every reply, if it does before a call too
    head: str  # up to the first call's arguments
    joint: str | None  # from one call's arguments to the next one's, if it writes several calls
    closing: str  # after the last call's arguments
    pairs: Pairs | None  # None for arguments in JSON

    @property
    def is_tagged(self) -> bool:
        """Whether a call looks unlike any ordinary answer, as bare JSON does not."""
        return bool(TAG.search(self.head))

    def opening(self, name: str | None) -> str:
        """The start of a reply that calls this tool, or any. A space is left to the token that follows it."""
        start = self.head.replace(_NAME, name) if name else self.head.partition(_NAME)[0]
        return (self.lead + start).rstrip()

    def first_possible(self, text: str) -> int:
        """Where a call may have begun in a text that is still growing, or else the text's length."""
        marker = "".join(_VARIABLE.split(self.head)[0].split())
        for found in re.finditer(re.escape(marker[:1]), text):
            rest = "".join(text[found.start() :].split())
            if marker.startswith(rest[: len(marker)]):
                return found.start()
        return len(text)

    def read(self, text: str, start: int, tools: list[Tool]) -> tuple[str, list[Call]]:
        """Takes the calls out of `text[start:]`. If one is malformed, all of it stays text."""
        if not (first := _pattern(self.head).search(text, start)):
            return text, []
        joint, closing = _pattern(self.joint) if self.joint else None, _pattern(self.closing)
        schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
        calls, end = [], 0
        head: re.Match[str] | None = first
        try:
            while head:
                if self.pairs:
                    ends = [pattern for pattern in (joint, closing) if pattern]
                    arguments, end = self.pairs.read(text, head.end(), ends, schemas.get(head[1]))
                else:
                    arguments, end = _json_at(text, head.end())
                json.dumps(arguments, allow_nan=False)
                calls.append(Call(head[1], arguments))
                head = joint.match(text, end) if joint else None
        except (ValueError, TypeError, RecursionError):
            return text, []
        if not (closed := closing.match(text, end)):
            return text, []
        after, more = self.read(text[closed.end() :], 0, tools)
        return (text[: first.start()].rstrip() + after).rstrip(), calls + more


def probe_calls(renderer: Renderer, replies: Replies) -> CallFormat | None:
    """Returns None if the template writes no calls, or writes them in neither way."""

    def written(*arguments: dict[str, Any]) -> str:
        calls = [
            {"id": call_id, "type": "function", "function": {"name": _NAME, "arguments": values}}
            for call_id, values in zip((CALL_ID, _SECOND_ID), arguments, strict=False)
        ]
        for tools in ([TOOL], []):
            with suppress(BadRow):
                chat = Conversation([QUESTION, CALLING | {"tool_calls": calls}], [1], tools)
                sequence = renderer.render(chat)[-1]
                return replies.decode(sequence.ids[sequence.reply_start :].tolist())
        return ""

    def own(*arguments: dict[str, Any]) -> str:
        return replies.own_text(written(*arguments))

    lead = replies.prefix if written(_NUMBERS).startswith(replies.prefix) else ""
    with suppress(ValueError):  # from unpacking a text that has other parts than expected
        head, joint, closing, pairs = _as_json(own) or _as_pairs(own)
        if _NAME in head:
            return CallFormat(lead, head, joint if joint and _NAME in joint else None, closing, pairs)
    return None


_Parts = tuple[str, str | None, str, Pairs | None]


def _as_json(written: Callable[..., str]) -> _Parts | None:
    arguments = re.compile(r'\{\s*"alpha":\s*7001,\s*"beta":\s*7002\s*\}')
    if len(parts := arguments.split(written(_NUMBERS))) != 2:
        return None
    twice = arguments.split(written(_NUMBERS, _NUMBERS))
    return parts[0], twice[1] if len(twice) == 3 else None, parts[1], None


def _as_pairs(written: Callable[..., str]) -> _Parts:
    cut = re.compile("alpha|beta|700[12]|Text[12]").split
    before, assign, between, _, after = cut(written(_NUMBERS))
    _, assign_text, between_texts, _, _ = cut(written(_TEXTS))
    empty = written({})
    head = re.sub("<[^<>]*$", "", shared := os.path.commonprefix([before, empty]))  # noqa: RUF071
    head = head if _NAME in head else shared  # the name is inside the tag
    closing = empty[len(head) :]
    last, twice = after.removesuffix(closing), cut(written(_NUMBERS, _NUMBERS))
    first, quote = before[len(head) :], between_texts.removesuffix(between)
    joint = twice[4].removeprefix(last).removesuffix(first) if len(twice) == 9 else None
    escapes = "Text\\1" not in written({"alpha": "Text\\1"})
    return head, joint, closing, Pairs(first, assign, assign_text, quote, between, last, escapes)


def _pattern(written: str) -> re.Pattern[str]:
    """Matches a template's text with any spacing, ids and numbers. Its first group is the tool's name."""
    pieces = []
    for unit in re.findall(rf"{_VARIABLE.pattern}|\s+|\w+?(?={_NAME})|\w+|.", written):
        if unit == _NAME:
            pieces.append(r"([\w.\-]+)")
        elif _VARIABLE.fullmatch(unit):
            pieces.append(r"[\w\-]*+")
        elif not unit.isspace():
            pieces.append(re.escape(unit))
    end = r"\s*" if written[-1:].isspace() else ""
    return re.compile("".join(rf"\s*{piece}" for piece in pieces) + end)


def _json_at(text: str, start: int) -> tuple[dict[str, Any], int]:
    start = len(text) - len(text[start:].lstrip())
    value, end = json.JSONDecoder(strict=False).raw_decode(text, start)
    if not isinstance(value, dict):
        raise ValueError("the arguments are no object")
    return value, end
