"""How a base is quantized as it loads, and how its quantized layers compute outside training."""

from functools import partial
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from . import Settings

# The keywords of `BitsAndBytesConfig` for each value of `model.quantization`.
QUANTIZATION: dict[str, dict[str, Any]] = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "int8": {"load_in_8bit": True},
}


def quantization_options(
    config: PreTrainedConfig, settings: Settings, device: torch.device
) -> dict[str, Any]:
    """The keywords of `from_pretrained` that quantize a checkpoint, if the settings ask for that."""
    options: dict[str, Any] = {}
    if quantization := settings.get("quantization"):
        options["device_map"] = {"": str(device)}
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            **QUANTIZATION[quantization],
            bnb_4bit_compute_dtype=config.dtype if settings["dtype"] == "auto" else settings["dtype"],
            llm_int8_skip_modules=settings.get("unquantized"),
        )
    return options


def use_training_kernels(model: PreTrainedModel) -> None:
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
