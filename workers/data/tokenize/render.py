"""Turns a conversation or plain text into tokens, and marks the ones to train.

Templates rarely say where a reply is, so each reply is rendered as inference would meet it: the
generation prompt for the messages before it, then whatever the template adds for the reply, up to
its stop token. Replies whose contexts extend one another share a sequence.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

from workers.data.example import BadRow, ImageFile, TokenSequence
from workers.data.formats.conversations import Conversation, texts_of
from workers.data.formats.image_cells import SLOT
from workers.data.formats.messages import Message, Tool
from workers.data.images.decode import ImageRef
from workers.data.images.processor import ImageProcessor
from workers.data.tokenize.chat_template import ChatTemplate
from workers.data.tokenize.replies import ReplyRenderer, TurnText
from workers.data.tokenize.stops import get_model_stops
from workers.data.tokenize.turns import render_turns
from workers.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


_UNSETTLED_TOKENS = 256  # before a cut in a text, which the rest of it might have changed


class _Turn(NamedTuple):
    prompt: list[int]
    reply: list[int]
    images: tuple[ImageFile, ...] = ()


class _Split(NamedTuple):
    prompt: list[int]
    reply: list[int]
    is_clean: bool  # together, they are the ids of the joined text


class Renderer:
    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", train_on: str, processor: ImageProcessor | None = None
    ) -> None:
        self._tokenizer, self._replies = tokenizer, ReplyRenderer(ChatTemplate(tokenizer))
        self._train_on, self._image_processor = train_on, processor

    def render(self, content: Conversation | str, limit: int | None = None) -> list[TokenSequence]:
        """With a `limit`, a longer sequence is right only up to it, and later turns may be missing."""
        processor = self._image_processor
        for token in (processor.placeholder, processor.image_token) if processor else ():
            if any(token in text for text in texts_of(content)):
                raise BadRow("image", f"the text has {token}, with no image for it", "Add one, or remove it")
        if isinstance(content, str):
            ids = self._with_stop(self._with_bos(self._encode(self._cut(TurnText("", content), limit).reply)))
            return [TokenSequence.of(ids, [1.0] * len(ids))]
        messages, tools = content.messages, content.tools
        if content.images and not processor:
            cause = "the row has an image, and this job is of text alone"
            raise BadRow("unsupported", cause, "Name a vision-language model and set vision: {}")
        if not self._tokenizer.chat_template:
            return self._merge([self._turn_without_template(messages, tools, limit)])
        return self._merge(self._chat_turns(self._replies.fit(content), limit))

    def _merge(self, turns: Iterable[_Turn]) -> list[TokenSequence]:
        merged: list[tuple[list[int], list[float], _Turn]] = []
        for turn in turns:
            weights: list[float] = []
            if merged and turn.prompt[: len(merged[-1][0])] == merged[-1][0]:
                weights = merged.pop()[1]
            weights += [0.0] * (len(turn.prompt) - len(weights)) + [1.0] * len(turn.reply)
            merged.append((turn.prompt + turn.reply, weights, turn))
        if self._train_on == "all":
            ids, _, last = merged.pop()
            merged.append((ids, [1.0] * len(ids), last))
        return [
            TokenSequence.of(ids, weights, len(last.prompt), last.images) for ids, weights, last in merged
        ]

    def _turn_without_template(self, messages: list[Message], tools: list[Tool], limit: int | None) -> _Turn:
        roles = [turn["role"] for turn in messages]
        is_only_text = all(turn.keys() <= {"role", "content", "name"} for turn in messages)
        if tools or roles != ["user", "assistant"] or not is_only_text:
            cause = "there is no chat template, so a system prompt, tools or a longer conversation"
            fix = "Set it to chatml, or use an instruction-tuned model"
            raise InputError(f"model.chat_template: {cause} cannot be shown. {fix}.")
        prompt, reply, _ = self._split(*self._cut(TurnText(*(turn["content"] for turn in messages)), limit))
        return _Turn(self._with_bos(prompt), self._with_stop(reply))

    def _chat_turns(self, chat: Conversation, limit: int | None) -> Iterator[_Turn]:
        replies = chat.replies if self._train_on == "assistant" else chat.replies[-1:]
        if self._train_on == "all":
            replies = self._replies.hidden_later(chat) + replies
        processor = self._image_processor
        opened = [ImageRef(name, chat.folder).open() for name in chat.images]
        slots = list(accumulate(message["content"].count(SLOT) for message in chat.messages))
        before, earlier = "", _Turn([], [])  # the last turn's text, if the next may go on from its ids
        for index, whole in zip(replies, render_turns(self._replies, chat, replies), strict=True):
            images = opened[: slots[index]]
            files = tuple(file for file, _ in images)
            if images and processor and whole.prompt.count(processor.placeholder) != len(images):
                raise BadRow("template", "the chat template leaves out an image", "Use the model's own")
            text = self._cut(whole, limit)
            if len(text.prompt) < len(whole.prompt):  # so no reply from here on is within the limit
                yield _Turn(self._encode(text.prompt), self._with_stop([]), files)
                return
            split = self._split_after(before, earlier, text) if len(files) == len(earlier.images) else None
            prompt, reply, is_clean = split or self._split(*text)
            if images and processor and not split:
                prompt = processor.ids(text.prompt, [decoded for _, decoded in images])
            yield (earlier := _Turn(prompt, self._with_stop(reply), files))
            before = "".join(text) if is_clean and reply == earlier.reply else ""

    def _split_after(self, before: str, earlier: _Turn, text: TurnText) -> _Split | None:
        """Tokenizes only what follows the earlier turn, since no token reaches across its stop token."""
        if not (before and text.prompt.startswith(before)):
            return None
        stop = str(self._tokenizer.convert_ids_to_tokens(earlier.reply[-1]))
        rest = self._split(stop + text.prompt[len(before) :], text.reply)
        if not before.endswith(stop) or rest.prompt[:1] != earlier.reply[-1:]:
            return None
        return rest._replace(prompt=earlier.prompt + earlier.reply + rest.prompt[1:])

    def _split(self, prompt: str, reply: str) -> _Split:
        """Tokenizes so that the prompt keeps the ids it has alone, even if a token would span the join."""
        prompt_ids = self._encode(prompt)
        # Encoded alone, a reply may gain a leading space, so it goes behind something that will not merge.
        for anchor in (prompt, "\n", self._tokenizer.eos_token):
            anchor_ids = prompt_ids if anchor is prompt else self._encode(anchor)
            joined = self._encode(anchor + reply)
            if joined[: len(anchor_ids)] == anchor_ids:
                return _Split(prompt_ids, joined[len(anchor_ids) :], anchor is prompt)
        return _Split(prompt_ids, self._encode(reply), False)

    def _cut(self, text: TurnText, limit: int | None) -> TurnText:
        """Shortens the text to a start that still has more than `limit` tokens, if it has one."""
        if limit is None:
            return text
        whole, wanted = "".join(text), limit + _UNSETTLED_TOKENS
        size = 4 * wanted
        while size < len(whole) and len(self._encode(whole[:size])) <= wanted:
            size *= 2
        return TurnText(text.prompt[:size], whole[len(text.prompt) : size])

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _with_bos(self, ids: list[int]) -> list[int]:
        return ids if ids[:1] == self.bos else self.bos + ids

    def _with_stop(self, ids: list[int]) -> list[int]:
        return ids if ids and ids[-1] in self._closing_ids else [*ids, self._tokenizer.eos_token_id]

    @cached_property
    def bos(self) -> list[int]:
        """The tokens that the tokenizer puts before a text when it is called in the usual way."""
        first = self._tokenizer.encode("a")[:1]
        return first if first == [self._tokenizer.bos_token_id] else []

    @cached_property
    def stop_ids(self) -> set[int]:
        """The tokens at which generation stops: the model's, and those that replies are trained to end on."""
        return self._closing_ids | set(
            self._tokenizer.convert_tokens_to_ids(get_model_stops(self._tokenizer))
        )

    @cached_property
    def _closing_ids(self) -> set[int]:
        stops = self._replies.stops.tokens if self._tokenizer.chat_template else []
        return {self._tokenizer.eos_token_id, *self._tokenizer.convert_tokens_to_ids(stops)}
