"""Reads a reply's reasoning in any form, and hands it to a chat template in the form that it takes."""

from functools import cached_property
from typing import NamedTuple

from workers.data.example import BadRow
from workers.data.formats.messages import Message
from workers.data.formats.turns import REASONING
from workers.data.tokenize.chat_template import CALLING, REPLY, TAG, THOUGHT, ChatTemplate
from workers.data.tokenize.thought_tags import THINK, ThoughtTags, find_tags

_INLINE = REPLY | {"content": THINK.around(THOUGHT, REPLY["content"])}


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
        return find_tags(self._template, self._shown)

    @cached_property
    def may_open_untagged(self) -> bool:
        """Whether it shows reasoning without tags, and its prompt ends with what a plain reply lacks."""
        prompt = self._template.after_question(as_prompt=True)
        is_untagged = self.exist and not self.tags
        return is_untagged and not self._template.after_question(REPLY).startswith(prompt)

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
