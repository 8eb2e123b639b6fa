"""Tells a reply's own text, and the answer in it, from what its chat template puts around it."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from workers.data.example import BadRow, TokenSequence
from workers.data.formats.conversations import Conversation
from workers.data.formats.messages import Message
from workers.data.formats.turns import REASONING
from workers.data.tokenize.chat_template import THOUGHT
from workers.data.tokenize.render import Renderer

PLACEHOLDER_REPLY = {"role": "assistant", "content": "Reply"}
_QUESTION, _SYSTEM = {"role": "user", "content": "Question"}, {"role": "system", "content": "Rules"}
_LAST_TAG = re.compile(r"[<\[]?[^<\[\n]*$")
_PROMPT_END = 32  # tokens, which hold any tag that opens a thought


class ThoughtTags(NamedTuple):
    opening: str
    closing: str


_INLINE = ThoughtTags("<think>", "</think>")  # which rows and rewards use under any template


@dataclass(frozen=True)
class Replies:
    """How one model's replies end, and how they are read."""

    tokenizer: PreTrainedTokenizerBase
    stop_ids: list[int]
    prefix: str = ""  # before a reply's text, such as an empty thought
    suffix: str = ""  # between its text and its stop token
    tags: ThoughtTags | None = None  # of the template, if it shows reasoning

    def decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode([token for token in ids if token not in self.stop_ids]))

    def text(self, ids: list[int]) -> str:
        """The completion that is shown, and that a user's function scores. It keeps any reasoning."""
        return self.own_text(self.decode(ids))

    def own_text(self, written: str) -> str:
        return written.removeprefix(self.prefix).removesuffix(self.suffix)

    def answer(self, prompt: list[int], written: str, is_cut_off: bool = False) -> str:
        """What follows the reasoning. A reply that was cut off while it reasoned has no answer."""
        prompt_end = self.tokenizer.decode(prompt[-_PROMPT_END:]).rstrip()
        for opening, closing in filter(None, (self.tags, _INLINE)):
            if prompt_end.endswith(opening) or written.lstrip().startswith(opening):
                _, is_closed, answer = written.partition(closing)
                if is_closed or is_cut_off:
                    return answer.removesuffix(self.suffix).lstrip()
        return self.own_text(written)

    def as_history(self, text: str) -> str:
        """A completion as an earlier turn of a chat, where the template's tags must not be in its content."""
        return text.split(self.tags.closing, 1)[-1].lstrip() if self.tags else text


def render_reply(renderer: Renderer, reply: Message) -> TokenSequence:
    """Renders a reply to a made-up question, after a system prompt if the template needs one."""
    try:
        return renderer.render(Conversation([_QUESTION, reply], [1]))[-1]
    except BadRow:
        return renderer.render(Conversation([_SYSTEM, _QUESTION, reply], [2]))[-1]


def probe_replies(tokenizer: PreTrainedTokenizerBase, stop_ids: list[int], is_chat: bool = True) -> Replies:
    """Finds what surrounds a reply by rendering made-up ones as training would."""
    if not (is_chat and tokenizer.chat_template):
        return Replies(tokenizer, stop_ids)
    renderer, reply = Renderer(tokenizer, "last"), PLACEHOLDER_REPLY["content"]

    def rendered(message: Message) -> tuple[str, str]:
        with suppress(BadRow):
            sequence = render_reply(renderer, message)
            ids, start = sequence.ids.tolist(), sequence.reply_start
            return tokenizer.decode(ids[:start]), tokenizer.decode(ids[start:-1])
        return "", ""

    prefix, has_reply, suffix = rendered(PLACEHOLDER_REPLY)[1].partition(reply)
    prompt, reasoned = rendered(PLACEHOLDER_REPLY | {REASONING: THOUGHT})
    before, _, after = reasoned.partition(THOUGHT)
    last_tag = _LAST_TAG.search(prompt.rstrip())
    opening = before.strip() or (last_tag[0] if last_tag else "")
    tags = ThoughtTags(opening, after.partition(reply)[0].strip())
    return Replies(tokenizer, stop_ids, prefix if has_reply else "", suffix, tags if all(tags) else None)
