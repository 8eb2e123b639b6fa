"""What a chat template does, found by giving it made-up conversations."""

import json
import os
from functools import cached_property
from typing import Any

from jinja2 import TemplateSyntaxError

from workers.data.example import BadRow
from workers.data.formats.image_cells import in_parts
from workers.data.formats.messages import Message, Tool
from workers.errors import InputError, first_line

_FIX = "Set model.chat_template: chatml, which shows it"
_LINKS = ("tool_call_id", "name")  # of a tool's result to its call, which their order also gives
_QUESTION, _REPLY = {"role": "user", "content": "Question"}, {"role": "assistant", "content": "Reply0"}
_ID = "call00000"  # some templates insist on nine letters or digits


def _call(name: str) -> dict[str, Any]:
    return {"id": _ID, "type": "function", "function": {"name": name, "arguments": {"key": f"{name}Value"}}}


_CALLING = {"role": "assistant", "content": "", "tool_calls": [_call("Called")]}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Any"}}}
_TOOL = {"type": "function", "function": {"name": "Offered", "description": "Any", "parameters": _PARAMETERS}}


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._shown: set[Any] = set()

    def apply(
        self,
        messages: list[Message],
        tools: list[Tool],
        generation_prompt: bool = False,
        images: bool = False,
    ) -> str:
        if images or self._needs_parts:
            messages = _with_parts(messages, images)
        if any("tool_calls" in message for message in messages):
            messages = [_styled(message, *self._call_style) for message in messages]
        return self._apply(messages, tools, generation_prompt)

    @cached_property
    def closing(self) -> tuple[str, str]:
        """What it writes after a reply: up to and including the stop token, and the rest."""
        closing = self.apply([_QUESTION, _REPLY], []).rpartition(_REPLY["content"])[2]
        for marker in self._markers_in(closing):
            before, stop, tail = closing.partition(marker)
            return before + stop, tail
        return closing.rstrip(), closing[len(closing.rstrip()) :]

    @cached_property
    def stop_tokens(self) -> list[str]:
        """The one that ends a reply, then any other that ends a call to a tool."""
        stops = self._markers_in(self.closing[0])[-1:]
        try:
            _, called, after = self.apply([_QUESTION, _CALLING], []).rpartition("CalledValue")
        except BadRow:
            return stops
        markers = self._markers_in(after) if called and stops and stops[0] not in after else []
        return stops + [marker for marker in markers[-1:] if after.rstrip().endswith(marker)]

    @cached_property
    def forced_opening(self) -> str:
        """What the generation prompt starts a reply with, such as "<think>", and no stored reply shows."""
        prompt, whole = self.apply([_QUESTION], [], True), self.apply([_QUESTION, _REPLY], [])
        return prompt[len(os.path.commonprefix([prompt, whole])) :]  # noqa: RUF071

    def check_it_shows(self, messages: list[Message], tools: list[Tool]) -> None:
        """Refuses a conversation of which any part would not reach the model."""
        outline = tuple(
            (one["role"], bool(one["content"]), len(one.get("tool_calls", ())), *one) for one in messages
        )
        if (outline, bool(tools)) in self._shown:
            return
        made_up, offered = [_made_up(index, one) for index, one in enumerate(messages)], [_TOOL] * bool(tools)
        text = self.apply(made_up, offered)
        if tools and "Offered" not in text:
            raise BadRow("template", "the chat template leaves out the row's tools", _FIX)
        for index, message in enumerate(made_up):
            if not all(
                call["function"]["arguments"]["key"] in text for call in message.get("tool_calls", ())
            ):
                raise BadRow("template", "the chat template leaves out a call to a tool", _FIX)
            if message["content"] not in text:
                raise BadRow("template", f"the chat template leaves out the {message['role']} message", _FIX)
            for key in _other_keys(message):
                # Some templates show a reply's reasoning only while it is the newest.
                if message[key] not in text + self.apply(made_up[: index + 1], offered):
                    cause = f'message {index + 1} has "{key}", which the chat template leaves out'
                    raise BadRow("unsupported", cause, "Remove it, or put it in the content")
        self._shown.add((outline, bool(tools)))

    @cached_property
    def _needs_parts(self) -> bool:
        """Some vision-language models' templates show nothing of a content that is plain text."""

        def shows(messages: list[Message]) -> bool:
            try:
                return _QUESTION["content"] in self._apply(messages, [], False)
            except BadRow:
                return False

        return not shows([_QUESTION, _REPLY]) and shows(_with_parts([_QUESTION, _REPLY], False))

    @cached_property
    def _call_style(self) -> tuple[bool, bool]:
        """Whether it wants arguments as JSON text, and whether it wants no content to be None."""
        for style in ((False, False), (True, False), (False, True), (True, True)):
            try:
                text = self._apply([_QUESTION, _styled(_CALLING, *style)], [], False)
            except BadRow:
                continue
            if "CalledValue" in text and "'CalledValue'}" not in text:  # which is Python's, and not JSON
                return style
        return False, False

    def _markers_in(self, text: str) -> list[str]:
        added = self._added
        return [added[id_] for id_ in self._tokenizer.encode(text, add_special_tokens=False) if id_ in added]

    @cached_property
    def _added(self) -> dict[int, str]:
        added = self._tokenizer.added_tokens_decoder
        return {id_: token.content for id_, token in added.items() if token.content.strip()}

    def _apply(self, messages: list[Message], tools: list[Tool], generation_prompt: bool) -> str:
        options = self._tokenizer.init_kwargs.get("chat_template_kwargs", {})
        options = options | {"tools": tools} if tools else options
        try:
            text = self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=generation_prompt, **options
            )
        except TemplateSyntaxError as error:
            raise InputError(
                f"model.chat_template line {error.lineno}: {first_line(error)}. Correct the template."
            ) from None
        except Exception as error:  # a template is a program, and may raise anything
            cause = f"the chat template refuses this conversation ({first_line(error)})"
            raise BadRow("template", cause, "Change the row, or set model.chat_template: chatml") from None
        return str(text)


def _with_parts(messages: list[Message], images: bool) -> list[Message]:
    """Text beside a call to a tool, and a tool's result, stay text."""
    return [
        one
        if one["role"] == "tool" or "tool_calls" in one
        else one | {"content": in_parts(one["content"], images)}
        for one in messages
    ]


def _other_keys(message: Message) -> list[str]:
    usual = ("role", "content", "tool_calls", *(_LINKS if message["role"] == "tool" else ()))
    return [key for key in message if key not in usual]


def _made_up(index: int, message: Message) -> Message:
    """A message of the same outline, whose every part can be recognised."""
    made: Message = {key: f"Message{index}{key}." for key in message} | {"role": message["role"]}
    if calls := message.get("tool_calls"):
        made["tool_calls"] = [_call(f"Called{index}x{number}") for number in range(len(calls))]
        made["content"] = made["content"] if message["content"] else ""
    return made | ({"tool_call_id": _ID} if message["role"] == "tool" else {})


def _styled(message: Message, arguments_as_text: bool, empty_as_none: bool) -> Message:
    if "tool_calls" not in message:
        return message
    calls = message["tool_calls"]
    if arguments_as_text:
        texts = [json.dumps(call["function"]["arguments"], ensure_ascii=False) for call in calls]
        calls = [
            call | {"function": call["function"] | {"arguments": text}}
            for call, text in zip(calls, texts, strict=True)
        ]
    return message | {"tool_calls": calls, "content": message["content"] or (None if empty_as_none else "")}
