"""`generate`: a loaded model, whose prompts are rendered as they were in training."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

import torch
from peft import PeftModel
from peft.utils import ModulesToSaveWrapper
from transformers import PreTrainedModel

from orchestrator.inference.load import ModelLoader, load_weights
from orchestrator.inference.model_source import ModelSource
from orchestrator.inference.prompts import conversation_of, read_prompts
from workers.data.example import BadRow
from workers.data.formats.conversations import Conversation
from workers.data.images.processor import ImageProcessor
from workers.data.tokenize.encode import labelled_prompt
from workers.data.tokenize.render import Renderer
from workers.data.tokenize.turn_markers import TurnMarkers
from workers.engine.base import fuse_layers
from workers.errors import InputError
from workers.generation.completions import Completer, Prompt, render_prompt
from workers.model.load import choose_dtype
from workers.model.pretrained import context_length
from workers.model.standalone.generation import decode_completion
from workers.model.standalone.prompts import encode_plain_prompt, is_conversation, list_prompts
from workers.model.vision.processors import load_image_processor, supports_images
from workers.runtime.in_process import local_device
from workers.sections import Compute, Vision

_PROMPTS_AT_ONCE = 64
_MIN_TEMPERATURE = 0.001


class TunedModel:
    """A model that is loaded in this process. Make one with `orchestrator.open_model`."""

    def __init__(self, source: ModelSource) -> None:
        loader = ModelLoader(source)
        self._source, self._device = source, local_device(Compute())
        self._tokenizer, self._settings = loader.tokenizer, loader.settings
        self._stop_ids = self._settings["stop_ids"]
        self.is_chat: bool = self._settings["chat"]  # if not, it takes one text and continues it
        self.takes_images = bool(source.vision) or supports_images(source.model, loader.config)
        self._system = self._settings["system"] if self.is_chat else None
        self._renderer = Renderer(self._tokenizer, "last", self._image_processor if source.vision else None)
        self._dtype = choose_dtype(source.model, self._device)
        # As in evaluation, weights that were trained stay in fp32, and autocast lowers their precision.
        weights_dtype = torch.float32 if source.origin and not source.is_adapter else self._dtype
        self._model = self._as_evaluated(loader.load(self._device, dtype=weights_dtype))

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
        """Completes a text, chat messages, or `{"messages": …, "tools": …}`.

        Each of `images` is a path, a URI, bytes or a Pillow image. A `temperature` of 0 is greedy. `base`
        uses the base model instead. `on_text` is given each piece of the completion as it is made.
        """
        encoded = self._encode(conversation_of(prompt, self._system, images))
        decode = partial(decode_completion, self._tokenizer, stop_ids=self._stop_ids, prefix="")
        streamer = _Streamer(decode, encoded.reply_prefix, on_text) if on_text else None
        return self._complete([encoded], max_new_tokens, temperature, base, streamer=streamer)[0]

    def generate_greedy(self, prompt: Any, images: Sequence[Any], limit: int | None) -> str | list[str]:
        """Completes one prompt, or several in batches, for `Run.generate`."""
        if isinstance(prompt, str) or is_conversation(prompt):
            return self.generate(prompt, images=images, max_new_tokens=limit)
        try:
            prompts = list_prompts(prompt)
        except ValueError as error:
            raise InputError(f"generate: {error}") from None
        if images and (not isinstance(images, list | tuple) or len(images) != len(prompts)):
            raise InputError(f"images must be a list, with an entry for each of the {len(prompts)} prompts.")
        pairs = zip(prompts, images or [()] * len(prompts), strict=True)
        encoded = [self._encode(conversation_of(item, self._system, own)) for item, own in pairs]
        return self._complete(encoded, limit, 0, base=False)

    def generate_file(
        self,
        path: str | os.PathLike[str],
        *,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        base: bool = False,
        encoding: str | None = None,
    ) -> Iterator[dict[str, str]]:
        """Yields `prompt` and `answer` for each row, in order, once all rows have been checked.

        `encoding` is for a file that is not Unicode. The default is the run's `data.encoding`.
        """
        origin, has_vision = self._source.origin, bool(self._source.vision)
        trained = origin.spec.data if origin else None
        rows = partial(
            read_prompts, os.fspath(path), trained, self._system, self.takes_images, has_vision, encoding
        )
        refuses_markers = self.is_chat and trained and trained.special_tokens == "bad_row"
        markers, count = TurnMarkers(self._tokenizer), 0
        for count, conversation in enumerate(rows(), 1):
            try:
                self._encode(conversation)
                if refuses_markers:
                    markers.check(replace(conversation, messages=conversation.messages[:-1]))
            except BadRow as bad:
                raise InputError(f"{path} row {count}: {bad.cause}. Remove it.") from None
            except InputError as error:
                raise InputError(f"{path} row {count}: {error}") from None
        if not count:
            raise InputError(f"{path} has no prompts. Add some.")
        remaining = rows()
        while block := list(islice(remaining, _PROMPTS_AT_ONCE)):
            texts = self._complete(list(map(self._encode, block)), max_new_tokens, temperature, base)
            for conversation, text in zip(block, texts, strict=True):
                yield {"prompt": labelled_prompt(conversation), "answer": text}

    def _as_evaluated(self, model: PreTrainedModel | PeftModel) -> PreTrainedModel | PeftModel:
        """Makes a model round as it does in evaluation, which shows only in half precision."""
        if self._dtype != torch.float32:
            if wrappers := [module for module in model.modules() if isinstance(module, ModulesToSaveWrapper)]:
                for wrapper in wrappers:  # whose weights PEFT has rounded to the base's dtype
                    wrapper.modules_to_save.float()
                model.load_adapter(self._source.weights, "default")
            fuse_layers(model)
        return model

    def _encode(self, conversation: Conversation) -> Prompt:
        renderer = self._renderer
        if conversation.images and not self._source.vision:
            renderer = Renderer(self._image_processor.processor.tokenizer, "last", self._image_processor)
        if self.is_chat:
            try:
                prompt = render_prompt(renderer, self._tokenizer, conversation)
            except BadRow as bad:
                fix = bad.fix if bad.reason == "image" else "Leave that out"
                raise InputError(f"The prompt cannot be used: {bad.cause}. {fix}.") from None
        elif conversation.tools or conversation.images or len(conversation.messages) > 2:
            raise InputError("This model was trained without a chat template. Give it one text.")
        else:
            ids = encode_plain_prompt(self._tokenizer, conversation.prompt, renderer.bos)
            prompt = Prompt(ids)
        if (length := len(prompt.ids)) >= (context := context_length(self._model.config) or math.inf):
            raise InputError(f"The prompt has {length:,} tokens, but the context is {context:,}. Shorten it.")
        return prompt

    @cached_property
    def _image_processor(self) -> ImageProcessor:
        """Loaded on demand, since a vision-language model that was trained on text may never need it."""
        source = self._source
        if not self.takes_images:
            raise InputError(f"{source.name} is a model of text alone. Leave the image out.")
        if not (source.vision or hasattr(self._model.config, "vision_config")):
            raise InputError(f"{source.name} is loaded without its encoder. Train it with vision: {{}}.")
        image_processor = load_image_processor(source.model, Vision())
        assert image_processor
        return image_processor

    def _complete(
        self, prompts: list[Prompt], limit: int | None, temperature: float, base: bool, **options: Any
    ) -> list[str]:
        limit = self._settings["max_new_tokens"] if limit is None else limit
        if not (type(limit) is int and limit > 0):
            raise InputError(f"max_new_tokens is {limit!r}. Give a whole number above 0.")
        if temperature and not _MIN_TEMPERATURE <= temperature < math.inf:
            raise InputError(f"temperature is {temperature}. Give 0 (greedy), or {_MIN_TEMPERATURE} or more.")
        if temperature:  # from PyTorch's global generator, so that torch.manual_seed repeats a sample
            prompts = [replace(prompt, seed=int(torch.randint(2**62, ()))) for prompt in prompts]
        is_adapter, dtype = self._source.is_adapter, self._dtype
        model = self._base_model if base and not is_adapter else self._model
        processor = self._image_processor if any(prompt.images for prompt in prompts) else None
        completer = Completer(model, self._tokenizer, processor, self._stop_ids, self._device, dtype)
        autocast = torch.autocast(self._device.type, dtype, enabled=dtype != torch.float32)
        with autocast, model.disable_adapter() if base and is_adapter else nullcontext():
            return [done.text for done in completer.complete(prompts, limit, temperature, **options)]

    @cached_property
    def _base_model(self) -> PreTrainedModel:
        """The model that a run of full weights began from."""
        if not (origin := self._source.origin):
            raise InputError(f"{self._source.name} is a whole model, whose base is not known. Name its run.")
        if origin.spec.has_random_weights or not origin.spec.model.name:
            raise InputError(f"{self._source.name} began from random weights, so it has no base to ask.")
        settings = self._settings | {"revision": origin.spec.model.revision, "dtype": torch.float32}
        model = load_weights(origin.spec.model.name, self._tokenizer, settings, self._device)
        if model.get_input_embeddings().num_embeddings < len(self._tokenizer):
            model.resize_token_embeddings(len(self._tokenizer))
        return self._as_evaluated(model)


@dataclass
class _Streamer:
    """Passes on the text as it grows. transformers' streamer waits for a space, and shows the stop token."""

    decode: Callable[[list[int]], str]
    prefix: str
    on_text: Callable[[str], object]
    _ids: list[int] | None = None  # until the prompt has passed
    _sent: int = 0

    def put(self, tokens: torch.Tensor) -> None:
        self._ids = [] if self._ids is None else self._ids + tokens.tolist()
        text = self.decode(self._ids).rstrip("\ufffd")  # a character may be incomplete
        if not self.prefix.startswith(text):  # else it may still turn out to be the template's prefix
            self._send(text)

    def end(self) -> None:
        self._send(self.decode(self._ids or []))

    def _send(self, text: str) -> None:
        if piece := text.removeprefix(self.prefix)[self._sent :]:
            self._sent += len(piece)
            self.on_text(piece)
