"""Greedy answers, from a model in memory or from a saved folder.

A copy of this file answers for each registered MLflow model, so it imports nothing of this project.
"""

import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

SETTINGS = "generation.json"
_BATCH_TOKENS = 8192


def batches(prompts: list[list[int]], max_new_tokens: int, budget: int) -> list[list[int]]:
    """The prompts' indexes, grouped by length so that each batch's cache stays within `budget` tokens."""
    groups: list[list[int]] = [[]]
    for index in sorted(range(len(prompts)), key=lambda index: len(prompts[index])):
        if groups[-1] and (len(groups[-1]) + 1) * (len(prompts[index]) + max_new_tokens) > budget:
            groups.append([])
        groups[-1].append(index)
    return groups if prompts else []


def generate(
    model: Any,
    prompts: list[list[int]],
    stop_ids: list[int],
    max_new_tokens: int,
    device: torch.device,
    with_stop: bool = False,
    see: Callable[[torch.Tensor, list[int]], dict[str, Any]] = lambda *_: {},
    **options: Any,
) -> list[list[int]]:
    """Each answer, up to its stop token. It is greedy, whatever the model's defaults, but for `options`.

    `see` gives the model's inputs for images, from padded ids and the indexes of their prompts.
    """
    width = max(len(prompt) for prompt in prompts)
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    if context > 0 and width + max_new_tokens > context:
        if any(len(prompt) < width for prompt in prompts):  # a long prompt must not cut a short one's answer

            def alone(index: int) -> list[int]:
                own = options | {"see": lambda ids, _: see(ids, [index])}
                return generate(model, [prompts[index]], stop_ids, max_new_tokens, device, with_stop, **own)[
                    0
                ]

            return list(map(alone, range(len(prompts))))
        max_new_tokens = max(1, context - width)
    ids = torch.tensor([[stop_ids[0]] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    output = model.generate(
        input_ids=ids,
        attention_mask=torch.tensor(mask, device=device),
        max_new_tokens=max_new_tokens,
        num_beams=1,
        num_return_sequences=1,
        repetition_penalty=1.0,
        no_repeat_ngram_size=0,
        eos_token_id=stop_ids,
        pad_token_id=stop_ids[0],
        use_cache=True,
        **see(ids, list(range(len(prompts)))),
        **{"do_sample": False} | options,
    )
    answers = output[:, width:].tolist()
    return [
        row[: next((i + with_stop for i, token in enumerate(row) if token in stop_ids), None)]
        for row in answers
    ]


def quantization_kwargs(
    kind: str | None, dtype: torch.dtype, device: torch.device, whole: list[str] | None = None
) -> dict[str, Any]:
    """What `from_pretrained` needs for a `model.quantization`. The modules in `whole` are spared."""
    from transformers import BitsAndBytesConfig

    if kind is None:
        return {}
    nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    options = nf4 | {"bnb_4bit_compute_dtype": dtype} if kind == "nf4" else {"load_in_8bit": True}
    return {
        "quantization_config": BitsAndBytesConfig(**options, llm_int8_skip_modules=whole),
        "device_map": {"": str(device)},
    }


class PyfuncModel:
    """Answers with saved weights. `settings` is a run's generation.json, which says how it was trained."""

    def __init__(self, folder: str, settings: dict[str, Any], base: str | None = None) -> None:
        """`base` is where an adapter's base model is now, if not where the adapter says."""
        from transformers import AutoTokenizer

        self._settings = settings
        trusted = settings["trust_remote_code"]
        self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted)
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._model = load_saved(folder, base, self._tokenizer, settings, self._device)

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> list[str]:
        """An answer for each prompt, which is a text or a list of chat messages."""
        limit = (params or {}).get("max_new_tokens") or self._settings["max_new_tokens"]
        prompts = [self.prompt_ids(prompt) for prompt in _prompts(model_input)]
        answers = [""] * len(prompts)
        for batch in batches(prompts, limit, _BATCH_TOKENS):
            chosen = [prompts[index] for index in batch]
            found = generate(self._model, chosen, self._settings["stop_ids"], limit, self._device)
            for index, ids in zip(batch, found, strict=True):
                answers[index] = self._tokenizer.decode(ids)
        return answers

    def prompt_ids(self, prompt: str | list[dict[str, str]]) -> list[int]:
        tokenizer, system = self._tokenizer, self._settings["system"]
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not self._settings["chat"]:
            if len(messages) > 1:
                raise ValueError("This model was trained without a chat template. Give it one text.")
            ids, bos = (
                tokenizer.encode(messages[0]["content"], add_special_tokens=False),
                self._settings["bos"],
            )
            return list(ids if ids[:1] == bos else bos + ids)
        if system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        if self._settings.get("images"):
            messages = list(map(_in_parts, messages))
        options = tokenizer.init_kwargs.get("chat_template_kwargs", {})
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)
        return list(tokenizer.encode(text, add_special_tokens=False))


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    content = message["content"]
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if any(part.get("type") != "text" for part in parts):
        raise ValueError("This takes only text. For images, use orchestrator.open_model(run).generate.")
    return message | {"content": parts}


def _prompts(given: Any) -> list[Any]:
    if hasattr(given, "columns"):
        given = given.to_dict("records")
    elif hasattr(given, "tolist"):
        given = given.tolist()
    if isinstance(given, str | dict) or (given and isinstance(given[0], dict) and "role" in given[0]):
        given = [given]
    return [prompt for item in given for prompt in _unwrapped(item)]


def _unwrapped(item: Any) -> list[Any]:
    """The prompts in a row of a table, or in a mapping of columns."""
    if isinstance(item, dict) and (
        names := [n for n in item if len(item) == 1 or n in ("prompt", "messages")]
    ):
        return _prompts(item[names[0]])
    if isinstance(item, str) or (isinstance(item, list) and item and all("role" in one for one in item)):
        return [item]
    raise ValueError(f"{item!r:.60} is no prompt. Give texts, lists of messages, or a table of one column.")


def load_saved(
    folder: str, base: str | None, tokenizer: Any, settings: dict[str, Any], device: torch.device
) -> Any:
    """An adapter or a model, by plain PEFT and transformers. Raises `ValueError` if weights do not fit."""
    import peft
    import transformers

    trusted, quantization = settings["trust_remote_code"], settings.get("quantization")
    adapter = (
        peft.PeftConfig.from_pretrained(folder) if Path(folder, "adapter_config.json").exists() else None
    )
    name = (base or adapter.base_model_name_or_path) if adapter else folder
    revision = adapter.revision if adapter else settings.get("revision")
    options = {"revision": revision, "trust_remote_code": trusted}
    config = transformers.AutoConfig.from_pretrained(name, **options)
    kind, dtype = type(config), (device.type == "cuda" and config.dtype) or torch.float32
    loader = transformers.AutoModelForCausalLM
    if (settings.get("images") or kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING) and (
        kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    ):
        loader = transformers.AutoModelForImageTextToText
    model, report = loader.from_pretrained(
        name,
        output_loading_info=True,
        dtype="auto" if device.type == "cuda" else dtype,
        **options,
        **quantization_kwargs(quantization, dtype, device, settings.get("unquantized")),
    )
    if report["missing_keys"]:
        raise ValueError(f"{name} has no weights for {min(report['missing_keys'])}")
    shapes = _saved_shapes(folder) if adapter else {}
    added = tokenizer.convert_tokens_to_ids(tokenizer.init_kwargs.get("trained_tokens", []))
    added += [len(tokenizer) - 1] * any(shape[:1] == [len(tokenizer)] for shape in shapes.values())
    if added and max(added) >= model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer))
    for module in model.modules() if quantization == "nf4" else []:
        module.support_avx512bf16_for_cpu = False  # that kernel refuses some sizes of layer
    return (_with_adapter(model, folder, set(shapes)) if adapter else model).to(device).eval()


def _saved_shapes(folder: str) -> dict[str, list[int]]:
    from safetensors import safe_open

    with safe_open(Path(folder, "adapter_model.safetensors"), "pt") as file:
        return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118


def _with_adapter(model: Any, folder: str, saved: set[str]) -> Any:
    """PEFT at most warns of tensors that do not match, which would leave the base's output."""
    import peft

    with warnings.catch_warnings(action="ignore", category=UserWarning):
        adapted = peft.PeftModel.from_pretrained(model, folder)
    expected = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False).keys()
    if lacking := expected - saved:
        raise ValueError(f"the adapter lacks {min(lacking)}")
    if spare := {name for name in saved - expected if ".lora_" in name}:
        raise ValueError(f"the model has no place for {min(spare)}")
    return adapted


def _load_pyfunc(folder: str) -> PyfuncModel:
    """What MLflow calls."""
    return PyfuncModel(folder, json.loads(Path(folder, SETTINGS).read_text(encoding="utf-8")))
