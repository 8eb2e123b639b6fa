"""Loads checkpoints and generates from them, with plain transformers and PEFT.

Training and the commands build on these functions. A copy of this file is also the code of each registered
MLflow model, so it imports nothing of this project.
"""

import json
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftConfig, PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

# How a model is prompted and loaded: generation.json, to which a caller may add base, revision and dtype.
Settings = dict[str, Any]

SETTINGS = "generation.json"
BATCH_TOKENS = 8192  # of a batch's KV cache, outside training
PLACEHOLDER_REPLY = {"role": "assistant", "content": "Reply"}
# The keywords of `BitsAndBytesConfig` for each value of `model.quantization`.
QUANTIZATION: dict[str, dict[str, Any]] = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "int8": {"load_in_8bit": True},
}
_GREEDY = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


class UnusableModel(Exception):
    """The files are no complete causal language model. The message has the cause and the fix."""


def auto_class(name: str | None, config: PreTrainedConfig, images: bool) -> Any:
    """Picks the auto class. For text, a vision-language model loads without its encoder if it can."""
    is_remote_code = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if not config.is_encoder_decoder:
        if not images and (is_remote_code or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
            return transformers.AutoModelForCausalLM
        if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
    raise UnusableModel(f"{name} is a {config.model_type} model, not a causal language model. Name one.")


def load_pretrained(
    name: str, config: PreTrainedConfig, settings: Settings, device: torch.device
) -> PreTrainedModel:
    """Loads a checkpoint into main memory, or onto `device` if it is quantized, and checks its weights."""
    options = {key: settings.get(key) for key in ("dtype", "revision", "trust_remote_code")}
    if quantization := settings.get("quantization"):
        options["device_map"] = {"": str(device)}
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            **QUANTIZATION[quantization],
            bnb_4bit_compute_dtype=config.dtype if settings["dtype"] == "auto" else settings["dtype"],
            llm_int8_skip_modules=settings.get("unquantized"),
        )
    model, report = auto_class(name, config, bool(settings.get("images"))).from_pretrained(
        name, config=config, output_loading_info=True, ignore_mismatched_sizes=True, **options
    )
    if missing := sorted(report["missing_keys"]):
        raise UnusableModel(
            f"{name} has no weights for {missing[0]} ({len(missing)} missing in all), "
            "which would start out random. Name a whole causal language model."
        )
    mismatched = sorted(report["mismatched_keys"])
    faults = [f"{key} has shape {list(saved)}, not {list(expected)}" for key, saved, expected in mismatched]
    # Another task's head may be left over, or multi-token prediction layers, but no ordinary layer.
    text_config = vars(model.config.get_text_config())
    if not any(value for key, value in text_config.items() if re.search("nextn|mtp", key)):
        in_use = {_LAYER_NUMBER.sub("", key) for key, _ in model.named_parameters()}
        extra = [key for key in sorted(report["unexpected_keys"]) if _LAYER_NUMBER.sub("", key) in in_use]
        faults += [f"there is no place for {key}" for key in extra]
    if faults:
        raise UnusableModel(
            f"the weights of {name} do not match its config.json: {faults[0]} "
            f"({len(faults)} such faults). Put back the files that were saved together."
        )
    return model


def load_saved(
    folder: str, tokenizer: PreTrainedTokenizerBase, settings: Settings, device: torch.device
) -> PreTrainedModel | PeftModel:
    """Loads an adapter or a whole model for inference. By default, a GPU keeps the checkpoint's dtype."""
    settings = {"dtype": "auto" if device.type == "cuda" else torch.float32, "revision": None} | settings
    name, adapter = folder, None
    if Path(folder, "adapter_config.json").exists():
        lora = PeftConfig.from_pretrained(folder)
        name = settings.get("base") or lora.base_model_name_or_path
        settings["revision"] = lora.revision
        adapter = load_file(Path(folder, "adapter_model.safetensors"))
    trusted = settings["trust_remote_code"]
    config = AutoConfig.from_pretrained(name, revision=settings["revision"], trust_remote_code=trusted)
    model = load_pretrained(name, config, settings, device)
    trained_ids = tokenizer.convert_tokens_to_ids(tokenizer.init_kwargs.get("trained_tokens", []))
    if adapter and any(tensor.shape[:1] == (len(tokenizer),) for tensor in adapter.values()):
        trained_ids.append(len(tokenizer) - 1)  # since it holds whole embeddings
    if trained_ids and max(trained_ids) >= model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer))
    if settings.get("quantization"):
        _use_training_kernels(model)
    if adapter is not None:
        model = _load_adapter(model, folder, set(adapter))
    return model.to(device).eval()


def _use_training_kernels(model: PreTrainedModel) -> None:
    """Makes quantized layers compute as in training: the inference half of `compat.bitsandbytes`."""
    from bitsandbytes.nn import Linear4bit, Linear8bitLt

    def int8_forward(layer: Linear8bitLt, x: torch.Tensor) -> torch.Tensor:
        weight = layer.weight.data * (layer.weight.SCB[:, None] / 127)  # SCB is each row's absmax
        output = torch.nn.functional.linear(x, weight.to(x.dtype))
        return output if layer.bias is None else output + layer.bias.to(output.dtype)

    for module in model.modules():
        if isinstance(module, Linear4bit):
            module.support_avx512bf16_for_cpu = False  # that kernel refuses some sizes of layer
        elif isinstance(module, Linear8bitLt):
            module.forward = partial(int8_forward, module)


def _load_adapter(model: PreTrainedModel, folder: str, saved: set[str]) -> PeftModel:
    """Refuses tensors that do not match. PEFT at most warns of them, and would give the base's output."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        adapted = PeftModel.from_pretrained(model, folder)
    expected = get_peft_model_state_dict(adapted, save_embedding_layers=False).keys()
    if missing := expected - saved:
        raise ValueError(f"the adapter lacks {min(missing)}")
    if unexpected := {name for name in saved - expected if ".lora_" in name}:
        raise ValueError(f"the model has no place for {min(unexpected)}")
    return adapted


def plan_batches(
    config: PreTrainedConfig,
    prompts: list[list[int]],
    max_new_tokens: int,
    token_budget: int,
    with_images: Collection[int] = (),
) -> list[tuple[list[int], int]]:
    """Lists each batch's indexes, and the new tokens that the model's context has room for.

    No completion depends on its batch, and each KV cache fits the budget.
    """
    text_config = config.get_text_config()
    context = getattr(text_config, "max_position_embeddings", None) or 0
    # These rotary embeddings change with the longest sequence in the batch.
    same_length_only = re.search("longrope|dynamic", str(getattr(text_config, "rope_parameters", "")))
    groups: dict[tuple[int, int, bool], list[list[int]]] = defaultdict(list)
    for index in sorted(range(len(prompts)), key=lambda index: len(prompts[index])):
        length = len(prompts[index])
        room = max(1, min(max_new_tokens, context - length)) if context > 0 else max_new_tokens
        batches = groups[room, length if same_length_only else 0, index in with_images]
        if not batches or (len(batches[-1]) + 1) * (length + room) > token_budget:
            batches.append([])
        batches[-1].append(index)
    return [(batch, room) for (room, *_), batches in groups.items() for batch in batches]


def generate(
    model: PreTrainedModel,
    prompts: list[list[int]],
    stop_ids: list[int],
    max_new_tokens: int,
    device: torch.device,
    image_inputs: Callable[[torch.Tensor], dict[str, torch.Tensor]] | None = None,
    **options: Any,
) -> list[list[int]]:
    """Decodes one batch greedily, whatever the model's defaults. A completion keeps its stop token.

    `image_inputs` makes the model's other inputs from the padded ids.
    """
    width = max(map(len, prompts))
    ids = torch.tensor([[stop_ids[0]] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    output = model.generate(
        input_ids=ids,
        attention_mask=torch.tensor(mask, device=device),
        max_new_tokens=max_new_tokens,
        num_return_sequences=1,
        eos_token_id=stop_ids,
        pad_token_id=stop_ids[0],
        use_cache=True,
        **_GREEDY,
        **(image_inputs(ids) if image_inputs else {}),
        **options,
    )
    return [_through_stop(row, stop_ids) for row in output[:, width:].tolist()]


def _through_stop(ids: list[int], stop_ids: list[int]) -> list[int]:
    return ids[: next((place + 1 for place, token in enumerate(ids) if token in stop_ids), None)]


def template_prefix(tokenizer: PreTrainedTokenizerBase, reply_ids: list[int], reply: str) -> str:
    """Finds what the chat template wrote before a reply's own text, such as an empty think block."""
    suffix = reply.strip() + tokenizer.decode(reply_ids[-1:])
    return str(tokenizer.decode(reply_ids).rpartition(suffix)[0]) if suffix else ""


def decode_completion(
    tokenizer: PreTrainedTokenizerBase, ids: list[int], stop_ids: list[int], prefix: str
) -> str:
    """The text that is scored and shown: without the template's prefix and the stop token."""
    return str(tokenizer.decode([token for token in ids if token not in stop_ids])).removeprefix(prefix)


def encode_plain_prompt(tokenizer: PreTrainedTokenizerBase, text: str, bos: list[int]) -> list[int]:
    """The prompt's ids for a model that was trained without a chat template."""
    ids: list[int] = tokenizer.encode(text, add_special_tokens=False)
    return ids if ids[:1] == bos else bos + ids


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) and "role" in item for item in value)


def list_prompts(given: Any) -> list[Any]:
    """Lists the texts and conversations in a prompt, a list, an array, a table or a mapping of columns."""
    if hasattr(given, "columns"):
        given = given.to_dict("records")
    elif hasattr(given, "tolist"):
        given = given.tolist()
    if isinstance(given, str | dict) or is_conversation(given):
        given = [given]
    prompts = []
    for item in given:
        columns = list(item) if isinstance(item, dict) else []
        if names := [name for name in columns if len(columns) == 1 or name in ("prompt", "messages")]:
            prompts += list_prompts(item[names[0]])
        elif isinstance(item, str) or (is_conversation(item) and all("role" in message for message in item)):
            prompts.append(item)
        else:
            raise ValueError(f"{item!r:.60} is no prompt. Give texts, message lists, or a one-column table.")
    return prompts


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
        reply_ids = _through_stop([*ids, self._tokenizer.eos_token_id], self._settings["stop_ids"])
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
