"""How a base is quantized as it loads, and what becomes of one that is stored quantized."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn.modules import module as hooks
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.quantizers import AutoHfQuantizer, AutoQuantizationConfig, HfQuantizer

from workers.compat.quantized_layers import use_training_kernels
from workers.compat.quantized_tensor import quantize
from workers.model.settings import Settings

# The keywords of `BitsAndBytesConfig` for each value of `model.quantization`.
QUANTIZATION: dict[str, dict[str, Any]] = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "int8": {"load_in_8bit": True},
}
BITSANDBYTES = "bitsandbytes"
_SCALE = re.compile(r"(.+?)[._](?:scale|absmax)\w*")  # a weight's name, and then that of its scales
_SYNCHRONOUS = "HF_DEACTIVATE_ASYNC_LOAD"


def stored_method(config: PreTrainedConfig) -> str | None:
    """Names the format that a checkpoint's weights are quantized in, if they are."""
    if (stored := _stored_config(config)) is None:
        return None
    if stored.get("load_in_4bit") or stored.get("load_in_8bit"):  # older files do not name the method
        return BITSANDBYTES
    method = stored.get("quant_method") or "an unnamed format"
    return str(getattr(method, "value", method))


def stored_quantizer(config: PreTrainedConfig) -> HfQuantizer:
    """The quantizer that loads this checkpoint, set to dequantize if it can do so while loading.

    Raises ValueError for an unknown format, whose weights transformers would take for plain numbers.
    """
    try:
        stored = AutoQuantizationConfig.from_dict(dict(_stored_config(config) or {}))
        quantizer = AutoHfQuantizer.from_config(stored, pre_quantized=True)
        if (
            "dequantize" in getattr(stored, "get_loading_attributes", dict)()
            and not quantizer.requires_calibration
        ):
            stored.dequantize = True
    except (ImportError, TypeError, ValueError) as error:
        reason = str(error).partition(" - ")[0]  # without the list of all formats
        raise ValueError(f"transformers cannot read weights in {stored_method(config)}: {reason}") from None
    return quantizer


def keeps_quantization(config: PreTrainedConfig) -> bool:
    """Whether the checkpoint is stored quantized, and does not load as ordinary weights."""
    if not stored_method(config):
        return False
    try:
        return not getattr(stored_quantizer(config).quantization_config, "dequantize", False)
    except ValueError:
        return True


def _stored_config(config: PreTrainedConfig) -> dict[str, Any] | None:
    parts = (config, config.get_text_config(decoder=True))
    stored = next(filter(None, (getattr(part, "quantization_config", None) for part in parts)), None)
    return stored if stored is None or isinstance(stored, dict) else dict(stored.to_dict())


def from_pretrained(
    auto: Any,
    name: str,
    config: PreTrainedConfig,
    settings: Settings,
    device: torch.device,
    /,
    **options: Any,
) -> tuple[PreTrainedModel, dict[str, Any]]:
    """Returns the model and transformers' report on its weights. Those that are quantized are on `device`."""
    kind, method = settings.get("quantization"), stored_method(config)
    if kind and keeps_quantization(config):
        raise ValueError(f"its weights are in {method} already, so model.quantization has no place")
    options |= _options(config, settings, device)
    with ExitStack() as stack:
        if kind and (pattern := settings.get("quantized_weights")):
            stack.enter_context(_quantizing(re.compile(pattern), kind, device))
        try:
            model, report = auto.from_pretrained(name, config=config, output_loading_info=True, **options)
        except ImportError as error:
            if not method:
                raise
            raise ValueError(f"weights in {method} need a library: {error}") from None
    weights = dict(model.named_parameters())
    for key in sorted(report["unexpected_keys"]):
        if (scaled := _SCALE.fullmatch(key)) and scaled[1] in weights:
            raise ValueError(f"it is stored quantized, and transformers does not apply its {key}")
    is_dequantized = method and not keeps_quantization(config)
    if is_dequantized:  # or a saved copy would be in the stored format, or claim to be
        vars(model).pop("_weight_conversions", None)  # which transformers 5.17 would reverse
        vars(model.config.get_text_config(decoder=True)).pop("quantization_config", None)
    if is_dequantized or method == BITSANDBYTES:
        _cast_plain_weights(model)
    if getattr(model, "quantization_method", None) == BITSANDBYTES:
        use_training_kernels(model, model.config.dtype)
    return model, report


def _options(config: PreTrainedConfig, settings: Settings, device: torch.device) -> dict[str, Any]:
    on_device = {"device_map": {"": str(device)}}
    if stored_method(config):
        stored = stored_quantizer(config).quantization_config
        return on_device if keeps_quantization(config) else {"quantization_config": stored}
    if not (kind := settings.get("quantization")):
        return {}
    wanted = transformers.BitsAndBytesConfig(
        **QUANTIZATION[kind], llm_int8_skip_modules=settings.get("unquantized")
    )
    return on_device | {"quantization_config": wanted}


def _cast_plain_weights(model: PreTrainedModel) -> None:
    """transformers leaves a quantized checkpoint's other weights in the dtype that they were saved in."""
    dtype = model.config.dtype
    exceptions = model._get_dtype_plan(dtype)
    for name, weight in model.named_parameters():
        if type(weight) is nn.Parameter and weight.is_floating_point():
            wanted = (own for pattern, own in exceptions.items() if re.search(pattern, name))
            weight.data = weight.data.to(next(wanted, dtype))


@contextmanager
def _quantizing(pattern: re.Pattern[str], kind: str, device: torch.device) -> Iterator[None]:
    """Quantizes each matching weight as the loader sets it, so that one at a time is held in full.

    A quantizer of transformers cannot do this: a model has only one, which may be busy dequantizing.
    """
    thread = threading.get_ident()  # PyTorch's hooks see the modules of every thread
    models: set[PreTrainedModel] = set()
    names: dict[nn.Module, str] = {}

    def on_module(parent: nn.Module, *_: Any) -> None:
        if threading.get_ident() == thread and isinstance(parent, PreTrainedModel):
            models.add(parent)
            names.clear()

    def on_weight(module: nn.Module, leaf: str, weight: nn.Parameter) -> nn.Parameter:
        if threading.get_ident() != thread:
            return weight
        if weight.is_meta:
            if weight.ndim == 3:  # or transformers would reserve GPU memory for unquantized experts
                vars(weight)["element_size"] = lambda: 0.5 if kind == "nf4" else 1
            return weight
        if models and not names:
            outermost = max(models, key=lambda model: len(list(model.modules())))
            names.update({part: name for name, part in outermost.named_modules()})
        if not pattern.search(f"{names.get(module)}.{leaf}"):
            return weight
        dtype = getattr(module, leaf).dtype  # the placeholder's, since MXFP4 may be dequantized to another
        quantized = nn.Parameter(quantize(weight.to(dtype), kind, device), requires_grad=False)
        vars(quantized).update(vars(weight))  # the loader's mark, without which it would initialize it
        return quantized

    before = os.environ.get(_SYNCHRONOUS)
    os.environ[_SYNCHRONOUS] = "1"  # or its threads would read all weights ahead
    try:
        with (
            hooks.register_module_module_registration_hook(on_module),
            hooks.register_module_parameter_registration_hook(on_weight),  # type: ignore[arg-type]
        ):
            yield
    finally:
        if before is None:
            os.environ.pop(_SYNCHRONOUS, None)
        else:
            os.environ[_SYNCHRONOUS] = before
