"""Counts the bytes that weights take, quantized or not, in a loaded model or on the meta device."""

import re

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.quantizers import AutoHfQuantizer

from workers.compat.deepspeed import full_shape
from workers.compat.quantized_tensor import NF4_BLOCK, NF4_SCALE_BLOCK
from workers.model.pretrained import load_config
from workers.model.quantization.loading import BITSANDBYTES, QUANTIZATION, stored_method, stored_quantizer
from workers.model.quantization.selection import is_quantized, quantization_settings
from workers.spec import Spec


def quantize_skeleton(skeleton: PreTrainedModel, spec: Spec) -> None:
    """Gives a model on the meta device the layers that it will have, and notes quantized weights' sizes."""
    if not is_quantized(spec.model):
        return
    config, kind = load_config(spec.model), spec.model.quantization
    settings = quantization_settings(skeleton, spec.model)
    if kind and (pattern := settings.get("quantized_weights")):
        for name, weight in skeleton.named_parameters():
            if re.search(pattern, name):
                size = _bytes_in_4_bits(weight, True) if kind == "nf4" else _bytes_in_8_bits(weight)
                vars(weight)["stored_bytes"] = size
    if (method := stored_method(config)) == BITSANDBYTES:
        stored_quantizer(config).preprocess_model(skeleton, device_map=None)
    elif kind and not method:
        wanted = BitsAndBytesConfig(**QUANTIZATION[kind], llm_int8_skip_modules=settings["unquantized"])
        AutoHfQuantizer.from_config(wanted, pre_quantized=False).preprocess_model(skeleton, device_map=None)
    skeleton.requires_grad_(False)


def parameter_bytes(parameter: nn.Parameter, dtype: torch.dtype) -> int:
    """A weight's whole size, with its scales. One that is not quantized is taken to be in `dtype`."""
    if size := vars(parameter).get("stored_bytes"):
        return int(size)
    if "quant_state" in vars(parameter):  # bitsandbytes' 4 bits, packed unless on the meta device
        state = vars(parameter)["quant_state"]
        whole = parameter if state is None else torch.empty(state.shape, device="meta")
        return _bytes_in_4_bits(whole, vars(parameter)["compress_statistics"])
    if "SCB" in vars(parameter):  # bitsandbytes' 8 bits
        return _bytes_in_8_bits(parameter)
    element = dtype.itemsize if parameter.is_floating_point() else parameter.element_size()
    return full_shape(parameter).numel() * element


def dequantized_bytes(model: nn.Module, dtype: torch.dtype) -> int:
    """The size of the largest dequantized copy of experts, which lasts for one operation."""
    sizes = [weight.numel() for weight in model.parameters() if "stored_bytes" in vars(weight)]
    return max(sizes, default=0) * dtype.itemsize


def _bytes_in_4_bits(weight: Tensor, has_quantized_scales: bool) -> int:
    blocks = -(-weight.numel() // NF4_BLOCK)
    scales = blocks + 4 * -(-blocks // NF4_SCALE_BLOCK) if has_quantized_scales else 4 * blocks
    return -(-weight.numel() // 2) + scales


def _bytes_in_8_bits(weight: Tensor) -> int:
    return weight.numel() + 4 * weight.numel() // weight.shape[-1]
