"""Finds out what a chat template does, by probing it with made-up conversations."""

import os
from functools import cached_property
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateSyntaxError

from workers.data.example import BadRow
from workers.data.formats.image_cells import in_parts
from workers.data.formats.messages import Message, Tool
from workers.data.readers.written_numbers import mask_numbers, restore_numbers, to_json
from workers.errors import InputError, first_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_FIX = "Set model.chat_template: chatml, which shows it"
_QUESTION, _REPLY = {"role": "user", "content": "Question"}, {"role": "assistant", "content": "Reply0"}
_ID = "call00000"  # some templates insist on nine letters or digits


def _call(name: str) -> dict[str, Any]:
    return {"id": _ID, "type": "function", "function": {"name": name, "arguments": {"key": f"{name}Value"}}}


_CALLING = {"role": "assistant", "content": "", "tool_calls": [_call("Called")]}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Any"}}}
_TOOL = {"type": "function", "function": {"name": "Offered", "description": "Any", "parameters": _PARAMETERS}}


class ChatTemplate:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        self._checked: set[Any] = set()

    def apply(
        self, messages: list[Message], tools: list[Tool], as_prompt: bool = False, images: bool = False
    ) -> str:
        """Renders the messages. `as_prompt` adds the generation prompt."""
        if images or self._needs_parts:
            messages = [_with_parts(turn, images) for turn in messages]
        messages = [_restyled(turn, *self._call_style) if "tool_calls" in turn else turn for turn in messages]
        return self._apply(messages, tools, as_prompt)

    @cached_property
    def closing(self) -> tuple[str, str]:
        """The text after a reply: up to and including the stop token, and the rest."""
        closing = self.apply([_QUESTION, _REPLY], []).rpartition(_REPLY["content"])[2]
        for token in self._special_tokens_in(closing):
            before, stop, tail = closing.partition(token)
            return before + stop, tail
        return closing.rstrip(), closing[len(closing.rstrip()) :]

    @cached_property
    def stop_tokens(self) -> list[str]:
        """The token that ends a reply, then any other that ends a call to a tool."""
        stops = self._special_tokens_in(self.closing[0])[-1:]
        try:
            _, called, after = self.apply([_QUESTION, _CALLING], []).rpartition("CalledValue")
        except BadRow:
            return stops
        special = self._special_tokens_in(after) if called and stops and stops[0] not in after else []
        return stops + [token for token in special[-1:] if after.rstrip().endswith(token)]

    @cached_property
    def forced_opening(self) -> str:
        """The start of a reply that only the generation prompt writes, such as "<think>"."""
        prompt, whole = self.apply([_QUESTION], [], True), self.apply([_QUESTION, _REPLY], [])
        return prompt[len(os.path.commonprefix([prompt, whole])) :]  # noqa: RUF071

    @cached_property
    def frames(self) -> tuple[str, str]:
        """What it writes around the messages of an ordinary chat, and around a call and its result."""
        system, chat = {"role": "system", "content": "Rules"}, [_QUESTION, _REPLY, _QUESTION, _REPLY]
        result = {"role": "tool", "content": "Result", "tool_call_id": _ID, "name": "Called"}

        def shown(messages: list[Message], as_prompt: bool = False) -> str:
            try:
                return self.apply(messages, [], as_prompt)
            except BadRow:
                return ""

        before = [system] if shown([system, *chat]) else []
        return shown(before + chat) + shown([*before, _QUESTION], True), shown([_QUESTION, _CALLING, result])

    def check_it_shows(self, messages: list[Message], tools: list[Tool]) -> None:
        """Refuses a conversation of which any part would not reach the model."""
        structure = tuple(
            (turn["role"], bool(turn["content"]), len(turn.get("tool_calls", ())), *turn) for turn in messages
        )
        # A speaker's name tells the model nothing unless its role has another.
        speakers = {(turn["role"], turn["name"]) for turn in messages if "name" in turn}
        roles = [role for role, _ in speakers if role != "tool"]
        shared_roles = frozenset(role for role in roles if roles.count(role) > 1)
        if (checked := (structure, bool(tools), shared_roles)) in self._checked:
            return
        probe = [_probe_message(index, message) for index, message in enumerate(messages)]
        offered = [_TOOL] if tools else []
        text = self.apply(probe, offered)
        if tools and "Offered" not in text:
            raise BadRow("template", "the chat template leaves out the row's tools", _FIX)
        for index, message in enumerate(probe):
            calls = message.get("tool_calls", ())
            if not all(call["function"]["arguments"]["key"] in text for call in calls):
                raise BadRow("template", "the chat template leaves out a call to a tool", _FIX)
            if message["content"] not in text:
                raise BadRow("template", f"the chat template leaves out the {message['role']} message", _FIX)
            usual = ["role", "content", "tool_calls"]
            usual += [] if message["role"] in shared_roles else ["name"]
            usual += ["tool_call_id"] if message["role"] == "tool" else []  # their order links them too
            for key in (key for key in message if key not in usual):
                # Some templates show a reply's reasoning only while it is the newest.
                if message[key] not in text and message[key] not in self.apply(probe[: index + 1], offered):
                    cause = f'message {index + 1} has "{key}", which the chat template leaves out'
                    raise BadRow("unsupported", cause, "Remove it, or put it in the content")
        self._checked.add(checked)

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether content must be a list of parts, as for some vision-language models' templates."""
        plain, question = [_QUESTION, _REPLY], _QUESTION["content"]
        parts = [_with_parts(turn, False) for turn in plain]
        return question not in self._probe(plain) and question in self._probe(parts)

    @cached_property
    def _call_style(self) -> tuple[bool, bool]:
        """Whether it wants arguments as JSON text, and whether it wants no content to be None."""
        for style in ((False, False), (True, False), (False, True), (True, True)):
            text = self._probe([_QUESTION, _restyled(_CALLING, *style)])
            if "CalledValue" in text and "'CalledValue'}" not in text:  # which is Python's, and not JSON
                return style
        return False, False

    def _probe(self, messages: list[Message]) -> str:
        """Renders the messages as they are. Returns nothing if the template refuses them."""
        try:
            return self._apply(messages, [], False)
        except BadRow:
            return ""

    def _special_tokens_in(self, text: str) -> list[str]:
        added = self._tokenizer.added_tokens_decoder
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        return [added[id_].content for id_ in ids if id_ in added and added[id_].content.strip()]

    def _apply(self, messages: list[Message], tools: list[Tool], as_prompt: bool) -> str:
        options = self._tokenizer.init_kwargs.get("chat_template_kwargs", {})
        options = options | {"tools": mask_numbers(tools)} if tools else options
        try:
            text = self._tokenizer.apply_chat_template(
                mask_numbers(messages), tokenize=False, add_generation_prompt=as_prompt, **options
            )
        except TemplateSyntaxError as error:
            cause = f"line {error.lineno}: {first_line(error)}"
            raise InputError(f"model.chat_template {cause}. Correct the template.") from None
        except Exception as error:  # a template is a program, and may raise anything
            cause = f"the chat template refuses this conversation ({first_line(error)})"
            raise BadRow("template", cause, "Change the row, or set model.chat_template: chatml") from None
        return restore_numbers(str(text))


def is_only_text(message: Message) -> bool:
    return message.keys() <= {"role", "content", "name"}


def _with_parts(message: Message, images: bool) -> Message:
    """Turns its content into parts. Text beside a tool call, and a tool's result, stay text."""
    stays_text = message["role"] == "tool" or "tool_calls" in message
    return message if stays_text else message | {"content": in_parts(message["content"], images)}


def _probe_message(index: int, message: Message) -> Message:
    """Makes up a message of the same structure, whose every part can be recognised in the output."""
    made: Message = {key: f"Message{index}{key}." for key in message} | {"role": message["role"]}
    if calls := message.get("tool_calls"):
        made["tool_calls"] = [_call(f"Called{index}x{number}") for number in range(len(calls))]
        made["content"] = made["content"] if message["content"] else ""
    return made | ({"tool_call_id": _ID} if message["role"] == "tool" else {})


def _restyled(message: Message, arguments_as_text: bool, empty_as_none: bool) -> Message:
    calls = message["tool_calls"]
    if arguments_as_text:
        calls = [call | {"function": dict(call["function"])} for call in calls]
        for call in calls:
            call["function"]["arguments"] = to_json(call["function"]["arguments"])
    return message | {"tool_calls": calls, "content": message["content"] or (None if empty_as_none else "")}
