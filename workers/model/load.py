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
)
from transformers.core_model_loading import WeightConverter
from transformers.integrations import is_deepspeed_zero3_enabled

from workers.errors import InputError
from workers.model.files import load_config, load_tokenizer, loading
from workers.model.generate import quantizing
from workers.model.joined import Joining
from workers.model.new import silence_dropout, wrong_sizes
from workers.model.parts import unquantized
from workers.spec import Model, Vision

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


def load_model(
    model: Model, dtype: torch.dtype, device: torch.device = _CPU, vision: Vision | None = None
) -> Any:
    """Into main memory, unless it is quantized, which happens on `device` as it loads."""
    if vision and vision.encoder:
        return Joining(model, vision.encoder).join(load_model(model, dtype), load_tokenizer(model, vision))
    config = load_config(model)
    if not model.dropout:
        silence_dropout(config)
    if model.init:  # from PyTorch's global seed
        return _auto_class(model, config).from_config(config, dtype=dtype)
    with loading("model.name", str(model.name)):
        network, report = _auto_class(model, config, vision).from_pretrained(
            model.name,
            config=config,
            revision=model.revision,
            dtype=dtype,
            trust_remote_code=model.trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # which are then reported
            **quantizing(model.quantization, dtype, device, left_whole(model, vision)),
        )
    _check_match(model, network, report)
    if is_deepspeed_zero3_enabled():
        _forget_unused_renamings(network)
    if model.quantization:
        from workers.model.quantized import make_trainable

        make_trainable(network)
    return network


def _forget_unused_renamings(network: Any) -> None:
    """Saving undoes each renaming that loading made. Under ZeRO-3, transformers would undo the others too."""
    if known := getattr(network, "_weight_conversions", None):
        network._weight_conversions = [
            one for one in known if isinstance(one, WeightConverter) or one.was_used()
        ]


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


def left_whole(model: Model, vision: Vision | None) -> list[str] | None:
    """The modules that are not quantized, where those are more than the head."""
    return unquantized(load_skeleton(model, vision)) if vision and model.quantization else None


def load_skeleton(model: Model, vision: Vision | None = None) -> Any:
    """The model's modules without their weights."""
    if vision and vision.encoder:
        return Joining(model, vision.encoder).outline(load_skeleton(model), load_tokenizer(model, vision))
    config = load_config(model)
    kind = _auto_class(model, config, vision)
    build = partial(kind.from_config, config, trust_remote_code=model.trust_remote_code)
    with torch.device("meta"):
        if not model.init:
            with loading("model.name", str(model.name)):
                return build()
        try:
            return build()
        except Exception as error:
            raise wrong_sizes(model.init, error) from None


def _auto_class(model: Model, config: Any, vision: Vision | None = None) -> Any:
    """Some vision-language models also load as their language model alone, which is enough for text."""
    remote = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if not config.is_encoder_decoder:
        if not vision and (remote or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING):
            return AutoModelForCausalLM
        if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return AutoModelForImageTextToText
    raise InputError(
        f"model.name: {model.name} is a {config.model_type} model, not a causal language model. "
        "Name one that is."
    )
