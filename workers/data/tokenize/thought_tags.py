"""Finds the tags in which a chat template puts reasoning, and closes a reply's thought with them."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from workers.data.tokenize.chat_template import REPLY, TAG, THOUGHT, ChatTemplate

_NAMED_FOR_THOUGHT = re.compile("think|thought|reason", re.IGNORECASE)
_DIRECTIONS = {"begin", "start", "end", "of"}  # the words in which an opener and its closer may differ
_PROMPT_END = 200  # characters, which hold any thought that a generation prompt writes


@dataclass(frozen=True)
class ThoughtTags:
    opening: str  # each with the whitespace that the template puts between it and the reasoning
    closing: str
    first_words: str = ""  # of the reasoning, if the generation prompt writes them

    @cached_property
    def opener(self) -> str:
        return self.opening.strip()

    @cached_property
    def closer(self) -> str:
        return self.closing.strip()

    def around(self, reasoning: str, answer: str) -> str:
        return self.opening + reasoning + self.closing + answer

    def split_prompt(self, prompt: str) -> tuple[str, str]:
        """Parts a generation prompt from the thought that it ends with, which may be open or closed."""
        found = self._at_the_end.search(prompt[-_PROMPT_END:])
        return (prompt.removesuffix(found[0]), found[0]) if found else (prompt, "")

    def complete(self, begun: str, body: str, reasoning: str | None) -> str:
        """Returns what follows a prompt that has `begun` a thought, or not.

        `body` is how the template writes the reply in a finished chat, with or without its `reasoning`.
        """
        if body.lstrip().startswith(self.opener) and self.closer not in body:  # left for the content to close
            body, reasoning = body.partition(self.opener)[2].lstrip(), reasoning or ""
        empty = self._empty.match(body)
        answer = body[empty.end() :] if empty else body
        if self.closer in begun:
            return body.removeprefix(begun) if body.startswith(begun) or not empty else answer.lstrip()
        has_thought = empty or body.lstrip().startswith(self.opener)
        if reasoning and reasoning.strip():
            if reasoning.strip() not in body:
                body = self.around(reasoning, answer)
        elif not has_thought and (begun or reasoning is not None):
            body = self.opening + (reasoning or "") + self.closer + body
        if not begun:
            return body
        body, written = body.lstrip().removeprefix(self.opener), begun.removeprefix(self.opener)
        space = written[: len(written) - len(written.lstrip())]
        return body.removeprefix(os.path.commonprefix([space, body]))  # noqa: RUF071

    @cached_property
    def _empty(self) -> re.Pattern[str]:
        return re.compile(rf"\s*({re.escape(self.opener)}\s*)?{re.escape(self.closer)}")

    @cached_property
    def _at_the_end(self) -> re.Pattern[str]:
        opener, closer, words = map(re.escape, (self.opener, self.closer, self.first_words))
        return re.compile(rf"(({opener}\s*)?{closer}|{opener}(\s*{words})?)\s*\Z")


THINK = ThoughtTags("<think>", "</think>")


def find_tags(template: ChatTemplate, shown: str) -> ThoughtTags | None:
    """`shown` is the template's text for a reply with reasoning, or empty if it leaves that out."""
    prompt, plain = template.after_question(as_prompt=True), template.after_question(REPLY)
    tags = _around_reasoning(shown, plain) if shown else _by_their_use(template, prompt, plain)
    if tags and tags.opener in prompt and not TAG.search(words := prompt.rpartition(tags.opener)[2]):
        return replace(tags, first_words=words.strip())
    return tags


def _around_reasoning(shown: str, plain: str) -> ThoughtTags | None:
    before, _, after = shown.partition(THOUGHT)
    openers, closer = list(TAG.finditer(before)), TAG.match(after.lstrip())
    if not (openers and closer):
        return None
    ends_any_message = plain.lstrip().startswith(closer[0])
    opens_any_reply = openers[-1][0] in plain and closer[0] not in plain
    if ends_any_message or opens_any_reply:
        return None
    return ThoughtTags(before[openers[-1].start() :], "".join(after.partition(closer[0])[:2]))


def _by_their_use(template: ChatTemplate, prompt: str, plain: str) -> ThoughtTags | None:
    """Looks for a pair that a generation prompt ends in, or whose contents the template strips."""
    if re.search("</?think>", prompt + plain) or _is_stripped(template, THINK):
        return THINK
    switched = (ChatTemplate(template.tokenizer, enable_thinking=is_on) for is_on in (False, True))
    prompts = [prompt, *(other.after_question(as_prompt=True) for other in switched)]
    after_reply = plain.partition(REPLY["content"])[2]
    pairs = [tags for tags in _pairs(template, prompts) if tags.closer not in after_reply]
    for tags in pairs:
        for text in prompts:
            if found := _ending_of(template, text, tags):
                return found
    # Any other stripped pair may need a label, as a channel does, which nothing here would reveal.
    named = (tags for tags in pairs if _NAMED_FOR_THOUGHT.search(tags.opener))
    return next((tags for tags in named if _is_stripped(template, tags)), None)


def _ending_of(template: ChatTemplate, prompt: str, tags: ThoughtTags) -> ThoughtTags | None:
    """Returns the tags if the prompt ends in their thought, and not in a header or the answer's opener."""
    begun = tags.split_prompt(prompt)[1].strip()
    if _NAMED_FOR_THOUGHT.search(begun) or (tags.opener in begun and tags.closer in begun):
        return tags
    if begun == tags.opener:
        lead_in = template.after_question(REPLY).partition(REPLY["content"])[0]
        return tags if tags.closer in lead_in or _is_stripped(template, tags) else None
    label = prompt.rstrip().removesuffix(tags.closer).partition(tags.opener)[2]  # as of a channel
    is_labelled = begun == tags.closer and _NAMED_FOR_THOUGHT.search(label) and not TAG.search(label)
    return ThoughtTags(tags.opener + label, tags.closer) if is_labelled else None


def _is_stripped(template: ChatTemplate, tags: ThoughtTags) -> bool:
    text = template.after_question(REPLY | {"content": tags.around(THOUGHT, REPLY["content"])})
    return REPLY["content"] in text and THOUGHT not in text


def _pairs(template: ChatTemplate, prompts: list[str]) -> Iterator[ThoughtTags]:
    """Yields each of the template's tags with any other that is spelled as its opposite."""
    written = dict.fromkeys(TAG.findall("".join([*prompts, str(template.tokenizer.chat_template)])))
    spellings: dict[tuple[str, ...], list[str]] = {_name(tag): [] for tag in written}
    for tag in written | dict.fromkeys(template.added_tokens.values()):
        spellings.get(_name(tag), []).append(tag)
    for name, tags in spellings.items():
        openers, closers = [tag for tag in tags if not _closes(tag)], [tag for tag in tags if _closes(tag)]
        if not openers:
            openers = [tag.replace("/", "", 1) for tag in closers if "/" in tag]
        if not closers and _NAMED_FOR_THOUGHT.search("".join(name)):
            closers = [f"{tag[0]}/{tag[1:]}" for tag in openers if "|" not in tag]
        yield from (ThoughtTags(opener, closer) for opener in openers for closer in closers)


def _words(tag: str) -> list[str]:
    return re.findall("[a-z0-9]+", tag.lower())


def _name(tag: str) -> tuple[str, ...]:
    return tuple(word for word in _words(tag) if word not in _DIRECTIONS)


def _closes(tag: str) -> bool:
    """As "</plan>", "<|end_plan|>" and "<plan|>" do."""
    return "/" in tag or "end" in _words(tag) or (tag.endswith("|>") and not tag.startswith("<|"))
