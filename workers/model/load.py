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
    PreTrainedModel,
)
from transformers.core_model_loading import WeightConverter
from transformers.integrations import is_deepspeed_zero3_enabled

from workers.errors import InputError
from workers.model.from_scratch import silence_dropout, wrong_sizes
from workers.model.llava import Joining
from workers.model.parts import unquantized
from workers.model.pretrained import load_config, load_tokenizer, loading
from workers.model.standalone import quantization_kwargs
from workers.sections import Model, Vision

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_CPU = torch.device("cpu")
_NUMBERS = re.compile(r"(?<=\.)\d+(?=\.)")


def choose_dtype(model_spec: Model, device: torch.device) -> torch.dtype:
    """The precision to compute in."""
    if model_spec.dtype != "auto":
        return _DTYPES[model_spec.dtype]
    if device.type != "cuda":
        return torch.float32
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    # A model that was trained in bf16 may have activations beyond fp16's range.
    return torch.float32 if load_config(model_spec).dtype == torch.bfloat16 else torch.float16


def load_model(
    model_spec: Model, dtype: torch.dtype, device: torch.device = _CPU, vision: Vision | None = None
) -> Any:
    """Into main memory, unless it is quantized, which happens on `device` as it loads."""
    if vision and vision.encoder:
        return Joining(model_spec, vision.encoder).join(
            load_model(model_spec, dtype), load_tokenizer(model_spec, vision)
        )
    config = load_config(model_spec)
    if not model_spec.dropout:
        silence_dropout(config)
    if model_spec.init:  # from PyTorch's global seed
        return _auto_class(model_spec, config).from_config(config, dtype=dtype)
    with loading("model.name", str(model_spec.name)):
        model, report = _auto_class(model_spec, config, vision).from_pretrained(
            model_spec.name,
            config=config,
            revision=model_spec.revision,
            dtype=dtype,
            trust_remote_code=model_spec.trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # which are then reported
            **quantization_kwargs(model_spec.quantization, dtype, device, skip_modules(model_spec, vision)),
        )
    _check_match(model_spec, model, report)
    if is_deepspeed_zero3_enabled():
        _forget_unused_renamings(model)
    if model_spec.quantization:
        from workers.model.quantized import make_trainable

        make_trainable(model)
    return model


def _forget_unused_renamings(model: PreTrainedModel) -> None:
    """Saving undoes each renaming that loading made. Under ZeRO-3, transformers would undo the others too."""
    if known := getattr(model, "_weight_conversions", None):
        model._weight_conversions = [
            one for one in known if isinstance(one, WeightConverter) or one.was_used()
        ]


def _check_match(model_spec: Model, model: PreTrainedModel, report: dict[str, Any]) -> None:
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"model.name: {model_spec.name} has no weights for {missing[0]} ({len(missing)} missing in all), "
            "which would start out random. Name a whole causal language model."
        )
    faults = [
        f"{name} has shape {list(saved)}, not {list(wanted)}"
        for name, saved, wanted in sorted(report["mismatched_keys"])
    ]
    # Another task's head may be left over, or layers that look several tokens ahead, but no ordinary layer.
    settings = vars(model.config.get_text_config())
    looks_ahead = any(value for name, value in settings.items() if re.search("nextn|mtp", name))
    in_use = {_NUMBERS.sub("", name) for name, _ in model.named_parameters() if not looks_ahead}
    faults += [
        f"there is no place for {name}"
        for name in sorted(report["unexpected_keys"])
        if _NUMBERS.sub("", name) in in_use
    ]
    if faults:
        raise InputError(
            f"model.name: the weights of {model_spec.name} do not match its config.json: {faults[0]} "
            f"({len(faults)} such faults). Put back the files that were saved together."
        )


def skip_modules(model_spec: Model, vision: Vision | None) -> list[str] | None:
    """The modules that are not quantized, where those are more than the head."""
    return unquantized(load_skeleton(model_spec, vision)) if vision and model_spec.quantization else None


def load_skeleton(model_spec: Model, vision: Vision | None = None) -> Any:
    """The model's modules without their weights."""
    if vision and vision.encoder:
        return Joining(model_spec, vision.encoder).outline(
            load_skeleton(model_spec), load_tokenizer(model_spec, vision)
        )
    config = load_config(model_spec)
    kind = _auto_class(model_spec, config, vision)
    build = partial(kind.from_config, config, trust_remote_code=model_spec.trust_remote_code)
    with torch.device("meta"):
        if not model_spec.init:
            with loading("model.name", str(model_spec.name)):
                return build()
        try:
            return build()
        except Exception as error:
            raise wrong_sizes(model_spec.init, error) from None


def _auto_class(model_spec: Model, config: Any, vision: Vision | None = None) -> Any:
    """Some vision-language models also load as their language model alone, which is enough for text."""
    remote = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if not config.is_encoder_decoder:
        if not vision and (remote or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING):
            return AutoModelForCausalLM
        if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return AutoModelForImageTextToText
    raise InputError(
        f"model.name: {model_spec.name} is a {config.model_type} model, not a causal language model. "
        "Name one that is."
    )
