"""Loads a causal language model in the right precision, with its own dropout off."""

import re
from functools import partial
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
)

from workers.errors import InputError
from workers.model.files import load_config, loading
from workers.model.generate import quantizing
from workers.model.new import NOISE, wrong_sizes
from workers.spec import Model

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_CPU = torch.device("cpu")
_NUMBERS = re.compile(r"(?<=\.)\d+(?=\.)")


def choose_dtype(model: Model, device: torch.device) -> torch.dtype:
    """The precision to compute in."""
    if model.dtype != "auto":
        return _DTYPES[model.dtype]
    if device.type != "cuda":
        return torch.float32
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    # A model that was trained in bf16 may have activations beyond fp16's range.
    return torch.float32 if load_config(model).dtype == torch.bfloat16 else torch.float16


def load_model(model: Model, dtype: torch.dtype, device: torch.device = _CPU) -> Any:
    """Into main memory, unless it is quantized, which happens on `device` as it loads."""
    config = load_config(model)
    if not model.dropout:
        _silence_dropout(config)
    if model.init:  # from PyTorch's global seed
        return _auto_class(model, config).from_config(config, dtype=dtype)
    with loading("model.name", str(model.name)):
        network, report = _auto_class(model, config).from_pretrained(
            model.name,
            config=config,
            revision=model.revision,
            dtype=dtype,
            trust_remote_code=model.trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # which are then reported
            **quantizing(model.quantization, dtype, device),
        )
    _check_match(model, network, report)
    if model.quantization:
        from workers.model.quantized import make_trainable

        make_trainable(network)
    return network


def _check_match(model: Model, network: Any, report: dict[str, Any]) -> None:
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"model.name: {model.name} has no weights for {missing[0]} ({len(missing)} missing in all), "
            "which would start out random. Name a whole causal language model."
        )
    faults = [
        f"{name} has shape {list(saved)}, not {list(wanted)}"
        for name, saved, wanted in sorted(report["mismatched_keys"])
    ]
    # Another task's head may be left over, or layers that look several tokens ahead, but no ordinary layer.
    settings = vars(network.config.get_text_config())
    looks_ahead = any(value for name, value in settings.items() if re.search("nextn|mtp", name))
    in_use = {_NUMBERS.sub("", name) for name, _ in network.named_parameters() if not looks_ahead}
    faults += [
        f"there is no place for {name}"
        for name in sorted(report["unexpected_keys"])
        if _NUMBERS.sub("", name) in in_use
    ]
    if faults:
        raise InputError(
            f"model.name: the weights of {model.name} do not match its config.json: {faults[0]} "
            f"({len(faults)} such faults). Put back the files that were saved together."
        )


def load_skeleton(model: Model) -> Any:
    """The model's modules without their weights."""
    config = load_config(model)
    build = partial(_auto_class(model, config).from_config, config, trust_remote_code=model.trust_remote_code)
    with torch.device("meta"):
        if not model.init:
            with loading("model.name", str(model.name)):
                return build()
        try:
            return build()
        except Exception as error:
            raise wrong_sizes(model.init, error) from None


def text_modules(network: Any) -> dict[str, torch.nn.Module]:
    """The language model's modules by name, which leaves out any vision or audio tower."""
    has_towers = network.config.get_text_config() is not network.config
    roots = [network.get_decoder(), network.get_output_embeddings()] if has_towers else [network]
    inside = {module for root in roots for module in root.modules()}
    return {name: module for name, module in network.named_modules() if module in inside}


def _auto_class(model: Model, config: Any) -> Any:
    remote = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if not config.is_encoder_decoder:
        if remote or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
            return AutoModelForCausalLM
        if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return AutoModelForImageTextToText
    raise InputError(
        f"model.name: {model.name} is a {config.model_type} model, not a causal language model. "
        "Name one that is."
    )


def _silence_dropout(config: Any) -> None:
    for name, value in list(vars(config).items()):
        if isinstance(value, PreTrainedConfig):
            _silence_dropout(value)
        elif isinstance(value, float) and NOISE.search(name):
            setattr(config, name, 0.0)
