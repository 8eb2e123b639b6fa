"""The model that `mlflow.pyfunc` loads."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from . import SETTINGS, Settings
from .generation import BATCH_TOKENS, decode_completion, generate, plan_batches, through_stop
from .loading import load_saved
from .prompts import PLACEHOLDER_REPLY, encode_plain_prompt, list_prompts, template_prefix


class PyfuncModel:
    """A registered MLflow model."""

    def __init__(self, folder: str, settings: Settings) -> None:
        self._settings = settings
        trusted = settings["trust_remote_code"]
        self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted)
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._model = load_saved(folder, self._tokenizer, settings, self._device)

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> list[str]:
        """Gives a greedy completion for each prompt, which is a text or a list of chat messages."""
        max_new_tokens = (params or {}).get("max_new_tokens") or self._settings["max_new_tokens"]
        prompts, stop_ids = list_prompts(model_input), self._settings["stop_ids"]
        encoded = [self.prompt_ids(prompt) for prompt in prompts]
        texts = [""] * len(prompts)
        for batch, room in plan_batches(self._model.config, encoded, max_new_tokens, BATCH_TOKENS):
            outputs = generate(self._model, [encoded[index] for index in batch], stop_ids, room, self._device)
            for index, ids in zip(batch, outputs, strict=True):
                prefix = self._prefix(prompts[index], encoded[index]) if self._settings["chat"] else ""
                texts[index] = decode_completion(self._tokenizer, ids, stop_ids, prefix)
        return texts

    def prompt_ids(self, prompt: str | list[dict[str, Any]]) -> list[int]:
        if self._settings["chat"]:
            return list(self._tokenizer.encode(self._render(prompt), add_special_tokens=False))
        if not isinstance(prompt, str) and len(prompt) > 1:
            raise ValueError("This model was trained without a chat template. Give it one text.")
        text = prompt if isinstance(prompt, str) else prompt[0]["content"]
        return encode_plain_prompt(self._tokenizer, text, self._settings["bos"])

    def _prefix(self, prompt: str | list[dict[str, Any]], prompt_ids: list[int]) -> str:
        before, whole = self._render(prompt), self._render(prompt, PLACEHOLDER_REPLY).rstrip()
        if not whole.startswith(before):  # the generation prompt opens the reply itself
            return ""
        ids = self._tokenizer.encode(whole, add_special_tokens=False)
        if ids[: len(prompt_ids)] == prompt_ids:
            ids = ids[len(prompt_ids) :]
        else:  # a token spans the join
            ids = self._tokenizer.encode(whole[len(before) :], add_special_tokens=False)
        reply_ids = through_stop([*ids, self._tokenizer.eos_token_id], self._settings["stop_ids"])
        return template_prefix(self._tokenizer, reply_ids, PLACEHOLDER_REPLY["content"])

    def _render(self, prompt: str | list[dict[str, Any]], *reply: dict[str, Any]) -> str:
        messages: list[Any] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self._settings["system"] and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._settings["system"]}, *messages]
        messages = [*messages, *reply]
        if self._settings.get("images"):
            for index, message in enumerate(messages):
                if isinstance(content := message["content"], str):
                    messages[index] = message | {"content": [{"type": "text", "text": content}]}
                elif any(part.get("type") != "text" for part in content):
                    raise ValueError("This takes only text. For images, use orchestrator.open_model(run).")
        options = self._tokenizer.init_kwargs.get("chat_template_kwargs", {})
        render = partial(self._tokenizer.apply_chat_template, tokenize=False, **options)
        return str(render(messages, add_generation_prompt=not reply))


def _load_pyfunc(folder: str) -> PyfuncModel:
    """MLflow's entry point."""
    return PyfuncModel(folder, json.loads(Path(folder, SETTINGS).read_text(encoding="utf-8")))
