"""Chooses and starts the engine, and has it answer a request."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, aclosing
from dataclasses import dataclass, replace

from orchestrator.inference.load import ModelLoader
from orchestrator.inference.model_source import ModelSource
from orchestrator.inference.tuned_model import TunedModel
from orchestrator.serving.answers import Answer, ReplyReader
from orchestrator.serving.classifier import Classifier
from orchestrator.serving.engine import Decoding, Engine
from orchestrator.serving.errors import ApiError
from orchestrator.serving.prompting import Prepared, Prompter
from orchestrator.serving.requests import ChatRequest, TextRequest
from orchestrator.serving.transformers_engine import TransformersEngine
from orchestrator.serving.vllm_engine import VllmEngine, find_vllm
from workers.errors import InputError
from workers.model.quantization.loading import keeps_quantization
from workers.runtime.in_process import local_device
from workers.sections import Compute

_LEAST_TEMPERATURE = 1e-5  # below which sampling is greedy, and logits would overflow


@dataclass(frozen=True)
class Endpoint:
    name: str
    prompter: Prompter
    engine: Engine
    classifier: Classifier | None
    renderer: ThreadPoolExecutor  # of one thread, so that a long prompt stalls no stream

    async def answer(self, request: ChatRequest | TextRequest) -> AsyncGenerator[str | Answer, None]:
        """Yields the content in pieces as it is made, and then the whole answer."""
        if self.classifier:
            self.classifier.check(request)
        loop = asyncio.get_running_loop()
        prepared = await loop.run_in_executor(self.renderer, self.prompter.prepare, request)
        if self.classifier:
            answer = await self.classifier.answer(prepared)
            yield answer.content
            yield answer
            return
        seed = secrets.randbits(62) if request.seed is None else request.seed
        prompt = replace(prepared.prompt, ids=prepared.prompt.ids + prepared.opening, seed=seed)
        reader = ReplyReader(request, prepared)
        async with aclosing(self.engine.generate(prompt, self._decoding(request, prepared))) as tokens:
            async for token in tokens:
                yield reader.add(token)
                if reader.has_stop_text:
                    break
        answer = reader.finish()
        yield answer.content[reader.sent :]
        yield answer

    def _decoding(self, request: ChatRequest | TextRequest, prepared: Prepared) -> Decoding:
        limit = request.limit or self.prompter.max_new_tokens
        if context := self.prompter.context:
            limit = min(limit, context - len(prepared.prompt.ids))
        if limit <= len(prepared.opening):
            cause = f"tool_choice needs over {len(prepared.opening)} tokens, and there is room for {limit}"
            raise ApiError(f"{cause}. Raise max_tokens, or shorten the prompt.", "tool_choice")
        # A top_p by itself asks for sampling, at OpenAI's default temperature.
        temperature = float(request.top_p < 1) if request.temperature is None else request.temperature
        if temperature < _LEAST_TEMPERATURE or not request.top_p:
            return Decoding(limit - len(prepared.opening), self.prompter.stop_ids, 0, 1)
        return Decoding(limit - len(prepared.opening), self.prompter.stop_ids, temperature, request.top_p)


def open_endpoint(
    source: ModelSource,
    engine: str,
    reopen: Callable[[], AbstractContextManager[ModelSource]],
    resources: ExitStack,
) -> Endpoint:
    """Loads the model. Closing `resources` frees it."""
    loader = ModelLoader(source)
    program, prompter = _vllm_for(loader, engine), Prompter(loader)
    renderer = resources.enter_context(ThreadPoolExecutor(1, "render"))
    if program:
        vllm = VllmEngine()
        resources.callback(vllm.close)
        vllm.start(program, source)
        return Endpoint(source.name, prompter, vllm, None, renderer)
    model = TunedModel(source, reopen)
    own = TransformersEngine(model, prompter.image_processor)
    resources.callback(own.close)
    classifier = Classifier(model, own, prompter.tokenizer) if model.labels else None
    return Endpoint(source.name, prompter, own, classifier, renderer)


def _vllm_for(loader: ModelLoader, engine: str) -> str | None:
    """vLLM's program, if it is to serve this model."""
    source, program = loader.source, find_vllm()
    if engine == "vllm":
        if source.saved.labels or source.vision:
            kind = "A classifier" if source.saved.labels else "A model of images"
            raise InputError(f"{kind} is not served on vLLM. Leave --engine out.")
        if not program:
            raise InputError("--engine vllm: there is no vllm on the PATH. Run: pip install vllm")
        return program
    # Merged into the unquantized base, a QLoRA adapter is not the model that was scored.
    is_quantized = loader.settings["quantization"] or keeps_quantization(loader.config)
    if engine == "transformers" or source.saved.labels or source.vision or is_quantized:
        return None
    return program if local_device(Compute()).type == "cuda" else None
