"""Loads a checkpoint or a saved adapter, and checks that the weights fit."""

import re
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftConfig, PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from . import Settings
from .quantization import quantization_options, use_training_kernels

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
    options |= quantization_options(config, settings, device)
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
        use_training_kernels(model)
    if adapter is not None:
        model = _load_adapter(model, folder, set(adapter))
    return model.to(device).eval()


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
