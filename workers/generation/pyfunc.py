"""A registered MLflow model. It is stored with a copy of this module and of those that it imports."""

import gc
import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from workers.compat.fused_lora import fuse_lora
from workers.compat.peft import keep_update_factored
from workers.data.tokenize.render import Renderer
from workers.data.tokenize.stops import set_model_stops
from workers.errors import InputError
from workers.generation.completions import Completer, Prompt, check_decoding, encode_prompt, with_seeds
from workers.generation.labels import LabelScorer, refuse_decoding
from workers.generation.prompt_defaults import PromptDefaults
from workers.generation.prompts import conversation_of
from workers.generation.replies import probe_replies
from workers.generation.requests import list_prompts
from workers.model.devices import default_device
from workers.model.precision import NotFinite
from workers.model.pretrained import context_length
from workers.model.saved import load_saved
from workers.model.settings import SETTINGS, Settings
from workers.step.local import scoring_runner

PARAMS = ("max_new_tokens", "max_tokens", "temperature")
# Fields of an OpenAI request that would change its answer.
_OTHER_OPTIONS = (
    "max_completion_tokens",
    "top_p",
    "top_k",
    "stop",
    "stream",
    "response_format",
    "logit_bias",
)


class PyfuncModel:
    def __init__(self, folder: str, settings: Settings) -> None:
        self._settings, self._defaults = settings, PromptDefaults.model_validate(settings)
        self._folder = folder
        self._load(settings)

    def _load(self, settings: Settings) -> None:
        folder = self._folder
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=settings["trust_remote_code"])
        device = default_device()
        model = load_saved(folder, tokenizer, settings, device)
        for module in model.modules():
            fuse_lora(module)
            keep_update_factored(module)
        set_model_stops(tokenizer, model.generation_config.eos_token_id)  # which an older run did not save
        self._renderer = Renderer(tokenizer, "last")
        stop_ids = sorted({*self._renderer.stop_ids, *settings["stop_ids"]})
        replies = probe_replies(tokenizer, stop_ids, settings["chat"])
        self._completer = Completer(model, replies, None, device, model.dtype)
        self._label_scorer = LabelScorer(settings.get("labels", ()), replies, context_length(model.config))
        self._runner = scoring_runner(model, device, model.dtype) if self._label_scorer.labels else None

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> list[str]:
        """Gives a completion for each prompt, or raises `ValueError` before it generates any."""
        params = params or {}
        given = params.get("max_new_tokens") or params.get("max_tokens") or None
        limit, temperature = given or self._settings["max_new_tokens"], params.get("temperature") or 0
        try:
            if self._runner:
                refuse_decoding(given, temperature)
            check_decoding(limit, temperature)
            prompts = with_seeds([self.encode(item) for item in list_prompts(model_input)], temperature)
        except InputError as error:
            raise ValueError(str(error)) from None
        try:
            return self._answer(prompts, limit, temperature)
        except NotFinite:  # which only fp16 raises
            pass
        del self._completer, self._runner  # outside the handler, whose traceback holds the model
        gc.collect()
        self._load(self._settings | {"dtype": torch.float32})
        return self._answer(prompts, limit, temperature)

    def _answer(self, prompts: list[Prompt], limit: int, temperature: float) -> list[str]:
        if self._runner:
            return [prediction.label for prediction in self._label_scorer.predict(self._runner, prompts)]
        return [completion.text for completion in self._completer.complete(prompts, limit, temperature)]

    def encode(self, prompt: Any) -> Prompt:
        if isinstance(prompt, dict) and prompt.keys() & {"prompt", "messages"}:
            options = [name for name in (*PARAMS, *_OTHER_OPTIONS) if prompt.get(name)]
            if options := options + (["n"] if "messages" in prompt and prompt.get("n", 1) != 1 else []):
                raise InputError(f'A row cannot set "{options[0]}". The params are {", ".join(PARAMS)}.')
        chat = conversation_of(prompt, self._defaults)
        if chat.images:  # whose paths and URLs a server must not open for its clients
            raise InputError("This takes only text. For images, use orchestrator.open_model(run).")
        encoded = encode_prompt(self._completer, self._renderer, chat, self._settings["chat"])
        self._label_scorer.check(encoded)
        return encoded


def _load_pyfunc(folder: str) -> PyfuncModel:
    """MLflow's entry point."""
    return PyfuncModel(folder, json.loads(Path(folder, SETTINGS).read_text(encoding="utf-8")))
