"""The one path from prompts to completions, in training, the commands, the page and registered models."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from workers.compat.fused_lora import cast_adapters, fused_layers
from workers.data.example import BadRow, ImageFile
from workers.data.formats.conversations import Conversation
from workers.data.images.processor import ImageProcessor
from workers.data.tokenize.render import Renderer
from workers.errors import InputError, is_out_of_memory
from workers.generation import decoding
from workers.generation.batching import batch_bytes, memory_budget, plan_batches
from workers.generation.cache_layout import cache_layout
from workers.generation.replies import PLACEHOLDER_REPLY, Replies

_MIN_TEMPERATURE = 0.001
# A model's own defaults for these would make it sample from another distribution than the one that is scored.
_UNBIASED: dict[str, Any] = dict.fromkeys(
    ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias", "forced_eos_token_id")
) | {"min_length": 0, "min_new_tokens": None, "exponential_decay_length_penalty": None}


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    images: tuple[ImageFile, ...] = ()
    seed: int = 0  # for sampling


@dataclass(frozen=True)
class Completion:
    prompt: list[int]
    images: tuple[ImageFile, ...]
    ids: list[int]  # with the stop token, if it got that far
    text: str
    confidence: float | None = None  # of a classifier's label


@dataclass(frozen=True)
class Completer:
    """A model with all that it needs to complete prompts in this process."""

    model: PreTrainedModel
    replies: Replies
    image_processor: ImageProcessor | None
    device: torch.device
    dtype: torch.dtype
    budget: int | None = None  # a batch's bytes, in place of what the device has free
    # Is given the bytes of a batch that ran out of memory, and may raise in place of the retry.
    before_retry: Callable[[int], None] = lambda size: None

    def complete(
        self, prompts: list[Prompt], max_new_tokens: int, temperature: float, **options: Any
    ) -> list[Completion]:
        """Decodes greedily at a temperature of 0. `options` go to `decoding.generate`."""
        model, completions = self.model, {}
        autocast = torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)
        # The adapter stays factored. Merged into a half-precision weight, a small update would round away.
        with autocast, cast_adapters(fused_layers(model), self.dtype):
            for indexes, room in self._plan(prompts, max_new_tokens):
                batch = [prompts[index] for index in indexes]
                outputs = self._generate(batch, room, temperature, **options)
                for index, prompt, ids in zip(indexes, batch, outputs, strict=True):
                    completions[index] = Completion(prompt.ids, prompt.images, ids, self.replies.text(ids))
        return [completions[index] for index in range(len(prompts))]

    def _plan(self, prompts: list[Prompt], max_new_tokens: int) -> list[tuple[list[int], int]]:
        with_images = {index for index, prompt in enumerate(prompts) if prompt.images}
        layout, prompt_ids = cache_layout(self.model, self.device), [prompt.ids for prompt in prompts]
        budget = memory_budget(self.model, self.device) if self.budget is None else self.budget
        return plan_batches(self.model, layout, prompt_ids, max_new_tokens, budget, with_images)

    def _generate(self, batch: list[Prompt], room: int, temperature: float, **extra: Any) -> list[list[int]]:
        """Generates up to `room` tokens for one batch, in halves if there is no memory for all of it."""
        ids, options = [prompt.ids for prompt in batch], extra | self._options(batch, temperature)
        try:
            return decoding.generate(self.model, ids, self.replies.stop_ids, room, self.device, **options)
        except Exception as error:
            if not is_out_of_memory(error) or len(batch) == 1:
                raise
            layout = cache_layout(self.model, self.device)
            self.before_retry(batch_bytes(self.model, layout, len(ids), max(map(len, ids)) + room))
        # Outside the handler, whose traceback holds the failed batch's tensors.
        halves = batch[: len(batch) // 2], batch[len(batch) // 2 :]
        return [row for half in halves for row in self._generate(half, room, temperature, **extra)]

    def _options(self, batch: list[Prompt], temperature: float) -> dict[str, Any]:
        options: dict[str, Any] = {"dtype": self.dtype}
        if temperature:
            seeds = [prompt.seed for prompt in batch]
            options |= _UNBIASED | {"sampler": decoding.SeededSampler(seeds, temperature, self.device)}
        if batch[0].images and (processor := self.image_processor):
            options["images"] = [prompt.images for prompt in batch]
            options["image_inputs"] = partial(processor.inputs, dtype=self.dtype)
            if temperature:  # a rollout with this token could not be scored, since it has no image for it
                options["suppress_tokens"] = [processor.image_token_id]
        return options


def encode_prompt(completer: Completer, renderer: Renderer, chat: Conversation, is_chat: bool) -> Prompt:
    """Renders all but the last reply, as training would have rendered it."""
    if is_chat:
        try:
            sequence = renderer.render(replace(chat, messages=[*chat.messages[:-1], PLACEHOLDER_REPLY]))[-1]
        except BadRow as bad:
            fix = bad.fix if bad.reason == "image" else "Leave that out"
            raise InputError(f"The prompt cannot be used: {bad.cause}. {fix}.") from None
        prompt = Prompt(sequence.ids[: sequence.reply_start].tolist(), sequence.images)
    elif chat.tools or chat.images or len(chat.messages) > 2:
        raise InputError("This model was trained without a chat template. Give it one text.")
    else:
        ids = completer.replies.tokenizer.encode(chat.prompt, add_special_tokens=False)
        prompt = Prompt(ids if ids[:1] == renderer.bos else renderer.bos + ids)
    context = getattr(completer.model.config.get_text_config(), "max_position_embeddings", None) or 0
    if 0 < context <= (length := len(prompt.ids)):
        raise InputError(f"The prompt has {length:,} tokens, but the context is {context:,}. Shorten it.")
    return prompt


def check_decoding(max_new_tokens: object, temperature: float) -> None:
    if not (type(max_new_tokens) is int and max_new_tokens > 0):
        raise InputError(f"max_new_tokens is {max_new_tokens!r}. Give a whole number above 0.")
    if temperature and not _MIN_TEMPERATURE <= temperature < math.inf:
        raise InputError(f"temperature is {temperature}. Give 0 (greedy), or {_MIN_TEMPERATURE} or more.")


def with_seeds(prompts: list[Prompt], temperature: float) -> list[Prompt]:
    """Seeds samples from PyTorch's global generator, so that `torch.manual_seed` repeats them."""
    if not temperature:
        return prompts
    return [replace(prompt, seed=int(torch.randint(2**62, ()))) for prompt in prompts]
