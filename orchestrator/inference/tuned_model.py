"""`generate`: a loaded model that answers, with prompts rendered as they were in training."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property
from itertools import islice
from typing import Any

from orchestrator.inference.load import load, prompting
from orchestrator.inference.model_source import ModelSource
from orchestrator.inference.prompts import conversation_of, read_prompts
from workers.data.example import BadRow, ImageFile, TokenSequence
from workers.data.formats.conversations import Conversation
from workers.data.images.processor import ImageProcessor
from workers.data.tokenize.encode import labelled_prompt
from workers.data.tokenize.render import Renderer
from workers.errors import InputError
from workers.model.pretrained import context_length
from workers.model.processors import load_image_processor, supports_images
from workers.model.standalone import batches, generate
from workers.runtime.in_process import own_device

_BATCH_TOKENS = 8192
_PROMPTS_AT_ONCE = 64
_COLDEST = 0.001


class TunedModel:
    """Make one with `orchestrator.open_model`."""

    def __init__(self, subject: ModelSource) -> None:
        self._subject, self._device = subject, own_device(subject.spec.compute)
        self._tokenizer, self._settings = prompting(subject)
        self._system = self._settings["system"] if self.is_chat else None
        self._renderer = Renderer(
            self._tokenizer, "last", self._image_processor if subject.spec.vision else None
        )
        self._model = load(
            subject.weights, subject.spec.model.name, self._tokenizer, self._settings, self._device
        )

    @property
    def is_chat(self) -> bool:
        """If not, it takes one text and continues it."""
        return bool(self._settings["chat"])

    @cached_property
    def takes_images(self) -> bool:
        return bool(self._subject.spec.vision) or supports_images(self._subject.spec.model)

    def generate(
        self,
        prompt: str | list[dict[str, Any]] | dict[str, Any],
        *,
        images: Sequence[Any] = (),
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        base: bool = False,
        on_text: Callable[[str], object] | None = None,
    ) -> str:
        """The answer to a text, to chat messages, or to `{"messages": …, "tools": …}`.

        Each of `images` is a path, a URI, bytes or a Pillow image. A `temperature` of 0 is greedy. `base`
        asks the base model instead. `on_text` is given each piece of the answer as it is made.
        """
        listed = images if isinstance(images, list | tuple) else [images]
        asked = self._asked(conversation_of(prompt, self._system, listed))
        stream = on_text and _Stream(self._tokenizer, self._settings["stop_ids"], on_text)
        return self._answers([asked], max_new_tokens, temperature, base, streamer=stream)[0]

    def generate_file(
        self,
        path: str | os.PathLike[str],
        *,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        base: bool = False,
    ) -> Iterator[dict[str, str]]:
        """Yields `prompt` and `answer` for each row, in order, once all rows have been checked."""
        origin = self._subject.origin

        def rows() -> Iterator[Conversation]:
            trained, expects = origin.spec.data if origin else None, bool(self._subject.spec.vision)
            return read_prompts(os.fspath(path), trained, self._system, self.takes_images, expects)

        count = 0
        for count, conversation in enumerate(rows(), 1):
            try:
                self._asked(conversation)
            except InputError as error:
                raise InputError(f"{path} row {count}: {error}") from None
        if not count:
            raise InputError(f"{path} has no prompts. Add some.")
        remaining = rows()
        while block := list(islice(remaining, _PROMPTS_AT_ONCE)):
            answers = self._answers([self._asked(one) for one in block], max_new_tokens, temperature, base)
            for conversation, answer in zip(block, answers, strict=True):
                yield {"prompt": labelled_prompt(conversation), "answer": answer}

    def _asked(self, conversation: Conversation) -> TokenSequence:
        renderer, images = self._renderer, tuple[ImageFile, ...]()
        if conversation.images and not self._subject.spec.vision:
            image_processor = self._image_processor
            renderer = Renderer(image_processor.processor.tokenizer, "last", image_processor)
        if self.is_chat:
            try:
                last = renderer.render(conversation)[-1]
            except BadRow as bad:
                fix = bad.fix if bad.reason == "image" else "Leave that out"
                raise InputError(f"The prompt cannot be used: {bad.cause}. {fix}.") from None
            ids, images = list(last.ids[: last.reply_start].tolist()), last.images
        elif conversation.tools or conversation.images or len(conversation.messages) > 2:
            raise InputError("This model was trained without a chat template. Give it one text.")
        else:
            ids, bos = (
                self._tokenizer.encode(conversation.prompt, add_special_tokens=False),
                self._renderer.bos,
            )
            ids = ids if ids[:1] == bos else bos + ids
        if len(ids) >= (context := context_length(self._model.config) or math.inf):
            raise InputError(
                f"The prompt has {len(ids):,} tokens, and the model's context is {context:,}. Shorten it."
            )
        return TokenSequence.of(ids, [0.0] * len(ids), images=images)

    @cached_property
    def _image_processor(self) -> ImageProcessor:
        """A vision-language model that was trained on text needs one only when it is given an image."""
        if not self.takes_images:
            raise InputError(f"{self._subject.name} is a model of text alone. Leave the image out.")
        if not (self._subject.spec.vision or hasattr(self._model.config, "vision_config")):
            raise InputError(
                f"{self._subject.name} is loaded without its encoder. Train it with vision: {{}}."
            )
        image_processor = load_image_processor(
            self._subject.seeing().spec.model, self._subject.seeing().spec.vision
        )
        assert image_processor
        return image_processor

    def _answers(
        self, prompts: list[TokenSequence], limit: int | None, temperature: float, base: bool, **options: Any
    ) -> list[str]:
        limit = self._settings["max_new_tokens"] if limit is None else limit
        if not (type(limit) is int and limit > 0):
            raise InputError(f"max_new_tokens is {limit!r}. Give a whole number above 0.")
        if temperature and not _COLDEST <= temperature < math.inf:
            raise InputError(
                f"temperature is {temperature}. Give 0 for greedy answers, or {_COLDEST} or more."
            )
        if temperature:
            options |= {"do_sample": True, "temperature": float(temperature), "top_k": 0, "top_p": 1.0}
        adapted, stops = self._subject.is_adapter, self._settings["stop_ids"]
        model, answers = self._whole_base if base and not adapted else self._model, [""] * len(prompts)
        with model.disable_adapter() if base and adapted else nullcontext():
            for batch in _batches(prompts, limit):
                images, ids = [prompts[i].images for i in batch], [prompts[i].ids.tolist() for i in batch]
                see: dict[str, Any] = (
                    {"see": self._image_processor.seeing(images, model.dtype)} if images[0] else {}
                )
                found = generate(model, ids, stops, limit, self._device, **options, **see)
                for index, answer in zip(batch, found, strict=True):
                    answers[index] = self._tokenizer.decode(answer)
        return answers

    @cached_property
    def _whole_base(self) -> Any:
        if not (origin := self._subject.origin):
            raise InputError(f"{self._subject.name} is a whole model, whose base is not known. Name its run.")
        if origin.spec.is_new or not origin.spec.model.name:
            raise InputError(f"{self._subject.name} began from random weights, so it has no base to ask.")
        settings = self._settings | {"revision": origin.spec.model.revision}
        model = load(origin.spec.model.name, None, self._tokenizer, settings, self._device)
        if model.get_input_embeddings().num_embeddings < len(self._tokenizer):
            model.resize_token_embeddings(len(self._tokenizer))
        return model


def _batches(prompts: list[TokenSequence], limit: int) -> Iterator[list[int]]:
    """Prompts with images go apart from those without."""
    for pictured in (False, True):
        kind = [index for index, one in enumerate(prompts) if bool(one.images) == pictured]
        for batch in batches([prompts[index].ids.tolist() for index in kind], limit, _BATCH_TOKENS):
            yield [kind[at] for at in batch]


class _Stream:
    """transformers' own streamer waits for a space, and would show the stop token."""

    def __init__(self, tokenizer: Any, stop_ids: list[int], on_text: Callable[[str], object]) -> None:
        self._tokenizer, self._stop_ids, self._on_text = tokenizer, stop_ids, on_text
        self._ids: list[int] | None = None  # until the prompt has passed
        self._sent = 0

    def put(self, tokens: Any) -> None:
        if self._ids is None:
            self._ids = []
            return
        self._ids += [token for token in tokens.tolist() if token not in self._stop_ids]
        self._send(self._tokenizer.decode(self._ids).rstrip("\ufffd"))  # a character may be half-made

    def end(self) -> None:
        self._send(self._tokenizer.decode(self._ids or []))

    def _send(self, so_far: str) -> None:
        if piece := so_far[self._sent :]:
            self._sent = len(so_far)
            self._on_text(piece)
