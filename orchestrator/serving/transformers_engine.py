"""The engine of transformers' server, in this process, on the model that `generate` loads.

So nothing is merged or rounded, a quantized base stays so, and there is no second port or process.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopPLogitsWarper

from orchestrator.inference.tuned_model import TunedModel
from orchestrator.serving.engine import Decoding
from orchestrator.serving.errors import ApiError
from workers.compat.fused_lora import cast_adapters, fused_layers
from workers.compat.transformers_server import Listener, Runner
from workers.data.images.processor import ImageProcessor
from workers.errors import InputError, first_line
from workers.generation.completions import Completer, Prompt
from workers.generation.decoding import GREEDY, SeededSampler
from workers.model.devices import without_cudnn_attention
from workers.model.precision import check_finite


class TransformersEngine:
    name = "transformers"

    def __init__(self, model: TunedModel, image_processor: ImageProcessor | None) -> None:
        if model.completer.dtype == torch.float16:  # a model that overflows it is now loaded again in fp32
            model.generate("Hello")
        self._runner = Runner(_AsEvaluated(model.completer, image_processor))

    async def generate(self, prompt: Prompt, decoding: Decoding) -> AsyncGenerator[int, None]:
        ids = torch.tensor([prompt.ids])
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        start = partial(self._runner.start_generating, inputs, {"prompt": prompt, "decoding": decoding})
        async with aclosing(self._results(start)) as results:
            async for tokens, _ in results:
                for token in tokens:
                    yield token

    async def call(self, function: Callable[[], Any]) -> Any:
        """Calls a function that uses the model, in its turn among the requests."""

        def refusing() -> Any:
            try:
                return function()
            except InputError as error:  # which the runner would report as the model's fault
                return ApiError(str(error), "messages")

        async with aclosing(self._results(partial(self._runner.start_calling, refusing))) as results:
            return (await anext(results))[1]

    def failure(self) -> None:
        """An error ends only its own request."""

    def close(self) -> None:
        self._runner.close()

    async def _results(self, start: Callable[[Listener], int]) -> AsyncGenerator[tuple[list[int], Any], None]:
        loop, has_ended = asyncio.get_running_loop(), False
        queue: asyncio.Queue[tuple[Any, ...]] = asyncio.Queue()
        request_id = start(lambda *message: loop.call_soon_threadsafe(queue.put_nowait, message))
        try:
            while not has_ended:
                tokens, has_ended, result = await queue.get()
                if isinstance(result, ApiError):
                    raise result
                if isinstance(result, Exception):
                    raise ApiError(f"The model failed ({first_line(result)}).", status=500)
                yield tokens, result
        finally:
            self._runner.forget(request_id)


class _AsEvaluated:
    """Gives transformers' `generate` the precision and the settings that the run was scored with."""

    def __init__(self, completer: Completer, image_processor: ImageProcessor | None) -> None:
        self._completer, self._image_processor, self.device = completer, image_processor, completer.device

    @without_cudnn_attention
    def generate(self, prompt: Prompt, decoding: Decoding, **options: Any) -> Tensor:
        model, dtype = self._completer.model, self._completer.dtype
        if prompt.images and self._image_processor:
            options |= self._image_processor.inputs(options["input_ids"], [prompt.images], dtype)
        options |= GREEDY | {"num_return_sequences": 1, "cache_implementation": None, "use_cache": True}
        autocast = torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32)
        with autocast, cast_adapters(fused_layers(model), dtype):
            sequences: Tensor = model.generate(
                max_new_tokens=decoding.max_new_tokens,
                eos_token_id=decoding.stop_ids,
                pad_token_id=decoding.stop_ids[0],
                logits_processor=self._processors(prompt.seed, decoding),
                **options,
            )
        return sequences

    def _processors(self, seed: int, decoding: Decoding) -> LogitsProcessorList:
        """Samples by noise. `do_sample` would add the base's `top_k`, and seed the caller's own generator."""

        def checked(ids: Tensor, scores: Tensor) -> Tensor:
            check_finite(bool(scores.max().isfinite()), self._completer.dtype)
            return scores

        processors = LogitsProcessorList([checked])
        if decoding.temperature:
            sampler = SeededSampler([seed], 1.0, self.device)
            processors.append(TemperatureLogitsWarper(float(decoding.temperature)))
            if decoding.top_p < 1:
                processors.append(TopPLogitsWarper(decoding.top_p))
            processors.append(lambda ids, scores: sampler([0], scores))
        return processors
