"""`generate`: a loaded model, whose prompts are rendered as they were in training."""

import gc
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar, overload

import torch
from peft import PeftModel
from peft.utils import ModulesToSaveWrapper
from transformers import PreTrainedModel

from orchestrator.inference.answerer import WINDOW_ROWS, Answer, Answerer, answer_in_order, check_options
from orchestrator.inference.load import ModelLoader, load_weights
from orchestrator.inference.model_source import ModelSource
from orchestrator.inference.prompts import PromptReader, find_prompt_files
from workers.data.formats.conversations import Conversation
from workers.data.images.processor import ImageProcessor
from workers.data.tokenize.render import Renderer
from workers.data.tokenize.turn_markers import TurnMarkers
from workers.engine.base import fuse_layers
from workers.errors import InputError
from workers.generation.completions import Completer, Prompt, check_decoding, encode_prompt, with_seeds
from workers.generation.labels import LabelScorer, Prediction, refuse_decoding
from workers.generation.prompt_defaults import PromptDefaults
from workers.generation.prompts import conversation_of
from workers.generation.replies import Replies, probe_replies
from workers.generation.requests import is_conversation, list_prompts
from workers.model import precision
from workers.model.adapter_files import load_tensors, read_tensors
from workers.model.load import choose_dtype
from workers.model.offloading import grow_embeddings
from workers.model.pretrained import context_length
from workers.model.vision.processors import load_image_processor, supports_images
from workers.runtime.in_process import local_device
from workers.sections import Compute, Vision
from workers.step.local import scoring_runner
from workers.step.runner import StepRunner

T = TypeVar("T")


class TunedModel:
    """A model that is loaded in this process. Make one with `orchestrator.open_model`."""

    def __init__(
        self, source: ModelSource, reopen: Callable[[], AbstractContextManager[ModelSource]]
    ) -> None:
        """`reopen` fetches the weights again, if they came from an object store and are needed once more."""
        loader = ModelLoader(source)
        self._source, self._reopen, self._device = source, reopen, local_device(Compute())
        self._tokenizer, self._settings = loader.tokenizer, loader.settings
        self.is_chat: bool = self._settings["chat"]  # if not, it takes one text and continues it
        self.takes_images = bool(source.vision) or supports_images(source.model, loader.config)
        self.labels = source.saved.labels  # of a classifier
        self._defaults = PromptDefaults.model_validate(self._settings)
        self._replies = probe_replies(self._tokenizer, self._settings["stop_ids"], self.is_chat)
        self._renderer = Renderer(self._tokenizer, "last", self._image_processor if source.vision else None)
        self._label_scorer = LabelScorer(self.labels, self._replies, context_length(loader.config))
        self._load(loader, choose_dtype(source.model, self._device))

    def _load(self, loader: ModelLoader, dtype: torch.dtype) -> None:
        source, self._dtype = loader.source, dtype
        # As in evaluation, weights that were trained stay in fp32, and autocast lowers their precision.
        weights_dtype = torch.float32 if source.origin and not source.is_adapter else self._dtype
        self._model = self._as_evaluated(loader.load(self._device, dtype=weights_dtype))
        self._can_disable_adapter = loader.can_disable_adapter(self._model)
        self._completer = Completer(self._model, self._replies, None, self._device, self._dtype)
        self._runners: dict[PreTrainedModel, StepRunner] = {}

    @overload
    def generate(self, prompt: str | list[dict[str, Any]] | dict[str, Any], **options: Any) -> str: ...
    @overload
    def generate(self, prompt: list[str] | list[list[dict[str, Any]]], **options: Any) -> list[str]: ...
    def generate(  # type: ignore[misc]
        self,
        prompt: Any,
        *,
        images: Sequence[Any] = (),
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        base: bool = False,
        on_text: Callable[[str], object] | None = None,
    ) -> str | list[str]:
        """Completes a text, chat messages or a row such as `{"messages": …, "tools": …}`, or each in a list.

        Each of `images` is a path, a URI, bytes or a Pillow image; for a list, give an entry for each prompt.
        A `temperature` of 0 is greedy. `base` uses the base model instead. `on_text` is given each piece of
        one prompt's completion as it is made.
        """
        if not (isinstance(prompt, str | dict) or is_conversation(prompt)):
            if on_text:
                raise InputError("on_text follows one prompt, and this is several. Remove it, or give one.")
            return self._complete(self._encode_all(prompt, images), max_new_tokens, temperature, base)
        encoded = self._encode(conversation_of(prompt, self._defaults, images))
        streamer = _Streamer(self._replies, on_text) if on_text else None
        (text,) = self._complete([encoded], max_new_tokens, temperature, base, streamer=streamer)
        if on_text and self.labels:
            on_text(text)
        return text

    def classify(
        self, prompts: Sequence[Any], *, images: Sequence[Any] = (), base: bool = False
    ) -> list[Prediction]:
        """Scores every label for each of a list of prompts. `images` has an entry for each."""
        if not self.labels:
            raise InputError(
                f"{self._source.name} has no labels. Train it with task: classify, or use generate."
            )
        return self._predict(self._encode_all(prompts, images), base)

    def _encode_all(self, given: Any, images: Sequence[Any]) -> list[Prompt]:
        prompts = list_prompts(given)
        if images and (not isinstance(images, list | tuple) or len(images) != len(prompts)):
            raise InputError(f"images must be a list, with an entry for each of the {len(prompts)} prompts.")
        pairs = zip(prompts, images or [()] * len(prompts), strict=True)
        return [self._encode(conversation_of(item, self._defaults, own)) for item, own in pairs]

    def generate_file(
        self,
        path: str | os.PathLike[str],
        *,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        base: bool = False,
        column: str | None = None,
        sheet: str | None = None,
        encoding: str | None = None,
    ) -> Iterator[Answer]:
        """Yields `prompt`, `answer` and a classifier's `confidence` for each row, once all have been checked.

        `encoding` is for a file that is not Unicode. The default is the run's `data.encoding`.
        """
        files = find_prompt_files(os.fspath(path), self._source, column, sheet, encoding)
        yield from answer_in_order(self.answerer(column, max_new_tokens, temperature, base), files)

    def answerer(self, column: str | None, limit: int | None, temperature: float, base: bool) -> Answerer:
        """Binds the options for a file of prompts, whose rows are held to the run's rule for markers."""
        check_options(self._source.saved, limit, temperature)
        markers = TurnMarkers(self._tokenizer)

        def encode(conversation: Conversation) -> Prompt:
            prompt = self._encode(conversation)
            if self.is_chat and self._source.refuses_markers:
                markers.check(replace(conversation, messages=conversation.messages[:-1]))
            return prompt

        def answer(prompts: list[Prompt]) -> list[Answer]:
            if not self.labels:
                return [{"answer": text} for text in self._complete(prompts, limit, temperature, base)]
            predictions = self._predict(prompts, base)
            return [{"answer": found.label, "confidence": found.confidence} for found in predictions]

        reader = PromptReader(self._defaults, self.takes_images, bool(self._source.vision), column)
        options = [self._source.saved.model_dump(), str(self._dtype), limit, float(temperature), base]
        return Answerer(reader, encode, answer, WINDOW_ROWS[self._device.type], options)

    @property
    def has_history(self) -> bool:
        """Whether a chat goes on from its earlier turns. A classifier takes each text by itself."""
        return self.is_chat and not self.labels

    @property
    def completer(self) -> Completer:
        """The loaded weights, with their device and precision, for a server's engine."""
        return self._completer

    def as_history(self, completion: str) -> str:
        """A completion as the content of an earlier turn in a chat, which is without its reasoning."""
        return self._replies.as_history(completion)

    def _as_evaluated(self, model: PreTrainedModel | PeftModel) -> PreTrainedModel | PeftModel:
        """Makes a model round as it does in evaluation, which shows only in half precision."""
        wrappers = [module for module in model.modules() if isinstance(module, ModulesToSaveWrapper)]
        if wrappers and self._dtype != torch.float32:
            for wrapper in wrappers:  # whose weights PEFT has rounded to the base's dtype
                wrapper.modules_to_save.float()
            load_tensors(model, read_tensors(model.get_base_model(), self._source.weights))
        fuse_layers(model)
        return model

    def _encode(self, conversation: Conversation) -> Prompt:
        renderer = self._renderer
        if conversation.images and not self._source.vision:
            renderer = Renderer(self._image_processor.processor.tokenizer, "last", self._image_processor)
        prompt = encode_prompt(self._completer, renderer, conversation, self.is_chat)
        self._label_scorer.check(prompt)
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
        if self.labels:
            refuse_decoding(limit, temperature)
            return [prediction.label for prediction in self._predict(prompts, base)]
        limit = self._settings["max_new_tokens"] if limit is None else limit
        check_decoding(limit, temperature)
        prompts = with_seeds(prompts, temperature)

        def decode(model: PreTrainedModel) -> list[str]:
            if streamer := options.get("streamer"):
                streamer.restart()
            completer = replace(self._completer, model=model, image_processor=self._processor_for(prompts))
            return [done.text for done in completer.complete(prompts, limit, temperature, **options)]

        return self._with_model(decode, base)

    def _predict(self, prompts: list[Prompt], base: bool) -> list[Prediction]:
        def predict(model: PreTrainedModel) -> list[Prediction]:
            if model not in self._runners:
                self._runners[model] = scoring_runner(model, self._device, self._dtype)
            runner = replace(self._runners[model], processor=self._processor_for(prompts))
            self._runners[model] = runner  # which keeps the limits that it has lowered
            return self._label_scorer.predict(runner, prompts)

        return self._with_model(predict, base)

    def _processor_for(self, prompts: list[Prompt]) -> ImageProcessor | None:
        return self._image_processor if any(prompt.images for prompt in prompts) else None

    def _with_model(self, work: Callable[[PreTrainedModel], T], base: bool) -> T:
        """Does the work with the tuned model or its base, and again in fp32 if fp16 overflows."""
        try:
            return self._work_on(work, base)
        except precision.NotFinite:
            if not precision.has_fallback(self._source.model.dtype, self._dtype):
                raise
        self._reload_in_fp32()  # outside the handler, whose traceback holds the model
        return self._work_on(work, base)

    def _work_on(self, work: Callable[[PreTrainedModel], T], base: bool) -> T:
        can_disable = self._can_disable_adapter
        model = self._base_model if base and not can_disable else self._model
        with model.disable_adapter() if base and can_disable else nullcontext():
            return work(model)

    def _reload_in_fp32(self) -> None:
        print(precision.FALLBACK_NOTE, file=sys.stderr)
        for holder in ("_model", "_base_model", "_completer", "_runners"):
            vars(self).pop(holder, None)
        gc.collect()
        is_here = Path(self._source.weights).exists()
        with nullcontext(self._source) if is_here else self._reopen() as source:
            self._load(ModelLoader(source), torch.float32)

    @cached_property
    def _base_model(self) -> PreTrainedModel:
        """The model that full weights began from, or the base of an adapter that changes it as it loads."""
        source, origin = self._source, self._source.origin
        if not (origin or source.is_adapter):
            raise InputError(f"{source.name} is a whole model, whose base is not known. Name its run.")
        base = source.model if source.is_adapter else source.base_model
        if not base.name or (origin and origin.spec.has_random_weights and not source.is_adapter):
            raise InputError(f"{source.name} began from random weights, so it has no base to ask.")
        dtype = self._dtype if source.is_adapter else torch.float32
        settings = self._settings | {"revision": base.revision, "dtype": dtype}
        model = load_weights(base.name, self._tokenizer, settings, self._device)
        if model.get_input_embeddings().num_embeddings < len(self._tokenizer):
            grow_embeddings(model, len(self._tokenizer))
        return self._as_evaluated(model)


@dataclass
class _Streamer:
    """Passes on the text as it grows. transformers' streamer waits for a space, and shows the stop token."""

    replies: Replies
    on_text: Callable[[str], object]
    _ids: list[int] | None = None  # until the prompt has passed
    _sent: int = 0

    def put(self, tokens: torch.Tensor) -> None:
        self._ids = [] if self._ids is None else self._ids + tokens.tolist()
        text, suffix = self.replies.decode(self._ids).rstrip("\ufffd"), self.replies.suffix
        # A character may be incomplete, and the text's start or end may still turn out to be the template's.
        if not self.replies.prefix.startswith(text):
            held = max(size for size in range(len(suffix) + 1) if text.endswith(suffix[:size]))
            self._send(text[: len(text) - held].removeprefix(self.replies.prefix))

    def restart(self) -> None:
        """Expects the prompt again, and does not repeat what it has sent."""
        self._ids = None

    def end(self) -> None:
        self._send(self.replies.text(self._ids or []))

    def _send(self, text: str) -> None:
        if piece := text[self._sent :]:
            self._sent += len(piece)
            self.on_text(piece)
