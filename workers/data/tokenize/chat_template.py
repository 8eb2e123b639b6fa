"""Renders messages with a chat template, in the form that it takes, which made-up conversations reveal."""

import re
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateSyntaxError

from workers.data.example import BadRow
from workers.data.formats.image_cells import in_parts
from workers.data.formats.messages import Message, Tool
from workers.data.formats.turns import REASONING, REASONING_KEYS
from workers.data.readers.written_numbers import mask_numbers, restore_numbers, to_json
from workers.errors import InputError, first_line
from workers.storage import digest

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Za-z_]+\]|◁/?\w+▷")  # which looks like a control token
CALL_ID = "call00000"
_FITTING_ID = re.compile("[A-Za-z0-9]{9}")  # which some templates insist on
_AS_PART = "content"  # in place of a key for reasoning: it is a part of the content


def made_up_call(name: str, call_id: str = CALL_ID) -> dict[str, Any]:
    function = {"name": name, "arguments": {"key": f"{name}Value"}}
    return {"id": call_id, "type": "function", "function": function}


QUESTION: Message = {"role": "user", "content": "Question0"}
REPLY: Message = {"role": "assistant", "content": "Reply0"}
THOUGHT = "Thought0"
CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [made_up_call("Called")]}
RESULT: Message = {"role": "tool", "content": "Result0", "tool_call_id": CALL_ID, "name": "Called"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Any"}}}
TOOL: Tool = {
    "type": "function",
    "function": {"name": "Offered", "description": "Any", "parameters": _PARAMETERS},
}


class ChatTemplate:
    """A tokenizer's template. `variables` override its `chat_template_kwargs`."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", **variables: Any) -> None:
        self.tokenizer, self.variables = tokenizer, variables

    def apply(
        self, messages: list[Message], tools: list[Tool], as_prompt: bool = False, images: bool = False
    ) -> str:
        """Renders the messages. `as_prompt` adds the generation prompt."""
        return self._apply([self._styled(message, images) for message in messages], tools, as_prompt)

    def after_question(self, *messages: Message, as_prompt: bool = False) -> str:
        """What it writes after a made-up question that these follow. Empty if it refuses them."""
        text = self._probe([self._styled(message) for message in (QUESTION, *messages)], as_prompt)
        return text.partition(QUESTION["content"])[2]

    def added_tokens_in(self, text: str) -> list[str]:
        ids = self.tokenizer.encode(text, add_special_tokens=False)
        return [self.added_tokens[id_] for id_ in ids if id_ in self.added_tokens]

    @cached_property
    def added_tokens(self) -> dict[int, str]:
        added = self.tokenizer.added_tokens_decoder
        return {id_: token.content for id_, token in added.items() if token.content.strip()}

    @cached_property
    def frames(self) -> tuple[str, str]:
        """What it writes around the messages of an ordinary chat, and around a call and its result."""
        system, chat = {"role": "system", "content": "Rules"}, [QUESTION, REPLY, QUESTION, REPLY]

        def shown(messages: list[Message], as_prompt: bool = False) -> str:
            return self._probe(list(map(self._styled, messages)), as_prompt)

        before = [system] if shown([system, *chat]) else []
        return shown(before + chat) + shown([*before, QUESTION], True), shown([QUESTION, CALLING, RESULT])

    def with_fitting_ids(self, messages: list[Message]) -> list[Message]:
        """Replaces the ids of calls that it would refuse, and those in their results."""
        if not any("tool_calls" in message for message in messages) or not any(self._id_rules):
            return messages

        def fitting(given: Any, place: tuple[int, int]) -> Any:
            is_kept = given and (not self._id_rules[1] or _FITTING_ID.fullmatch(str(given)))
            return given if is_kept else digest([given or place])[:9]

        fitted, unanswered = [], []
        for index, message in enumerate(messages):
            if calls := message.get("tool_calls"):
                calls = [call | {"id": fitting(call.get("id"), (index, at))} for at, call in enumerate(calls)]
                message, unanswered = message | {"tool_calls": calls}, [call["id"] for call in calls]
            elif message["role"] == "tool":  # results are in the order of their calls
                in_order = unanswered.pop(0) if unanswered else None
                own = fitting(message.get("tool_call_id") or in_order, (index, 0))
                is_linked = in_order is None or own in unanswered
                message = message | {"tool_call_id": own if is_linked else in_order}
            fitted.append(message)
        return fitted

    def _styled(self, message: Message, images: bool = False) -> Message:
        reasoning, is_call = message.get(REASONING), "tool_calls" in message
        if reasoning and is_call and message["content"] and self._has_one_text_for_a_call:
            message, reasoning = message | {"content": ""}, f"{reasoning}\n\n{message['content']}"
        if images or self.needs_parts:
            message = _with_parts(message, images)
        if is_call:
            message = _restyled(message, *self._call_style)
        if reasoning and (key := self._reasoning_keys[is_call]):
            message = _with_reasoning(message, reasoning, key)
        return message

    @cached_property
    def needs_parts(self) -> bool:
        """Whether content must be a list of parts, as for some vision-language models' templates."""
        plain, question = [QUESTION, REPLY], QUESTION["content"]
        parts = [_with_parts(turn, False) for turn in plain]
        return question not in self._probe(plain) and question in self._probe(parts)

    @cached_property
    def _call_style(self) -> tuple[bool, bool]:
        """Whether it wants arguments as JSON text, and whether it wants no content to be None."""
        for style in ((False, False), (True, False), (False, True), (True, True)):
            text = self._probe([self._styled(QUESTION), _restyled(CALLING, *style)])
            if "CalledValue" in text and "'CalledValue'}" not in text:  # which is Python's, and not JSON
                return style
        return False, False

    @cached_property
    def _reasoning_keys(self) -> tuple[str | None, str | None]:
        """Where it reads the reasoning of a reply, and that of a call."""

        def key_for(message: Message) -> str | None:
            for key in (*REASONING_KEYS, "tool_plan", _AS_PART):
                text = self._probe([self._styled(QUESTION), _with_reasoning(message, THOUGHT, key)])
                if THOUGHT in text and (key != _AS_PART or not re.search("[\"']thinking[\"']", text)):
                    return key
            return None

        return key_for(self._styled(REPLY)), key_for(self._styled(CALLING))

    @cached_property
    def _has_one_text_for_a_call(self) -> bool:
        """Whether it refuses a call that has both reasoning and text, since they would share one place."""
        key, calling = self._reasoning_keys[True], self._styled(CALLING | REPLY)
        return bool(key and not self._probe([self._styled(QUESTION), _with_reasoning(calling, THOUGHT, key)]))

    @cached_property
    def _id_rules(self) -> tuple[bool, bool]:
        """Whether it needs a call to have an id, and whether it needs that to be nine letters or digits."""

        def takes(call: dict[str, Any], link: dict[str, str]) -> bool:
            result = {key: value for key, value in RESULT.items() if key != "tool_call_id"} | link
            text = self.after_question(CALLING | {"tool_calls": [call]}, result)
            return "CalledValue" in text and RESULT["content"] in text

        call, longer = made_up_call("Called"), f"{CALL_ID}_0"
        if not takes(call, {"tool_call_id": CALL_ID}):
            return False, False
        without_id = {key: value for key, value in call.items() if key != "id"}
        return not takes(without_id, {}), not takes(call | {"id": longer}, {"tool_call_id": longer})

    def _probe(self, messages: list[Message], as_prompt: bool = False) -> str:
        """Renders the messages as they are. Returns nothing if the template refuses them."""
        # Some templates show calls only when there are tools, and some need tools for any chat.
        has_calls = any("tool_calls" in message for message in messages)
        for tools in ([TOOL], []) if has_calls else ([], [TOOL]):
            with suppress(BadRow):
                return self._apply(messages, tools, as_prompt)
        return ""

    def _apply(self, messages: list[Message], tools: list[Tool], as_prompt: bool) -> str:
        options = self.tokenizer.init_kwargs.get("chat_template_kwargs", {}) | self.variables
        options = options | {"tools": mask_numbers(tools)} if tools else options
        try:
            text = self.tokenizer.apply_chat_template(
                mask_numbers(messages), tokenize=False, add_generation_prompt=as_prompt, **options
            )
        except TemplateSyntaxError as error:
            cause = f"line {error.lineno}: {first_line(error)}"
            raise InputError(f"model.chat_template {cause}. Correct the template.") from None
        except Exception as error:  # a template is a program, and may raise anything
            cause = f"the chat template refuses this conversation ({first_line(error)})"
            raise BadRow("template", cause, "Change the row, or set model.chat_template: chatml") from None
        return restore_numbers(str(text))


def _with_parts(message: Message, images: bool) -> Message:
    """Turns its content into parts. Text beside a tool call, and a tool's result, stay text."""
    stays_text = message["role"] == "tool" or "tool_calls" in message
    return message if stays_text else message | {"content": in_parts(message["content"], images)}


def _with_reasoning(message: Message, reasoning: str, key: str) -> Message:
    message = {name: value for name, value in message.items() if name != REASONING}
    if key != _AS_PART:
        return message | {key: reasoning}
    content = message["content"] or []
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    return message | {"content": [{"type": "thinking", "thinking": reasoning}, *parts]}


def _restyled(message: Message, arguments_as_text: bool, empty_as_none: bool) -> Message:
    calls = message["tool_calls"]
    if arguments_as_text:
        calls = [call | {"function": dict(call["function"])} for call in calls]
        for call in calls:
            call["function"]["arguments"] = to_json(call["function"]["arguments"])
    return message | {"tool_calls": calls, "content": message["content"] or (None if empty_as_none else "")}
