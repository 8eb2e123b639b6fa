"""Refuses a conversation of which a chat template would leave out a part."""

import re
from collections.abc import Iterator
from typing import Any

from workers.data.example import BadRow
from workers.data.formats.messages import Message, Tool
from workers.data.formats.turns import REASONING
from workers.data.tokenize.chat_template import CALL_ID, CALLING, TOOL, ChatTemplate, made_up_call
from workers.data.tokenize.turn_markers import strings_in

_WORD = re.compile("[A-Za-z0-9]+")  # which no template needs to escape


def left_out(part: str, fix: str = "Set model.chat_template: chatml, which shows it") -> BadRow:
    return BadRow("template", f"the chat template leaves out {part}", fix)


class OmissionCheck:
    """Renders a made-up conversation for each structure that rows have, and looks for its every part."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._checked: set[Any] = set()

    def check(self, messages: list[Message], tools: list[Tool]) -> None:
        structure = tuple(
            (turn["role"], bool(turn["content"]), *map(_is_named_by_id, turn.get("tool_calls", ())), *turn)
            for turn in messages
        )
        # A speaker's name tells the model nothing unless its role has another.
        speakers = {(turn["role"], turn["name"]) for turn in messages if "name" in turn}
        roles = [role for role, _ in speakers if role != "tool"]
        shared_roles = frozenset(role for role in roles if roles.count(role) > 1)
        if (checked := (structure, bool(tools), shared_roles)) not in self._checked:
            probe = [_probe_message(index, message) for index, message in enumerate(messages)]
            self._check(probe, [TOOL] if tools else [], shared_roles)
            self._checked.add(checked)

    @property
    def _shows_calls(self) -> bool:
        return "CalledValue" in self._template.after_question(CALLING)

    def _check(self, probe: list[Message], tools: list[Tool], shared_roles: frozenset[str]) -> None:
        try:
            text = self._template.apply(probe, tools)
        except BadRow:
            if any("tool_calls" in message for message in probe) and not self._shows_calls:
                raise left_out("a call to a tool") from None  # which says more than its own error
            raise
        if tools and TOOL["function"]["name"] not in text:
            if not self._shows_calls:
                raise left_out("the row's tools")
            fix = "Describe them in the system prompt, and list their column in data.ignore_columns"
            raise left_out("the row's tools", fix)

        def shows(index: int, part: str) -> bool:
            """Some templates show a part of a reply only while that is the newest."""
            return part in text or part in self._template.apply(probe[: index + 1], tools)

        for index, message in enumerate(probe):
            calls = [call["function"] for call in message.get("tool_calls", ())]
            missing = [call for call in calls if call["arguments"]["key"] not in text]
            if missing and missing == calls:
                raise left_out("a call to a tool")
            if missing:
                raise left_out("one of a reply's several calls", "Give each call a reply of its own")
            if not all(call["name"] in text for call in calls):
                raise left_out("the name of the tool that is called")
            if calls and not shows(index, message["content"]):
                raise left_out(
                    "the text beside a call", "Remove the text, or set model.chat_template: chatml"
                )
            if not calls and message["content"] not in text:
                raise left_out(f"the {message['role']} message")
            usual = ["role", "content", "tool_calls"]
            usual += [] if message["role"] in shared_roles else ["name"]
            usual += ["tool_call_id"] if message["role"] == "tool" else []  # their order links them too
            for key in (key for key in message if key not in usual):
                if not shows(index, message[key]):
                    cause = f'message {index + 1} has "{key}", which the chat template leaves out'
                    raise BadRow("unsupported", cause, "Remove it, or put it in the content")


def lost_from_calls(message: Message, reply: str) -> str | None:
    """Returns a word of the message's calls that its rendered reply lacks."""
    if not (calls := message.get("tool_calls")):
        return None
    shown = set(_WORD.findall(reply))
    return next((word for word in _words_in(calls) if word not in shown and word not in reply), None)


def _words_in(calls: list[dict[str, Any]]) -> Iterator[str]:
    for call in calls:
        for text in strings_in([call["function"]["name"], call["function"]["arguments"]]):
            yield from _WORD.findall(text)


def _is_named_by_id(call: dict[str, Any]) -> bool:
    """As in "functions.weather:0", which is all that some templates write of a call's name."""
    return bool(re.search(rf"(?<!\w){re.escape(call['function']['name'])}(?!\w)", str(call.get("id", ""))))


def _probe_message(index: int, message: Message) -> Message:
    """Makes up a message of the same structure, whose every part can be recognised in the output."""
    made: Message = {key: f"Message{index}{key}." for key in message if key != REASONING}
    made["role"] = message["role"]
    if calls := message.get("tool_calls"):
        made["tool_calls"] = []
        for number, call in enumerate(calls):
            name = f"Tool{index}x{number}x"
            probe = made_up_call(f"Called{index}x{number}", name if _is_named_by_id(call) else CALL_ID)
            probe["function"]["name"] = name
            made["tool_calls"].append(probe)
        made["content"] = made["content"] if message["content"] else ""
    return made | ({"tool_call_id": CALL_ID} if message["role"] == "tool" else {})
