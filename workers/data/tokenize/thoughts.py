"""Finds how a chat template marks reasoning, and gives a reply exactly one thought, which is closed."""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from workers.data.example import BadRow
from workers.data.formats.messages import Message
from workers.data.formats.turns import REASONING
from workers.data.tokenize.chat_template import CALLING, REPLY, TAG, THOUGHT, ChatTemplate

_NAMED_FOR_THOUGHT = re.compile("think|thought|reason", re.IGNORECASE)
_PROMPT_END = 200  # characters, which hold any thought that a generation prompt writes


@dataclass(frozen=True)
class ThoughtTags:
    opening: str  # each with the whitespace that the template puts between it and the reasoning
    closing: str

    @cached_property
    def opener(self) -> str:
        return self.opening.strip()

    @cached_property
    def closer(self) -> str:
        return self.closing.strip()

    def split_prompt(self, prompt: str) -> tuple[str, str]:
        """Parts a generation prompt from the thought that it ends with, which may be open or closed."""
        opener, closer = re.escape(self.opener), re.escape(self.closer)
        found = re.search(rf"(({opener}\s*)?{closer}|{opener})\s*\Z", prompt[-_PROMPT_END:])
        return (prompt.removesuffix(found[0]), found[0]) if found else (prompt, "")

    def complete(self, begun: str, body: str, reasoning: str | None) -> str:
        """Returns what follows a prompt that has `begun` a thought, or not.

        `body` is how the template writes the reply in a finished chat, with or without its `reasoning`.
        """
        if body.lstrip().startswith(self.opener) and self.closer not in body:  # left for the content to close
            body, reasoning = body.partition(self.opener)[2].lstrip(), reasoning or ""
        opener, closer = re.escape(self.opener), re.escape(self.closer)
        empty = re.match(rf"\s*({opener}\s*)?{closer}", body)
        answer = body[empty.end() :] if empty else body
        if self.closer in begun:
            return body.removeprefix(begun) if body.startswith(begun) or not empty else answer.lstrip()
        if reasoning and reasoning.strip():
            if reasoning.strip() not in body:
                body = self.opening + reasoning + self.closing + answer
        elif not empty and (begun or reasoning is not None):
            body = self.opening + (reasoning or "") + self.closer + body
        if not begun:
            return body
        body = body.lstrip().removeprefix(self.opener)
        return body.removeprefix(os.path.commonprefix([begun.removeprefix(self.opener), body]))  # noqa: RUF071


THINK = ThoughtTags("<think>", "</think>")
_INLINE = REPLY | {"content": THINK.opener + THOUGHT + THINK.closer + REPLY["content"]}


class ReplyText(NamedTuple):
    reasoning: str | None
    answer: str
    is_inline: bool = False  # the reasoning is in the content, between tags


class Thoughts:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    @cached_property
    def exist(self) -> bool:
        """Whether the template knows of reasoning. If it does not, think tags are ordinary text."""
        return bool(self.tags or self._shown)

    @cached_property
    def tags(self) -> ThoughtTags | None:
        """None too where reasoning is a message of its own, which only the template can write."""
        if self._shown:
            return self._tags_around(self._shown)
        prompt, plain = self._template.after_question(as_prompt=True), self._template.after_question(REPLY)
        if re.search("</?think>", prompt + plain):
            return THINK
        if (inline := self._template.after_question(_INLINE)) and THOUGHT not in inline:
            return THINK
        for variables in ({}, {"enable_thinking": False}, {"enable_thinking": True}):
            prompt = ChatTemplate(self._template.tokenizer, **variables).after_question(as_prompt=True)
            if tags := _tags_ending(prompt):
                return tags
        return None

    def read(self, message: Message) -> ReplyText:
        """Parts the reasoning of a reply that has been `fit` from its answer."""
        inline = None if REASONING in message else self._split(message["content"])
        return inline or ReplyText(message.get(REASONING), message["content"])

    def fit(self, message: Message, number: int) -> Message:
        """Moves inline reasoning to its own key, unless the template reads it where it is."""
        if message["role"] != "assistant":
            return message
        content, apart = message["content"], message.get(REASONING, "")
        if (wrapped := self._split(apart)) and not wrapped.answer.strip():
            apart = str(wrapped.reasoning).strip()
        if (text := self._split(content)) and (apart or not self._reads_inline):
            inline = str(text.reasoning).strip()
            if not (inline and apart) or inline == apart.strip():
                content, apart = text.answer.lstrip(), apart or inline
            elif not content.lstrip().startswith(inline):  # or else the answer only mentions the closer
                raise BadRow("malformed", f"message {number} has its reasoning twice", "Keep one")
        others = {key: value for key, value in message.items() if key != REASONING}
        return others | {"content": content} | ({REASONING: apart} if apart else {})

    def without_header(self, body: str) -> str:
        """Removes a turn's header, which a template may write where its prompt has only a thought."""
        return next((body.removeprefix(header) for header in self._headers if body.startswith(header)), body)

    def has_tags(self, text: str) -> bool:
        return any(tags.opener in text or tags.closer in text for tags in self._known_tags)

    def is_unclosed(self, text: str) -> bool:
        start = text.lstrip()
        return any(start.startswith(tags.opener) and tags.closer not in text for tags in self._known_tags)

    def _split(self, text: str) -> ReplyText | None:
        """Parts a text that starts with a thought."""
        for tags in self._known_tags:
            before, closer, answer = text.partition(tags.closer)
            # A logged completion lacks the opener where its prompt had it.
            is_logged = tags is self.tags and tags.opener not in before
            if closer and (is_logged or before.lstrip().startswith(tags.opener)):
                return ReplyText(before.lstrip().removeprefix(tags.opener), answer, True)
        return None

    @cached_property
    def _headers(self) -> list[str]:
        """The usual generation prompt, from each of its tags on, and without its thought."""
        prompt = self._template.after_question(as_prompt=True)
        stem = self.tags.split_prompt(prompt)[0] if self.tags else prompt
        return [stem[tag.start() :] for tag in TAG.finditer(stem)]

    @cached_property
    def _known_tags(self) -> list[ThoughtTags]:
        """Those that a row may use: the template's own, and the usual ones."""
        return [tags for tags in (self.tags, THINK) if tags] if self.exist else []

    @cached_property
    def _shown(self) -> str:
        """A reply with its reasoning, or else a call, if the template shows that of either."""
        texts = (self._template.after_question(reply | {REASONING: THOUGHT}) for reply in (REPLY, CALLING))
        return next((text for text in texts if THOUGHT in text), "")

    @cached_property
    def _reads_inline(self) -> bool:
        """Whether think tags in the content come out as its own thought: the only one, and before a call."""
        if not self.tags or (self.tags.opener, self.tags.closer) != (THINK.opener, THINK.closer):
            return False
        after_call = self._template.after_question(CALLING | _INLINE).partition("CalledValue")[2]
        text = self._template.after_question(_INLINE)
        is_only_one = text.count(THINK.opener) <= 1 and text.count(THINK.closer) <= 1
        return bool(text) and is_only_one and THOUGHT not in after_call

    def _tags_around(self, shown: str) -> ThoughtTags | None:
        before, _, after = shown.partition(THOUGHT)
        openers, closer = list(TAG.finditer(before)), TAG.match(after.lstrip())
        if not (openers and closer):
            return None
        plain = self._template.after_question(REPLY)
        ends_any_message = plain.lstrip().startswith(closer[0])
        opens_any_reply = openers[-1][0] in plain and closer[0] not in plain
        if ends_any_message or opens_any_reply:
            return None
        return ThoughtTags(before[openers[-1].start() :], "".join(after.partition(closer[0])[:2]))


def _tags_ending(prompt: str) -> ThoughtTags | None:
    """Reads the tags from a generation prompt that ends with an open thought, or with an empty one."""
    if not (tags := list(TAG.finditer(prompt))) or prompt[tags[-1].end() :].strip():
        return None
    last = tags[-1][0]
    if _NAMED_FOR_THOUGHT.search(last):
        opener = last.replace("/", "", 1)
        closer = f"{opener[0]}/{opener[1:]}"
        return None if "|" in last else ThoughtTags(opener, closer)
    opening = prompt[tags[-2].start() : tags[-1].start()] if len(tags) > 1 else ""
    is_pair = len(tags) > 1 and re.findall(r"\w+", tags[-2][0]) == re.findall(r"\w+", last)
    return ThoughtTags(opening, last) if is_pair and _NAMED_FOR_THOUGHT.search(opening) else None
