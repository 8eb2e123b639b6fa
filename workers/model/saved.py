"""Loads a checkpoint or a saved adapter, and checks that the weights fit."""

import re
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftConfig, PeftModel, get_peft_model
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from workers.model.adapter_files import load_tensors, read_config, read_tensors
from workers.model.quantization.loading import from_pretrained
from workers.model.settings import Settings
from workers.model.tensor_names import has_towers

_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


class UnusableModel(Exception):
    """The files are no complete causal language model. The message has the cause and the fix."""


def auto_class(name: str | None, config: PreTrainedConfig, images: bool) -> Any:
    """Picks the auto class that gives a checkpoint its own class, and a new model (no `name`) no towers.

    For text, `AutoModelForCausalLM` may give a class without the towers, whose modules have other names. An
    adapter of that class changes nothing on the class that servers load.
    """
    text_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    is_remote_code = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    is_own = text_class and (name is None or text_class.__name__ in (config.architectures or []))
    if not config.is_encoder_decoder:
        if not images and (is_remote_code or is_own):
            return transformers.AutoModelForCausalLM
        if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
        if not images and text_class:
            return transformers.AutoModelForCausalLM
        hears = type(config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING
        if not images and hears and "text_config" in config.sub_configs:
            return transformers.AutoModelForMultimodalLM
    raise UnusableModel(f"{name} is a {config.model_type} model, not a causal language model. Name one.")


def load_pretrained(
    name: str, config: PreTrainedConfig, settings: Settings, device: torch.device
) -> PreTrainedModel:
    """Loads a checkpoint into main memory, or onto `device` if it is quantized, and checks its weights."""
    options = {key: settings.get(key) for key in ("dtype", "revision", "trust_remote_code")}
    auto = auto_class(name, config, bool(settings.get("images")))
    model, report = from_pretrained(
        auto, name, config, settings, device, ignore_mismatched_sizes=True, **options
    )
    missing = sorted(report["missing_keys"])
    if missing and not settings.get("images") and _lacks_only_towers(model, missing):
        model._keys_to_ignore_on_save = missing  # or their random values would pass for the towers
    elif missing:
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


def _lacks_only_towers(model: PreTrainedModel, missing: list[str]) -> bool:
    """A multimodal checkpoint may be published with its language model alone, and its config unchanged."""
    language = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    is_language = {name: p in language for name, p in model.named_parameters(remove_duplicate=False)}
    return has_towers(model) and all(is_language[name] != (name in missing) for name in is_language)


def load_saved(
    folder: str, tokenizer: PreTrainedTokenizerBase, settings: Settings, device: torch.device
) -> PreTrainedModel | PeftModel:
    """Loads an adapter or a whole model for inference. By default, a GPU keeps the checkpoint's dtype."""
    settings = {"dtype": "auto" if device.type == "cuda" else torch.float32, "revision": None} | settings
    name, is_adapter = folder, Path(folder, "adapter_config.json").exists()
    if is_adapter:
        lora = PeftConfig.from_pretrained(folder)
        name = settings.get("base") or lora.base_model_name_or_path
        settings["revision"] = lora.revision
    trusted = settings["trust_remote_code"]
    config = AutoConfig.from_pretrained(name, revision=settings["revision"], trust_remote_code=trusted)
    model = load_pretrained(name, config, settings, device)
    adapter = read_tensors(model, folder) if is_adapter else {}
    trained_ids = tokenizer.convert_tokens_to_ids(tokenizer.init_kwargs.get("trained_tokens", []))
    if any(tensor.shape[:1] == (len(tokenizer),) for tensor in adapter.values()):
        trained_ids.append(len(tokenizer) - 1)  # since it holds whole embeddings
    if trained_ids and max(trained_ids) >= model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer))
    if is_adapter:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            model = get_peft_model(model, read_config(model, folder), revision=settings["revision"])
        load_tensors(model.requires_grad_(False), adapter)
    return model.to(device).eval()
