"""Renders one reply as inference would meet it: the generation prompt, and what the model must then write.

A template writes a reply for a finished chat, which may differ from how it is generated: its reasoning may be
gone, its thought open or closed where the prompt's is not, and its stop token left to the next message.
"""

import os
import re
import secrets
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from workers.data.example import BadRow
from workers.data.formats.conversations import Conversation
from workers.data.formats.messages import Message, Tool
from workers.data.formats.turns import REASONING
from workers.data.readers.written_numbers import to_json
from workers.data.tokenize.chat_template import QUESTION, REPLY, TAG, THOUGHT, ChatTemplate
from workers.data.tokenize.omissions import OmissionCheck, left_out, lost_from_calls
from workers.data.tokenize.stops import Stops
from workers.data.tokenize.thought_tags import THINK
from workers.data.tokenize.thoughts import ReplyText, Thoughts

# These stand in for a row's text while the template's own is taken apart. No row can have them.
_REASONING, _ANSWER, _PLACE = (f"Mask{secrets.token_hex(8)}" for _ in range(3))
_MASKS = re.compile(f"{_REASONING}|{_ANSWER}")
_UNIT = re.compile(rf"{TAG.pattern}|\w+")  # that two texts are never said to part inside
_SWITCH_NAME = re.compile(r"\b\w*(?:think|reason)\w*")
_SWITCH_VALUES = (True, False, "high", "thinking")


class TurnText(NamedTuple):
    prompt: str
    reply: str  # up to and including its stop token


class ReplyRenderer:
    def __init__(self, template: ChatTemplate, advises: bool = True) -> None:
        """If it `advises`, a refusal of reasoning names the variable that would turn thinking on."""
        self._template, self._advises, self._omissions = template, advises, OmissionCheck(template)
        self._thoughts, self.stops = Thoughts(template), Stops(template)

    def fit(self, chat: Conversation) -> Conversation:
        """Puts reasoning and the ids of calls as the template takes them. Refuses what it cannot show."""
        messages = [self._thoughts.fit(message, number) for number, message in enumerate(chat.messages, 1)]
        messages = self._template.with_fitting_ids(messages)
        self._omissions.check(messages, chat.tools)
        for number, message in enumerate(messages, 1):
            if REASONING in message and not (message["role"] == "assistant" and self._thoughts.exist):
                raise self._reasoning_refusal(number, is_closed=False)
        return replace(chat, messages=messages)

    def render(self, tools: list[Tool], images: bool, messages: list[Message]) -> TurnText:
        """Renders the last message, of a conversation that has been `fit`, as the reply to the others."""
        prompt = self._template.apply(messages[:-1], tools, True, images)
        text = self._thoughts.read(messages[-1])
        if self._thoughts.is_unclosed(text.answer):
            raise BadRow(
                "malformed", f"message {len(messages)} opens a thought, and never closes it", "Close it"
            )
        is_masked = self._needs_mask(messages[-1], text.answer)
        reply = self._reply(prompt, tools, images, messages, text, is_masked)
        if not is_masked and text.answer.strip() not in reply:  # the template has escaped it, or cut it
            as_typed = self._reply(prompt, tools, images, messages, text, True)
            reply = max(reply, as_typed, key=lambda written: len("".join(written.split())))
        if word := lost_from_calls(messages[-1], reply):
            raise left_out(f'"{word}" of the call in message {len(messages)}, before its stop token')
        return TurnText(prompt, reply)

    def hidden_later(self, chat: Conversation) -> list[int]:
        """Lists the earlier replies of which the last one's prompt lacks some text."""
        texts = {}
        for index in chat.replies[:-1]:
            reasoning, answer, _ = self._thoughts.read(message := chat.messages[index])
            may_be_cut = self._needs_mask(message, answer) or TAG.search(answer)
            texts[index] = [reasoning or "", answer if may_be_cut else ""]
        if not any(map(any, texts.values())):
            return []
        prompt = self._template.apply(chat.messages[:-1], chat.tools, True, bool(chat.images))
        return [index for index, parts in texts.items() if any(part.strip() not in prompt for part in parts)]

    @cached_property
    def thinking_switch(self) -> dict[str, Any]:
        """The template's variable that lets reasoning be trained, if it cannot be as things are."""
        tokenizer = self._template.tokenizer
        if not self._advises or _trains_reasoning(ChatTemplate(tokenizer)):
            return {}
        names = {*_SWITCH_NAME.findall(str(tokenizer.chat_template))}
        for name in sorted(names, key=lambda name: (name != "enable_thinking", name)):
            for value in _SWITCH_VALUES:
                if _trains_reasoning(ChatTemplate(tokenizer, **{name: value})):
                    return {name: value}
        return {}

    def _needs_mask(self, message: Message, answer: str) -> bool:
        """Whether the template might drop or misread it, or it might be taken for the template's text."""
        has_tags = self._thoughts.has_tags(answer) or self.stops.pattern.search(answer)
        return bool(has_tags or "tool_calls" in message)

    def _reply(
        self,
        prompt: str,
        tools: list[Tool],
        images: bool,
        messages: list[Message],
        text: ReplyText,
        masks_answer: bool,
    ) -> str:
        *context, message = messages
        reasoning = text.reasoning and _masked(text.reasoning, _REASONING)
        answer = _masked(text.answer, _ANSWER) if masks_answer else text.answer
        if text.is_inline:
            message = message | {"content": THINK.around(reasoning or "", answer)}
        else:
            message = message | {"content": answer} | ({REASONING: reasoning} if reasoning else {})

        tags, has_reasoning = self._thoughts.tags, _REASONING in (reasoning or "")
        stem, begun = tags.split_prompt(prompt) if tags else (prompt, "")
        if has_reasoning and tags and tags.closer in begun:
            raise self._reasoning_refusal(len(messages), is_closed=True)
        body = self._after(stem, context, message, tools, images)
        if has_reasoning and (body is None or not (tags or _REASONING in body)):
            raise self._reasoning_refusal(len(messages), is_closed=body is None)
        if body is None:
            cause = f"the chat template's generation prompt cannot lead to message {len(messages)}"
            raise BadRow("template", cause, "Correct the template, or set model.chat_template: chatml")
        if tags:
            body = tags.complete(begun, self._thoughts.without_header(body) if begun else body, reasoning)
        reply = self.stops.cut(body, "tool_calls" in message)
        for mask in _MASKS.findall(f"{reasoning} {answer}"):
            if mask not in reply:
                raise left_out(f"some of message {len(messages)}, before its stop token")
        texts = {_REASONING: text.reasoning or "", _ANSWER: text.answer}
        return _MASKS.sub(lambda mask: texts[mask[0]].strip(), reply)

    def _after(
        self, stem: str, context: list[Message], reply: Message, tools: list[Tool], images: bool
    ) -> str | None:
        """What the template writes for a reply after `stem`, which is its prompt without a tagged thought."""
        if REASONING not in reply and self._thoughts.may_open_untagged:
            # Only the template knows how to close such a thought, so it gets one, which is then emptied.
            body = self._after(stem, context, reply | {REASONING: _REASONING}, tools, images)
            if body and body.lstrip().startswith(_REASONING):
                return body.replace(_REASONING, "")
        whole = self._template.apply([*context, reply], tools, False, images)
        return whole[len(stem) :] if whole.startswith(stem) else self._align(context, reply, tools, images)

    def _align(self, context: list[Message], reply: Message, tools: list[Tool], images: bool) -> str | None:
        """Finds a reply in a chat that does not begin with its prompt, by what follows the message before."""
        marked = [*context[:-1], context[-1] | {"content": context[-1]["content"] + _PLACE}]

        def following(*replies: Message) -> str:
            text = self._template.apply(marked + list(replies), tools, not replies, images)
            return text.partition(_PLACE)[2]

        prompt, whole, tags = following(), following(reply), self._thoughts.tags
        stem = tags.split_prompt(prompt)[0] if tags else prompt
        if not whole or whole.startswith(stem):
            return whole[len(stem) :] or None
        # The prompt ends with something that a finished chat lacks, or has in another form.
        lead_in, _, closing = following(REPLY).partition(REPLY["content"])
        shared = _shared_start(stem, lead_in)
        if not whole.startswith(shared):
            return None
        header = lead_in[len(shared) :]
        has_own_closer = self.stops.pattern.split(closing)[0].strip()
        is_the_replys = has_own_closer or not stem[len(shared) :].strip() or self._thoughts.has_tags(header)
        return whole[len(shared) :].removeprefix("" if is_the_replys else header)

    def _reasoning_refusal(self, number: int, is_closed: bool) -> BadRow:
        cause = f'message {number} has "{REASONING}", which the chat template leaves out under any name'
        fix = "Remove it" if self._thoughts.exist else "Remove it, or put it in the content"
        if is_closed:
            cause = f"message {number} has reasoning, but the chat template's prompt has thinking turned off"
            fix = "Remove the reasoning, or use a template that lets the model think"
        for name, value in self.thinking_switch.items():
            fix = f"Set model.chat_template_kwargs: {{{name}: {to_json(value)}}}"
        return BadRow("unsupported", cause, fix)


def _trains_reasoning(template: ChatTemplate) -> bool:
    try:
        ReplyRenderer(template, advises=False).render([], False, [QUESTION, REPLY | {REASONING: THOUGHT}])
    except BadRow:
        return False
    return True


def _masked(text: str, mask: str) -> str:
    """Keeps the whitespace around it, so that the template can trim that as it would."""
    return text.replace(text.strip(), mask, 1) if text.strip() else text


def _shared_start(first: str, second: str) -> str:
    end = len(os.path.commonprefix([first, second]))  # noqa: RUF071
    units = (unit for text in (first, second) for unit in _UNIT.finditer(text))
    return first[: min((unit.start() for unit in units if unit.start() < end < unit.end()), default=end)]
