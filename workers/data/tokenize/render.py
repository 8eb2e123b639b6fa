"""Turns a conversation or plain text into tokens, and marks the ones to train.

Templates rarely say where a reply is, so each reply is rendered as inference would meet it: the
generation prompt for the messages before it, then whatever the template adds for the reply, up to
its stop token. Replies whose contexts extend one another share a sequence.
"""

import os
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from PIL.Image import Image

from workers.data.example import BadRow, ImageFile, TokenSequence
from workers.data.formats.conversations import Conversation, texts_of
from workers.data.formats.image_cells import SLOT
from workers.data.formats.messages import Message, Tool
from workers.data.images.decode import ImageRef
from workers.data.images.processor import ImageProcessor
from workers.data.tokenize.chat_template import ChatTemplate
from workers.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class _Turn(NamedTuple):
    prompt: list[int]
    reply: list[int]
    images: tuple[ImageFile, ...] = ()


class Renderer:
    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", train_on: str, processor: ImageProcessor | None = None
    ) -> None:
        self._tokenizer, self._template = tokenizer, ChatTemplate(tokenizer)
        self._train_on, self._image_processor = train_on, processor

    def render(self, content: Conversation | str) -> list[TokenSequence]:
        processor = self._image_processor
        for token in (processor.placeholder, processor.image_token) if processor else ():
            if any(token in text for text in texts_of(content)):
                raise BadRow("image", f"the text has {token}, with no image for it", "Add one, or remove it")
        if isinstance(content, str):
            ids = self._with_stop(self._with_bos(self._encode(content)))
            return [TokenSequence.of(ids, [1.0] * len(ids))]
        messages, tools = content.messages, content.tools
        if content.images and not processor:
            cause = "the row has an image, and this job is of text alone"
            raise BadRow("unsupported", cause, "Name a vision-language model and set vision: {}")
        if not self._tokenizer.chat_template:
            return self._merge([self._turn_without_template(messages, tools)])
        self._template.check_it_shows(messages, tools)
        replies = content.replies if self._train_on == "assistant" else content.replies[-1:]
        images = [ImageRef(written, content.folder).open() for written in content.images]
        return self._merge([self._chat_turn(messages[: index + 1], tools, images) for index in replies])

    def _merge(self, turns: list[_Turn]) -> list[TokenSequence]:
        sequences: list[TokenSequence] = []
        for prompt, reply, images in turns:
            weights = [float(self._train_on == "all")] * len(prompt)
            if sequences and prompt[: len(sequences[-1])] == sequences[-1].ids.tolist():
                earlier = sequences.pop()
                weights[: len(earlier)] = earlier.weights.tolist()
            weights += [1.0] * len(reply)
            sequences.append(TokenSequence.of(prompt + reply, weights, len(prompt), images))
        return sequences

    def _turn_without_template(self, messages: list[Message], tools: list[Tool]) -> _Turn:
        if tools or [(turn["role"], len(turn)) for turn in messages] != [("user", 2), ("assistant", 2)]:
            cause = "there is no chat template, so a system prompt, tools or a longer conversation"
            fix = "Set it to chatml, or use an instruction-tuned model"
            raise InputError(f"model.chat_template: {cause} cannot be shown. {fix}.")
        prompt, reply = self._split(messages[0]["content"], messages[1]["content"])
        return _Turn(self._with_bos(prompt), self._with_stop(reply))

    def _chat_turn(
        self, messages: list[Message], tools: list[Tool], images: list[tuple[ImageFile, Image]]
    ) -> _Turn:
        template, has_images = self._template, bool(images)
        prompt = template.apply(messages[:-1], tools, True, has_images)
        whole = template.apply(messages, tools, False, has_images)
        stop, tail = template.closing
        is_only_text = len(messages[-1]) == 2
        start = prompt
        if not (is_only_text or whole.startswith(prompt)):
            start = prompt.removesuffix(template.forced_opening)
        if whole.startswith(start):
            reply = whole[len(start) :]
            reply = reply.removesuffix(tail) if reply.endswith(stop + tail) else reply.rstrip()
        elif is_only_text:
            # The generation prompt starts the reply itself, as with a forced "<think>".
            forced = prompt[len(os.path.commonprefix([prompt, whole])) :]  # noqa: RUF071
            reply = messages[-1]["content"].removeprefix(forced) + stop
        else:
            cause = f"the chat template rewrites what is before message {len(messages)} once that is added"
            raise BadRow("template", cause, "Set model.chat_template: chatml")
        prompt_ids, reply_ids = self._split(prompt, reply)
        images = images[: sum(message["content"].count(SLOT) for message in messages)]
        if images and self._image_processor:
            if prompt.count(self._image_processor.placeholder) != len(images):
                raise BadRow("template", "the chat template leaves out an image", "Use the model's own")
            prompt_ids = self._image_processor.ids(prompt, [decoded for _, decoded in images])
        return _Turn(prompt_ids, self._with_stop(reply_ids), tuple(file for file, _ in images))

    def _split(self, prompt: str, reply: str) -> tuple[list[int], list[int]]:
        """Tokenizes so that the prompt keeps the ids it has alone, even if a token would span the join."""
        prompt_ids = self._encode(prompt)
        # Encoded alone, a reply may gain a leading space, so it goes behind something that will not merge.
        for anchor in (prompt, "\n", self._tokenizer.eos_token):
            anchor_ids = prompt_ids if anchor is prompt else self._encode(anchor)
            joined = self._encode(anchor + reply)
            if joined[: len(anchor_ids)] == anchor_ids:
                return prompt_ids, joined[len(anchor_ids) :]
        return prompt_ids, self._encode(reply)

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _with_bos(self, ids: list[int]) -> list[int]:
        return ids if ids[:1] == self.bos else self.bos + ids

    def _with_stop(self, ids: list[int]) -> list[int]:
        return ids if ids and ids[-1] in self.stop_ids else [*ids, self._tokenizer.eos_token_id]

    @cached_property
    def bos(self) -> list[int]:
        """The tokens that the tokenizer puts before a text when it is called in the usual way."""
        first = self._tokenizer.encode("a")[:1]
        return first if first == [self._tokenizer.bos_token_id] else []

    @cached_property
    def stop_ids(self) -> set[int]:
        """The tokens that end a reply."""
        stops = self._template.stop_tokens if self._tokenizer.chat_template else []
        return {self._tokenizer.eos_token_id, *self._tokenizer.convert_tokens_to_ids(stops)}
